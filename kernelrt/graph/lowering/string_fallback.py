"""Moves operations on strings to the host, since kernels cannot process them.

An operator need not check whether its operands are strings. Its primitives that read or produce strings run on the host
through their NumPy implementation, and the others stay native.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from kernelrt.dtypes import INT64, OBJECT
from kernelrt.graph.core import constant_folding
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value, sort_topologically
from kernelrt.graph.operators import HostCall
from kernelrt.graph.primitives import Input
from kernelrt.graph.primitives.containers import Container, is_container, list_parts
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Expr, Size, Substitution, Symbol, get_symbols, map_sizes


def find_string_operations(results: Sequence[Value], operands: Collection[Value | None]) -> list[Value]:
    """Return the values between `operands` and `results` that are or depend on strings, in topological order."""
    operations: dict[Value, None] = {}
    for value in sort_topologically(results, lambda value: value in operands or value.is_constant):
        if value in operands or value.is_constant or isinstance(value.op, Container | Input):
            continue
        if any(map(is_container, value.inputs)):
            raise ShapeError("takes tensors, not sequences, maps or optionals")
        if value.dtype == OBJECT or any(operand.dtype == OBJECT or operand in operations for operand in value.inputs):
            operations[value] = None
    return list(operations)


def move_strings_to_host(
    results: Sequence[Value], operands: Collection[Value | None], existing: Collection[Value]
) -> Sequence[Value] | HostCall:
    """Return `results`, or a host call that computes them if they involve string operations.

    `existing` holds the operands, and the other results of earlier nodes, which a sequence may contain.
    """
    if not any(value is not None and value.dtype == OBJECT for value in (*results, *operands)):
        return results
    operations = find_string_operations(results, existing)
    if not operations:
        return results
    parts = [list_parts(result) if isinstance(result.op, Container) else (result,) for result in results]
    tensors = [part for group in parts for part in group]
    read_values = dict.fromkeys([*tensors, *(operand for value in operations for operand in value.inputs)])
    runtime_inputs = [value for value in read_values if value not in operations and not value.is_constant]
    used_symbols: set[Symbol] = set()

    def collect_symbols(size: Expr) -> Size:
        used_symbols.update(get_symbols(size))
        return size

    map_sizes(tuple(value.op for value in operations), collect_symbols)
    symbols = sorted(used_symbols, key=hash)

    def evaluate_on_host(symbol_values: np.ndarray | None, *arrays: np.ndarray) -> list[Any]:
        substitution = Substitution(
            {} if symbol_values is None else dict(zip(symbols, symbol_values.tolist(), strict=True))
        )
        evaluated = map(
            np.array, constant_folding.evaluate(tensors, dict(zip(runtime_inputs, arrays, strict=True)), substitution)
        )
        return [
            result.op.evaluate(*itertools.islice(evaluated, len(group)))
            if isinstance(result.op, Container)
            else next(evaluated)
            for result, group in zip(results, parts, strict=True)
        ]

    return HostCall(
        evaluate_on_host, [F.to_tensor([*map(Expr.from_atom, symbols)], INT64) if symbols else None, *runtime_inputs]
    )
