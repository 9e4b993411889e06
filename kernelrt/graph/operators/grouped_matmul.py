"""GroupedMatMul, as one batched product over tiles of rows that select the same group."""

from kernelrt.dtypes import INT64, is_integer
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.basic.scatter import scatter
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.primitives.scan_sort import argsort, scan
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import Size, ceildiv


def _assign_slots(groups: Value, group_count: Size, tile_rows: Size) -> Value:
    """Return a distinct row index for each of `groups`, such that each tile of `tile_rows` rows has one group."""
    counts = scatter(F.full([group_count], 0, INT64), 0, [groups], F.full(groups.shape, 1, INT64), "add")
    padding = (counts + (tile_rows - 1)) / tile_rows * tile_rows - counts
    padding_before = scan("add", padding, 0) - padding
    ranks = scatter(F.full(groups.shape, 0, INT64), 0, [argsort(groups)], F.arange(groups.size))
    return ranks + F.take(padding_before, groups, 0)


@onnx_op(since=29)
def GroupedMatMul(
    x: Value, weights: Value, group_indices: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    """Multiply each row of `x` by the matrices of `weights` that `group_indices` selects.

    A tile has the mean row count of a group. Padding then at most doubles the rows, and there are at most two tiles for
    each group and one for each selection, however unevenly the groups are selected.
    """
    if (x.ndim, weights.ndim, group_indices.ndim) != (2, 3, 2) or not is_integer(group_indices.dtype):
        raise ShapeError(
            f"requires input of rank 2, weights of rank 3, and integer group_indices of rank 2, got ranks {x.ndim}, "
            f"{weights.ndim} and {group_indices.ndim}, and group_indices of {group_indices.dtype}"
        )
    weights = weights.T if transB else weights
    (row_count, selection_count), (group_count, reduction_size, column_count) = group_indices.shape, weights.shape
    x, pair_count = F.require_shape(x, (row_count, reduction_size)), group_indices.size
    if not get_assumptions().decide(pair_count, ">=", 1, default=True):
        return F.full((row_count, selection_count, column_count), 0, x.dtype)
    get_assumptions().require(group_count, ">=", 1, "requires weights with at least one group")
    groups = group_indices.astype(INT64).reshape(pair_count)
    groups = F.where(groups < 0, group_count, groups)  # A negative index must fail the bounds check.

    tile_rows = ceildiv(pair_count, group_count)
    tile_count = (pair_count + group_count * (tile_rows - 1)) // tile_rows
    slots = _assign_slots(groups, group_count, tile_rows)
    source_rows = scatter(
        F.full([tile_count * tile_rows], 0, INT64), 0, [slots], F.arange(pair_count) / selection_count
    )
    tile_groups = scatter(F.full([tile_count], 0, INT64), 0, [slots / tile_rows], groups)
    tiles = F.take(x, source_rows.reshape(tile_count, tile_rows), 0) @ F.take(weights, tile_groups, 0)
    y = F.take(tiles.reshape(tile_count * tile_rows, column_count), slots, 0)
    if bias is not None:
        y = y + F.take(F.require_shape(bias, (group_count, column_count)), groups, 0)
    return y.reshape(row_count, selection_count, column_count)
