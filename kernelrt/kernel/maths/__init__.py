"""Emits scalar operations, conversions and elementary functions."""
