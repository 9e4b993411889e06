"""User-defined operators, which are traced from NumPy code."""
