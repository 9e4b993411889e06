"""The compiler-facing half of a program: it adds variants on demand, and keeps their graphs for the tools."""
