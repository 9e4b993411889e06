"""What an ATen operator's schema says about a call: the default arguments, and which arguments are scalars."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_scalar, optimization_hint
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from kernelrt.errors import UnsupportedError

SCALAR_TYPES = "number", "Optional[number]"
"""How a parsed schema prints `Scalar` and `Scalar?`."""


def bind_arguments(
    operation: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Return every positional and keyword-only argument of `operation`, with the schema's default for omitted ones."""
    positional, keywords = list(args), {}
    for parameter in operation._schema.arguments[len(args) :]:
        value = kwargs.get(parameter.name, parameter.default_value)
        if parameter.kwarg_only:
            keywords[parameter.name] = value
        else:
            positional.append(value)
    return positional, keywords


def check_scalar_ranges(operation: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise UnsupportedError if eager PyTorch rejects a scalar argument that is out of range for a dtype of the call.

    Tracing skips that check, and each operator has its own rule: `masked_fill` raises, `lt` wraps the scalar, and
    `clamp` ignores it. So such a call is run once in eager PyTorch, on example tensors.
    """
    parameters = operation._schema.arguments
    named = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | dict(kwargs)
    scalars = [named.get(parameter.name) for parameter in parameters if str(parameter.type) in SCALAR_TYPES]
    if not scalars:
        return
    dtypes = {x.dtype if isinstance(x, torch.Tensor) else x for x in tree_leaves(named) if _has_dtype(x)}
    dtypes = dtypes or {torch.get_default_dtype()}
    if not any(_is_out_of_range(scalar, dtype) for scalar in scalars for dtype in dtypes):
        return
    with _disable_current_modes():
        example_args, example_kwargs = tree_map(_create_example, (args, kwargs))
        try:
            operation(*example_args, **example_kwargs)
        except RuntimeError as error:
            raise UnsupportedError(f"PyTorch rejects a scalar argument of {operation}: {error}") from error


def _has_dtype(argument: Any) -> bool:
    return isinstance(argument, torch.Tensor | torch.dtype)


def _is_out_of_range(scalar: Any, dtype: torch.dtype) -> bool:
    """Return whether `scalar` overflows `dtype`. Dynamo guards the result for a symbolic `scalar`."""
    if dtype == torch.bool or not isinstance(scalar, int | float | torch.SymInt | torch.SymFloat):
        return False
    if dtype.is_floating_point or dtype.is_complex:
        if isinstance(scalar, float) and math.isinf(scalar):
            return False
        limits: Any = torch.finfo(dtype)
    else:
        limits = torch.iinfo(dtype)
    if isinstance(scalar, torch.SymInt) and limits.max >= torch.iinfo(torch.int64).max:
        return False
    return guard_or_false(scalar < limits.min) or guard_or_false(scalar > limits.max)


def _create_example(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        fill = int(argument.dtype != torch.int64)  # 0 is a valid index, and 1 is a valid divisor
        return torch.full([*map(optimization_hint, argument.shape)], fill, dtype=argument.dtype, device="cpu")
    return guard_scalar(argument) if isinstance(argument, torch.SymInt | torch.SymFloat | torch.SymBool) else argument
