"""Splits a long reduction with few results into two reductions, so that threads can run the first in parallel.

The split depends only on the shape, never on the thread count. The partial sums of float32 stay in float64.
"""

from collections.abc import Sequence

from kernelrt.dtypes import FLOAT32, FLOAT64
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.passes.engine import Pass, rule
from kernelrt.graph.primitives.quantised import BlockExtremes
from kernelrt.graph.sizes import estimate_size, is_literal, prod

BLOCK_SIZE = 4096
"""How many elements along a single axis are reduced into one partial result."""

MIN_SPLIT_ELEMENTS = 16 * BLOCK_SIZE
"""A reduction of fewer elements is too short to benefit from several threads."""

MIN_ROW_LENGTH = 128
"""Rows of at least this length are reduced as quickly as one long vector."""

MAX_SPLIT_ROWS, MAX_SPLIT_COLUMNS = 16, 128
"""With more results than this, threads partition the results instead. Columns are reduced several vectors at a time."""


@rule(P.Reduce)
def split_reduction(value: Value) -> Value | None:
    assert isinstance(value.op, P.Reduce)
    (x,), name, axes = value.inputs, value.op.name, value.op.axes
    reduces_columns = x.ndim - 1 not in axes
    max_results = MAX_SPLIT_COLUMNS if reduces_columns else MAX_SPLIT_ROWS
    # An image's pixels are split by rows, which costs little even if an unknown batch turns out large.
    batch_rank = int(len(axes) > 1 and axes[0] > 0 and not isinstance(x.shape[0], int))
    results, terms = value.shape[batch_rank:], x.shape[batch_rank:]
    if (
        not is_literal(results)
        or _is_partial(x)
        or (is_literal(terms) and estimate_size(prod(terms)) < MIN_SPLIT_ELEMENTS)
    ):
        return None
    if estimate_size(prod(results)) > max_results:
        return None
    dtype = FLOAT64 if (name, x.dtype) == ("add", FLOAT32) else x.dtype

    def reduce_part(part: Value, part_axes: Sequence[int]) -> Value:
        return F.reduce(name, part.astype(dtype), part_axes, keepdims=True)

    for split in range(len(axes) - 1, 0, -1):
        if estimate_size(prod(x.shape[axis] for axis in axes[split:])) >= MIN_ROW_LENGTH:
            return reduce_part(reduce_part(x, axes[split:]), axes[:split]).astype(value.dtype)
    first_axis, length = axes[0], x.shape[axes[0]]
    blocked_length = length // BLOCK_SIZE * BLOCK_SIZE
    if batch_rank or blocked_length == 0:
        return None
    blocks = F.narrow(x, first_axis, 0, blocked_length).reshape(
        *x.shape[:first_axis], length // BLOCK_SIZE, BLOCK_SIZE, *x.shape[first_axis + 1 :]
    )
    result = F.reduce(name, reduce_part(blocks, [axis + 1 for axis in axes]), first_axis).reshape(*value.shape)
    if blocked_length != length:
        result = F.apply_elementwise(
            name, result, reduce_part(F.narrow(x, first_axis, blocked_length, length - blocked_length), axes)
        )
    return result.astype(value.dtype)


def _is_partial(x: Value) -> bool:
    return isinstance(P.get_base(x).op, P.Reduce | BlockExtremes)


SPLIT_REDUCTIONS = Pass("splitting reductions", [split_reduction])
