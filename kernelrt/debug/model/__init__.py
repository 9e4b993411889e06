"""Checks, inspects and runs a model."""
