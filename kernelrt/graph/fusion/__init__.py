"""Groups values into fused steps, and orders the steps that overwrite an input."""
