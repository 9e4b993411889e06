"""The lowered graph: values, the basic primitives and the functions over them.

These modules import each other, since a value has operators and is folded as it is constructed. They import no other
module of the lowered graph, which an import-linter contract checks.
"""
