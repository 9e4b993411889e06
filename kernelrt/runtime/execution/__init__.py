"""Runs one program: its variants, frames, segments and loops."""
