"""Compares a run with a reference, and locates the node that causes a difference."""
