"""The fused attention kernel."""
