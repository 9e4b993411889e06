"""Attention as one kernel: softmax(modifiers(Q Kᵀ)) V, without storing the full score matrix.

Everything is computed transposed, with one query per lane. The softmax then needs no cross-lane operations, keys and
values are read in place, and only a block of queries and its results are transposed. A panel of queries reads only the
keys in the union of its key ranges.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT64, INT32, INT64
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.fusion.fused_step import Access
from kernelrt.graph.passes.attention import Attention, AttentionOperands
from kernelrt.graph.sizes import Size, ceildiv, prod, round_up
from kernelrt.kernel.block_transpose import Transposer
from kernelrt.kernel.formula_emitter import FormulaEmitter, compute_axis_offset, load_along_axis, locate
from kernelrt.kernel.language import CACHE_LINE, Int, Pointer, Val, Variable
from kernelrt.kernel.layout_rules import is_dense, register_layout_rule
from kernelrt.kernel.library.attention.online_softmax import (
    FIRST_SUM_ROW,
    MAX_SCORE_ROW,
    TOTAL_ROW,
    StateMerger,
    add_sink,
    compute_shift,
    compute_weighted_mean,
    load_key_range,
    modify_scores,
)
from kernelrt.kernel.library.attention.single_query import emit_single_query
from kernelrt.kernel.library.matmul.microkernel import MAX_TILE_ROWS, Rows, Tile
from kernelrt.kernel.maths import elementary_functions
from kernelrt.kernel.routine import Kernel, KernelInvocation, Routine, kernel_for
from kernelrt.kernel.target import Target

KEY_BLOCK = 96
"""The number of keys whose scores are stored at once. With the queries and the sums, they fit in L1."""

KEY_SEGMENT = 16 * KEY_BLOCK
"""The number of keys summed in the operands' dtype. Segments are added in float64, which bounds the error."""

MAX_SINGLE_QUERY_COUNT = 2
"""Up to this many queries are faster one at a time than in a vector."""

SOFTMAX_CYCLES = 16
"""The cost of the softmax for one vector of scores."""


@attrs.frozen
class PanelAttention(Attention):
    """Attention with one batch axis, and with its operands in the layout that the kernel reads."""

    takes_epilogue = True


def _ensure_simple_strides(x: Value, dense_features: bool = False) -> Value:
    """Return `x`, copied unless each of its last two axes has a single stride.

    With `dense_features`, the stride of the last axis must also be 1.
    """
    view = P.get_view(x)
    is_supported = (
        view and None not in (view.get_stride(-1), view.get_stride(-2)) and (is_dense(x) or not dense_features)
    )
    return x if is_supported else P.COPY(x)


def _ensure_dense_queries(x: Value) -> Value:
    """Return the score operand `x` with stride 0 or 1 along its query axis. All layers share one copy of a mask."""
    view = P.get_view(x)
    if view and view.get_stride(-2) in (0, 1) and view.get_stride(-1) is not None:
        return x
    source = x.inputs[0] if isinstance(x.op, P.Broadcast) else x
    return F.broadcast_to(P.COPY(F.expand_to_rank(source, x.ndim).T).T, x.shape)


@register_layout_rule(Attention)
def lay_out_attention(value: Value, target: Target) -> Value | None:
    if type(value.op) is not Attention:
        return None
    queries, keys, values, *score_operands = value.inputs
    # With key ranges any query may take the single-query path, which requires dense features.
    keys, values = (_ensure_simple_strides(x, dense_features=value.op.has_key_range) for x in (keys, values))
    operands = [
        _ensure_simple_strides(queries, dense_features=True),
        keys,
        values,
        *map(_ensure_dense_queries, score_operands),
    ]
    flat = [x.reshape(prod(x.shape[:-2]), *x.shape[-2:]) for x in operands]
    return PanelAttention(*attrs.astuple(value.op, recurse=False))(*flat).reshape(*value.shape)


@attrs.frozen(eq=False)
class _Workspace:
    """A worker's scratch buffers. Each block has one row per feature or key, with one lane per query."""

    key_table: Pointer
    feature_table: Pointer
    queries: Pointer
    scores: Pointer
    block_sums: Pointer
    """One register tile of the weighted sums over one key block."""
    state: Pointer
    """The softmax state of the current segment."""
    results: Pointer
    checksums: Pointer
    """For each query of the chunk, the sum of its results. It is NaN if any of them is."""
    single_query_scores: Pointer
    accumulator: Pointer
    """The softmax state of all segments so far, in float64."""


@attrs.frozen(eq=False)
class _Panel:
    """Consecutive queries of one batch entry, one in each lane of `tile`."""

    tile: Tile
    batch: Int
    first_query: Int
    query_count: Int


@attrs.frozen(eq=False)
class _KeyBounds:
    """The union and the intersection of the key ranges of a panel, each as (start, stop)."""

    union: tuple[Int, Int]
    intersection: tuple[Int, Int]


@kernel_for(PanelAttention)
@attrs.frozen
class AttentionKernel(Kernel):
    """A chunk is one panel of queries. A panel that is at most half full is processed one vector at a time."""

    @cached_property
    def op(self) -> Attention:
        assert isinstance(self.work.anchor, Attention)
        return self.work.anchor

    @cached_property
    def operands(self) -> AttentionOperands[Access]:
        return self.op.split_operands(self.work.operands)

    @cached_property
    def tiles(self) -> tuple[Tile, Tile]:
        dtype = self.work.operands[0].dtype
        return Tile.create_widest(self.target, dtype), Tile(self.target, dtype, 1)

    @cached_property
    def transposer(self) -> Transposer:
        return Transposer(self.target, self.work.operands[0].dtype)

    @cached_property
    def merger(self) -> StateMerger | None:
        """The routine that merges segments, or None if the keys are known to fit in one segment."""
        key_count = self.extents[2]
        is_short = isinstance(key_count, int) and key_count <= KEY_SEGMENT
        return None if is_short else StateMerger(self.target, self.work.operands[0].dtype)

    @property
    def callees(self) -> Sequence[Routine]:
        return [*self.tiles, self.transposer, *([self.merger] if self.merger else [])]

    @cached_property
    def extents(self) -> tuple[Size, Size, Size, Size, Size]:
        """The batch size, the query count, the key count, and the feature counts of a key and of a value."""
        (batch_size, query_count, key_size) = self.work.operands[0].view.shape
        (_, key_count, feature_count) = self.work.operands[2].view.shape
        return batch_size, query_count, key_count, key_size, feature_count

    @property
    def chunk_count(self) -> Size:
        return self.extents[0] * ceildiv(self.extents[1], self.tiles[0].width)

    @property
    def cycles(self) -> Size:
        batch_size, query_count, key_count, key_size, feature_count = self.extents
        return (
            batch_size
            * ceildiv(query_count, self.tiles[1].width)
            * (key_count + 32)
            * ((key_size + feature_count) // 2 + SOFTMAX_CYCLES)
        )

    @cached_property
    def scratch_layout(self) -> list[tuple[np.dtype, Size]]:
        """The dtype and the element count of each field of _Workspace."""
        tile, (_, _, key_count, key_size, feature_count) = self.tiles[0], self.extents
        state_rows = FIRST_SUM_ROW + round_up(feature_count, tile.lanes)
        row_counts = (
            round_up(key_size, tile.lanes),
            KEY_BLOCK,
            MAX_TILE_ROWS,
            state_rows,
            round_up(feature_count, tile.lanes),
            1,
        )
        return [
            (INT64, KEY_BLOCK),
            (INT64, feature_count),
            *((tile.dtype, row_count * tile.width) for row_count in row_counts),
            (tile.dtype, key_count),
            (FLOAT64, state_rows * tile.width if self.merger else 0),
        ]

    @cached_property
    def workspace_bytes(self) -> list[Size]:
        return [round_up(count * dtype.itemsize, CACHE_LINE) for dtype, count in self.scratch_layout]

    @property
    def scratch_bytes(self) -> Size:
        return sum(self.workspace_bytes)

    @property
    def has_single_query_path(self) -> bool:
        query_count, width = self.extents[1], self.tiles[0].width
        has_dense_features = all(x.view.get_stride(2) == 1 for x in (self.operands.keys, self.operands.values))
        may_have_few_queries = not isinstance(query_count, int) or query_count % width in range(
            1, MAX_SINGLE_QUERY_COUNT + 1
        )
        return self.op.has_key_range or (has_dense_features and may_have_few_queries)

    def emit_chunk(self, call: KernelInvocation) -> None:
        k, width, total_queries = call.k, self.tiles[0].width, self.extents[1]
        starts = [call.scratch + call.size(sum(self.workspace_bytes[:i])) for i in range(len(self.workspace_bytes))]
        workspace = _Workspace(
            *(start.view(dtype) for start, (dtype, _) in zip(starts, self.scratch_layout, strict=True))
        )
        batch, panel_index = k.unravel_index(call.chunk, [0, call.size(ceildiv(total_queries, width))])
        first_query = panel_index * width
        query_count = k.minimum(width, call.size(total_queries) - first_query)
        if not self.has_single_query_path:
            self._emit_panels(call, workspace, batch, first_query, query_count)
            return
        with k.when(query_count > MAX_SINGLE_QUERY_COUNT):
            self._emit_panels(call, workspace, batch, first_query, query_count)
            if not self.op.has_key_range:
                k.emit_return()
        for query in k.range(first_query, first_query + query_count):
            # In a panel, a NaN value in one query's range reaches the other queries through their zero weights.
            # The single-query path reads only the query's range, so it recomputes every result that is NaN.
            with k.when(
                (query_count <= MAX_SINGLE_QUERY_COUNT) | self._has_nan_result(workspace, query)
                if self.op.has_key_range
                else True
            ):
                emit_single_query(call, self.work, workspace.single_query_scores, batch, query)

    def _has_nan_result(self, workspace: _Workspace, query: Int) -> Val:
        checksum = (workspace.checksums + query % self.tiles[0].width).load()
        return checksum.ne(checksum)

    def _get_stride(self, call: KernelInvocation, operand_index: int, axis: int) -> Int:
        return compute_axis_offset(call, self.work.operands[operand_index].view.axes[axis], 1)

    def _emit_panels(
        self, call: KernelInvocation, workspace: _Workspace, batch: Int, first_query: Int, query_count: Val
    ) -> None:
        k, (wide_tile, vector_tile), values = call.k, self.tiles, locate(call, self.operands.values, batch)
        _fill_address_table(workspace.feature_table, values, call.size(self.extents[4]), self._get_stride(call, 2, 2))
        with k.when(query_count > wide_tile.width // 2):
            self._emit_panel(call, workspace, _Panel(wide_tile, batch, first_query, query_count))
        with k.when(query_count <= wide_tile.width // 2):
            for offset in k.range(0, query_count, vector_tile.width):
                self._emit_panel(
                    call,
                    workspace,
                    _Panel(
                        vector_tile, batch, first_query + offset, k.minimum(vector_tile.width, query_count - offset)
                    ),
                )

    def _emit_panel(self, call: KernelInvocation, workspace: _Workspace, panel: _Panel) -> None:
        k, tile, width = call.k, panel.tile, panel.tile.width
        key_size, feature_count = map(call.size, self.extents[3:])
        zeros = k.constant(0, tile.dtype).splat(width)
        for feature in k.range(key_size) if tile.vector_count > 2 else ():
            (workspace.queries + (feature * width + width - tile.lanes)).store(zeros[0].splat(tile.lanes))
        queries = locate(call, self.operands.queries, panel.batch, panel.first_query)
        self.call(
            k,
            self.transposer,
            queries,
            self._get_stride(call, 0, 1),
            panel.query_count,
            key_size,
            workspace.queries,
            width,
        )
        bounds = self._compute_key_bounds(call, panel)
        start, stop = bounds.union
        with k.when(k.constant(start) >= stop):
            for row in k.range(FIRST_SUM_ROW + feature_count):
                (workspace.state + row * width).store(zeros)
        for segment_start in k.range(start, stop, KEY_SEGMENT):
            self._emit_segment(
                call, workspace, panel, bounds, segment_start, k.minimum(segment_start + KEY_SEGMENT, stop)
            )
            if self.merger:
                with k.when(k.constant(stop - start) > KEY_SEGMENT):
                    row_count = FIRST_SUM_ROW + feature_count
                    self.call(
                        k, self.merger, workspace.state, workspace.accumulator, row_count, width, segment_start - start
                    )
        self._emit_results(call, workspace, panel)

    def _compute_key_bounds(self, call: KernelInvocation, panel: _Panel) -> _KeyBounds:
        k, key_count = call.k, call.size(self.extents[2])
        if not self.op.has_key_range:
            return _KeyBounds((0, key_count), (0, key_count))
        min_start, max_stop, max_start, min_stop = map(k.variable, (key_count, 0, 0, key_count))
        for query in k.range(panel.first_query, panel.first_query + panel.query_count):
            start, stop = load_key_range(call, self.operands, panel.batch, query)
            for minimum, maximum, bound in (min_start, max_start, start), (min_stop, max_stop, stop):
                minimum.set(k.minimum(minimum.get(), bound))
                maximum.set(k.maximum(maximum.get(), bound))
        return _KeyBounds((min_start.get(), max_stop.get()), (max_start.get(), min_stop.get()))

    def _emit_segment(
        self, call: KernelInvocation, workspace: _Workspace, panel: _Panel, bounds: _KeyBounds, start: Int, stop: Int
    ) -> None:
        """Write the softmax state of the keys in [start, stop), which is not empty, to `workspace.state`."""
        k, width = call.k, panel.tile.width
        zeros = k.constant(0, panel.tile.dtype).splat(width)
        max_score, total = k.variable(zeros - math.inf), k.variable(zeros)
        for first_key in k.range(start, stop, KEY_BLOCK):
            key_count, previous_max = k.minimum(KEY_BLOCK, stop - first_key), max_score.get()
            self._emit_scores(call, workspace, panel, first_key, key_count, max_score)
            if self.op.has_key_range:
                common_start, common_stop = bounds.intersection
                with k.when((k.constant(first_key) < common_start) | (first_key + key_count > common_stop)):
                    max_score.set(previous_max)
                    self._mask_scores(call, workspace, panel, first_key, key_count, max_score)
            shift = compute_shift(max_score.get())
            rescale = elementary_functions.exp(previous_max - shift)
            total.set(k.fma(total.get(), rescale, _exponentiate_scores(workspace.scores, key_count, shift)))
            self._emit_weighted_sums(
                call, workspace, panel, first_key, key_count, k.constant(first_key).eq(start), rescale
            )
        (workspace.state + MAX_SCORE_ROW * width).store(max_score.get())
        (workspace.state + TOTAL_ROW * width).store(total.get())

    def _emit_scores(
        self,
        call: KernelInvocation,
        workspace: _Workspace,
        panel: _Panel,
        first_key: Int,
        key_count: Int,
        max_score: Variable,
    ) -> None:
        """Write the scores of one key block to `workspace.scores`, and update the running maximum `max_score`."""
        k, tile, width = call.k, panel.tile, panel.tile.width
        keys = locate(call, self.operands.keys, panel.batch, first_key)
        _fill_address_table(workspace.key_table, keys, key_count, self._get_stride(call, 1, 1))
        key_size, feature_stride = call.size(self.extents[3]), self._get_stride(call, 1, 2)
        for key in k.range(0, key_count, tile.row_count):
            rows = Rows(workspace.key_table + key, key_count - key, key_size, 0, feature_stride)
            self.call(k, tile, *tile.build_arguments(rows, workspace.queries, workspace.scores + key * width))
        score_operands = [
            (locate(call, access, panel.batch, panel.first_query, first_key), access.view)
            for access in self.operands.score_operands
        ]
        mask = k.create_lane_mask(panel.query_count, width)
        for key in k.range(key_count):
            operands = [
                load_along_axis(call, start + compute_axis_offset(call, view.axes[2], key), view.axes[1], width, mask)
                for start, view in score_operands
            ]
            score = modify_scores(self.op, (workspace.scores + key * width).load(width), operands)
            (workspace.scores + key * width).store(score)
            max_score.set(k.select(score > max_score.get(), score, max_score.get()))

    def _mask_scores(
        self,
        call: KernelInvocation,
        workspace: _Workspace,
        panel: _Panel,
        first_key: Int,
        key_count: Int,
        max_score: Variable,
    ) -> None:
        """Set the scores outside each query's key range to -inf, and update `max_score` with the others."""
        k, width = call.k, panel.tile.width
        bounds = (_load_per_query(call, bound, panel) for bound in self.operands.key_range)
        start, stop = (k.minimum(k.maximum(bound, first_key) - first_key, KEY_BLOCK).astype(INT32) for bound in bounds)
        for key in k.range(key_count):
            index = k.constant(key).astype(INT32)
            score = k.select((start <= index) & (stop > index), (workspace.scores + key * width).load(width), -math.inf)
            (workspace.scores + key * width).store(score)
            max_score.set(k.select(score > max_score.get(), score, max_score.get()))

    def _emit_weighted_sums(
        self,
        call: KernelInvocation,
        workspace: _Workspace,
        panel: _Panel,
        first_key: Int,
        key_count: Int,
        is_first_block: Val,
        rescale: Val,
    ) -> None:
        """Multiply the sums in `workspace.state` by `rescale`, and add the weighted values of one key block.

        The block is summed from zero, so that its terms are not rounded at the magnitude of the running sums.
        """
        k, tile, width = call.k, panel.tile, panel.tile.width
        feature_count, key_stride = call.size(self.extents[4]), self._get_stride(call, 2, 1)
        for feature in k.range(0, feature_count, tile.row_count):
            rows = Rows(
                workspace.feature_table + feature,
                feature_count - feature,
                key_count,
                first_key * key_stride,
                key_stride,
            )
            sums = workspace.state + (FIRST_SUM_ROW + feature) * width
            self.call(
                k,
                tile,
                *tile.build_arguments(rows, workspace.scores, workspace.block_sums.replace_if(is_first_block, sums)),
            )
            with k.when(~is_first_block):
                for offset in k.range(0, k.minimum(rows.count, tile.row_count) * width, width):
                    block_sum = (workspace.block_sums + offset).load(width)
                    (sums + offset).store(k.fma((sums + offset).load(width), rescale, block_sum))

    def _emit_results(self, call: KernelInvocation, workspace: _Workspace, panel: _Panel) -> None:
        k, width, lanes = call.k, panel.tile.width, panel.tile.lanes
        key_count, feature_count = call.size(self.extents[2]), call.size(self.extents[4])
        pitch, sums = call.size(round_up(self.extents[4], lanes)), workspace.state + FIRST_SUM_ROW * width
        total = (workspace.state + TOTAL_ROW * width).load(width)
        if self.operands.sink is not None:
            shift = compute_shift((workspace.state + MAX_SCORE_ROW * width).load(width))
            total = add_sink(total, shift, _load_per_query(call, self.operands.sink, panel))
        checksums = k.variable(k.constant(0, sums.dtype).splat(width))
        for feature in k.range(feature_count):
            mean = compute_weighted_mean(self.op, (sums + feature * width).load(width), total, key_count)
            (sums + feature * width).store(mean)
            if self.op.has_key_range:
                checksums.set(checksums.get() + mean)
        if self.op.has_key_range:
            (workspace.checksums + panel.first_query % self.tiles[0].width).store(checksums.get())
        self.call(k, self.transposer, sums, width, feature_count, width, workspace.results, pitch)
        emitter = FormulaEmitter.from_formula(call, self.work.formula).fix_axes({0: panel.batch})
        for lane in k.range(panel.query_count):
            query = panel.first_query + lane
            # The epilogue may overwrite its own operand, so it must not run for a query that will be recomputed.
            with k.when(~self._has_nan_result(workspace, query) if self.op.has_key_range else True):
                query_emitter = emitter.fix_axes({1: query}).hoist_invariants()
                for lane_range in k.iterate_lanes(0, feature_count, [lanes]):
                    query_emitter.vectorise(2, lane_range).store(
                        (workspace.results + (lane * pitch + lane_range.start)).load(lanes)
                    )


def _load_per_query(call: KernelInvocation, access: Access, panel: _Panel) -> Val:
    """Load the elements of a [batch, query, 1] operand for the queries of `panel`."""
    first, width = locate(call, access, panel.batch, panel.first_query), panel.tile.width
    return load_along_axis(call, first, access.view.axes[1], width, call.k.create_lane_mask(panel.query_count, width))


def _exponentiate_scores(scores: Pointer, key_count: Int, shift: Val) -> Val:
    """Replace each score by the weight exp(score - shift), and return the total of the weights."""
    k, width = scores.k, shift.lanes
    total = k.variable(k.constant(0, scores.dtype).splat(width))
    for key in k.range(key_count):
        (scores + key * width).store(
            weight := elementary_functions.exp_nonpositive((scores + key * width).load(width) - shift)
        )
        total.set(total.get() + weight)
    return total.get()


def _fill_address_table(table: Pointer, first: Pointer, count: Int, stride: Int) -> None:
    for row in table.k.range(count):
        (table + row).store((first + row * stride).to_integer())
