"""The type in which a custom operator's function receives a size that varies between runs."""

import operator
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.sizes import Expr, Size


def wrap_size(size: Size) -> int | SymbolicSize:
    size = get_assumptions().resolve(size)
    return SymbolicSize(size) if isinstance(size, Expr) else size


def unwrap_size(size: Any) -> Size:
    return size.size if isinstance(size, SymbolicSize) else operator.index(size)


def _specialise_operand(operand: Any) -> Any:
    return int(operand) if isinstance(operand, SymbolicSize) else operand


def _create_binary_operators(apply: Callable[[Any, Any], Any], stays_symbolic: bool = True) -> tuple[Any, Any]:
    def combine(*operands: Any) -> Any:
        if stays_symbolic and all(isinstance(each, INTEGER_TYPES) for each in operands):
            return wrap_size(apply(*map(unwrap_size, operands)))
        if all(isinstance(each, NUMERIC_TYPES) for each in operands):
            return apply(*map(_specialise_operand, operands))
        return NotImplemented

    return combine, lambda size, other: combine(other, size)


def _create_comparison(compare: Callable[[Any, Any], Any], decide: Callable[[Size, Size], bool]) -> Any:
    compare_concrete = _create_binary_operators(compare, stays_symbolic=False)[0]
    return lambda a, b: decide(a.size, unwrap_size(b)) if isinstance(b, INTEGER_TYPES) else compare_concrete(a, b)


@attrs.frozen(eq=False)
class SymbolicSize:
    """A size that behaves as an int. Integer arithmetic stays symbolic, and a comparison adds a guard.

    An operation that needs the concrete value, such as `range` or `math.sqrt`, compiles a variant for each value.
    """

    size: Expr

    __add__, __radd__ = _create_binary_operators(operator.add)
    __sub__, __rsub__ = _create_binary_operators(operator.sub)
    __mul__, __rmul__ = _create_binary_operators(operator.mul)
    __floordiv__, __rfloordiv__ = _create_binary_operators(operator.floordiv)
    __mod__, __rmod__ = _create_binary_operators(operator.mod)
    __truediv__, __rtruediv__ = _create_binary_operators(operator.truediv, stays_symbolic=False)
    __pow__, __rpow__ = _create_binary_operators(operator.pow, stays_symbolic=False)
    __eq__ = _create_comparison(operator.eq, lambda a, b: get_assumptions().decide(a, "==", b))
    __ne__ = _create_comparison(operator.ne, lambda a, b: not get_assumptions().decide(a, "==", b))
    __ge__ = _create_comparison(operator.ge, lambda a, b: get_assumptions().decide(a, ">=", b))
    __le__ = _create_comparison(operator.le, lambda a, b: get_assumptions().decide(b, ">=", a))
    __lt__ = _create_comparison(operator.lt, lambda a, b: not get_assumptions().decide(a, ">=", b))
    __gt__ = _create_comparison(operator.gt, lambda a, b: not get_assumptions().decide(b, ">=", a))

    def __neg__(self) -> int | SymbolicSize:
        return wrap_size(-self.size)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return get_assumptions().specialise(self.size)

    def __hash__(self) -> int:
        return hash(int(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(int(self), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        """Apply `ufunc` to the concrete value, so that NumPy promotes the size as an int and not as an int64 array."""
        if not all(isinstance(each, NUMERIC_TYPES) for each in operands):
            return NotImplemented
        return getattr(ufunc, method)(*map(_specialise_operand, operands), **keywords)

    def __repr__(self) -> str:
        return repr(self.size)


INTEGER_TYPES = int | np.integer | SymbolicSize
NUMERIC_TYPES = INTEGER_TYPES | float | np.generic | np.ndarray
