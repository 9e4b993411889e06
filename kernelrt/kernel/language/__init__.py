"""The kernel language: Python that reads like the loop nest that it emits as LLVM IR.

A `Val` is a scalar or a vector, with ordinary operators; a scalar operand is broadcast to the lanes of a vector
operand. Python integers can be mixed with them, so arithmetic on compile-time constants costs nothing at run time.
"""

from kernelrt.kernel.language.builder import Builder
from kernelrt.kernel.language.memory import CACHE_LINE, MAX_SHUFFLED_STRIDE, LaneRange, Pointer, Variable
from kernelrt.kernel.language.values import Int, Number, Val, get_llvm_type, is_real

__all__ = [
    "CACHE_LINE",
    "MAX_SHUFFLED_STRIDE",
    "Builder",
    "Int",
    "LaneRange",
    "Number",
    "Pointer",
    "Val",
    "Variable",
    "get_llvm_type",
    "is_real",
]
