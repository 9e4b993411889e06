"""Ensembles of decision trees.

Descending one level waits for two loads, so several traversals run in lockstep, without branches, until all reach
leaves. These are several rows through one tree, which stays in cache, or for the last few rows one row through several
trees.
"""

from collections.abc import Sequence

import attrs

from kernelrt.dtypes import INT64
from kernelrt.graph import sizes
from kernelrt.graph.core.value import Value
from kernelrt.graph.primitives import get_reduction_identity
from kernelrt.graph.primitives.tree_ensemble import LEAF_MASK, Forest
from kernelrt.graph.sizes import Size, ceildiv, estimate_size, round_up
from kernelrt.kernel.formula_emitter import locate
from kernelrt.kernel.language import Int, Pointer, Val
from kernelrt.kernel.layout_rules import ensure_contiguous, register_layout_rule
from kernelrt.kernel.routine import Kernel, KernelInvocation, kernel_for
from kernelrt.kernel.target import Target

LOCKSTEP_TRAVERSALS = 8
"""Each traversal needs a general-purpose register, of which x86 has fifteen."""

BLOCK_L2_DIVISOR = 8
"""A chunk's features and sums take 1 / this of L2. With more rows, each tree is loaded less often."""

MAX_BLOCK_ROWS = 1024
"""With this many rows, loading the trees is negligible compared with traversing them."""

CYCLES_PER_STEP = 4


@register_layout_rule(Forest)
def store_rows_contiguously(value: Value, target: Target) -> Value:
    x, *tables = value.inputs
    return value.op(ensure_contiguous(x), *tables)


@kernel_for(Forest)
@attrs.frozen
class ForestKernel(Kernel):
    """A chunk is a block of rows. Each row accumulates the trees in order, whichever way it is traversed."""

    @property
    def forest(self) -> Forest:
        assert isinstance(self.work.anchor, Forest)
        return self.work.anchor

    @property
    def row_count(self) -> Size:
        return self.work.formula.shape[0]

    @property
    def tree_count(self) -> int:
        return estimate_size(self.work.operands[2].view.shape[0])

    @property
    def block_rows(self) -> Size:
        x = self.work.operands[0]
        row_bytes = (
            estimate_size(x.view.shape[1]) * x.dtype.itemsize + self.forest.target_count * self.forest.dtype.itemsize
        )
        max_rows = min(max(self.target.l2_bytes // BLOCK_L2_DIVISOR // row_bytes, LOCKSTEP_TRAVERSALS), MAX_BLOCK_ROWS)
        block_count = sizes.maximum(round_up(ceildiv(self.row_count, max_rows), self.thread_count), 1)
        return sizes.maximum(round_up(ceildiv(self.row_count, block_count), LOCKSTEP_TRAVERSALS), LOCKSTEP_TRAVERSALS)

    @property
    def chunk_count(self) -> Size:
        return ceildiv(self.row_count, self.block_rows)

    @property
    def cycles(self) -> Size:
        return self.row_count * self.tree_count * self.forest.depth * CYCLES_PER_STEP

    def emit_chunk(self, call: KernelInvocation) -> None:
        k, block_rows, tree_count = call.k, call.size(self.block_rows), self.tree_count
        first = call.chunk * block_rows
        end = k.minimum(first + block_rows, call.size(self.row_count))
        grouped_end = first + (end - first) // LOCKSTEP_TRAVERSALS * LOCKSTEP_TRAVERSALS
        sums = locate(call, self.work.formula.destination, first)
        identity = k.constant(get_reduction_identity(self.forest.reduction, sums.dtype), sums.dtype)
        sum_count = (end - first) * self.forest.target_count
        for lane_range in k.iterate_lanes(0, sum_count, [self.target.count_lanes(sums.dtype)]):
            (sums + lane_range.start).store(identity.splat(lane_range.lanes), lane_range.mask)

        with k.when(grouped_end > first):
            for tree in k.range(tree_count):
                for row in k.range(first, grouped_end, LOCKSTEP_TRAVERSALS):
                    self._emit_traversals(call, row, tree, [(lane, 0) for lane in range(LOCKSTEP_TRAVERSALS)])
        grouped_tree_count = tree_count // LOCKSTEP_TRAVERSALS * LOCKSTEP_TRAVERSALS
        for row in k.range(grouped_end, end):
            for tree in k.range(0, grouped_tree_count, LOCKSTEP_TRAVERSALS):
                self._emit_traversals(call, row, tree, [(0, lane) for lane in range(LOCKSTEP_TRAVERSALS)])
            if tree_count > grouped_tree_count:
                self._emit_traversals(
                    call, row, grouped_tree_count, [(0, lane) for lane in range(tree_count - grouped_tree_count)]
                )

    def _emit_traversals(self, call: KernelInvocation, row: Int, tree: Int, offsets: Sequence[tuple[int, int]]) -> None:
        """Emit one traversal for each (row offset, tree offset) in `offsets`, relative to `row` and `tree`."""
        k, (x, table, trees, leaves) = call.k, self.work.operands
        features, nodes, entry = locate(call, x, row), locate(call, table), locate(call, trees, tree)
        record, row_length = self.forest.get_node_dtype(x.dtype), call.size(x.view.shape[1])

        def load_field(node_index: Val, name: str) -> Val:
            assert record.fields
            dtype, offset, *_ = record.fields[name]
            return (nodes + offset + node_index * record.itemsize).view(dtype).load()

        cursors = [k.variable((entry + 3 * tree_offset).load()) for _, tree_offset in offsets]
        any_jump = k.variable(1)
        with k.loop_while(lambda: any_jump.get().ne(0)):
            any_jump.set(0)
            for cursor, (row_offset, _) in zip(cursors, offsets, strict=True):
                node_index = cursor.get()
                feature = (features + row_offset * row_length + load_field(node_index, "feature").astype(INT64)).load()
                jump = load_field(node_index, "jump").astype(INT64)
                cursor.set(node_index + jump + (feature > load_field(node_index, "threshold")).astype(INT64))
                any_jump.set(any_jump.get() | jump)

        sums = locate(call, self.work.formula.destination, row)
        for cursor, (row_offset, tree_offset) in zip(cursors, offsets, strict=True):
            leaf_index = load_field(cursor.get(), "threshold") & LEAF_MASK
            leaf = locate(call, leaves, (entry + (3 * tree_offset + 1)).load() + leaf_index.astype(INT64))
            is_dense = leaves.view.shape[1] == self.forest.target_count
            first_target = 0 if is_dense else (entry + (3 * tree_offset + 2)).load()
            self._accumulate_leaf(call, sums + row_offset * self.forest.target_count + first_target, leaf)

    def _accumulate_leaf(self, call: KernelInvocation, sums: Pointer, leaf: Pointer) -> None:
        """Combine `leaf` into `sums` with unmasked vectors.

        After a masked store, the next tree's load would stall until the store had reached the cache.
        """
        k, widest = call.k, self.target.count_lanes(sums.dtype)
        combine = {"add": Val.__add__, "min": k.minimum, "max": k.maximum}[self.forest.reduction]
        widths = [widest >> halvings for halvings in range(widest.bit_length())]
        for lane_range in k.iterate_lanes(0, estimate_size(self.work.operands[3].view.shape[1]), widths):
            votes = (leaf + lane_range.start).load(lane_range.lanes).astype(sums.dtype)
            (sums + lane_range.start).store(combine((sums + lane_range.start).load(lane_range.lanes), votes))
