"""Lowers the user's graph to values, one segment at a time."""
