"""Kernels for the time loop of a recurrent layer."""
