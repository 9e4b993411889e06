"""Matrix product kernels and their microkernels."""
