"""Compiles routines with LLVM, and caches their object code."""
