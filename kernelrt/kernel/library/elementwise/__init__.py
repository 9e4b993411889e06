"""Kernels for the fused steps that have no anchor."""
