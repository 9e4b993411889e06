"""Matrix products with 2-, 4- or 8-bit weights, which stay packed in memory.

For a few rows, where reading the weights dominates the cost, they are decoded in registers. For more rows, a slice of a
panel is expanded into scratch and multiplied by the ordinary tile.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT32, INT32, INT64, UINT8
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Primitive, Type, Value
from kernelrt.graph.primitives.quantised import PackedMatMul
from kernelrt.graph.sizes import Size, ceildiv, estimate_size
from kernelrt.kernel.formula_emitter import FormulaEmitter, locate
from kernelrt.kernel.language import CACHE_LINE, Builder, Int, Pointer, Val, Variable
from kernelrt.kernel.layout_rules import ensure_dense, register_layout_rule
from kernelrt.kernel.library.matmul.gemm import MatMulKernel, emit_epilogue
from kernelrt.kernel.library.matmul.microkernel import Rows, Tile
from kernelrt.kernel.library.matmul.panel_packing import pack_panels
from kernelrt.kernel.routine import KernelInvocation, Routine, kernel_for
from kernelrt.kernel.summation import BLOCK_TERMS, store_partial_sums
from kernelrt.kernel.target import Target

WORD_BITS, WORD_BYTES = 32, 4

MAX_PACKED_TILE_ROWS = 4
"""The sums of this many rows leave enough registers for decoding."""

MIN_ACCUMULATORS = 3
"""With fewer accumulators, the latency of each multiply-add exceeds the time to decode their weights."""

PREFETCH_DISTANCE_BYTES = 2048
"""The prefetch distance for the packed weights: the memory latency times the rate at which they are decoded."""


@attrs.frozen
class PanelPackedMatMul(Primitive):
    """Multiplies [1, rows, K] by quantised weights [1, panel, word, width × 4 bytes].

    The scales and the optional zero points are [1, panel, block, width].
    """

    takes_epilogue = True
    columns: int
    bits: int

    def infer(self, *inputs: Value) -> Type:
        return FLOAT32, (*inputs[0].shape[:2], self.columns)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        rows, quantised_weights, *parameters = (array[0] for array in arrays)
        panel_count, block_count, width = parameters[0].shape
        packed = (
            quantised_weights.reshape(panel_count, -1, width, WORD_BYTES)
            .swapaxes(1, 2)
            .reshape(panel_count * width, block_count, -1)
        )
        by_column = (parameter.swapaxes(1, 2).reshape(-1, block_count) for parameter in parameters)
        return PackedMatMul(self.bits).evaluate(rows, packed, *by_column)[None, :, : self.columns]


@register_layout_rule(PackedMatMul)
def pack_in_panels(value: Value, target: Target) -> Value:
    assert isinstance(value.op, PackedMatMul)
    a, packed, *parameters = value.inputs
    if 0 in (*a.shape, *packed.shape):
        return F.full(value.shape, 0, FLOAT32)
    column_count = estimate_size(packed.shape[0])
    width = Tile.choose_for_columns(target, FLOAT32, column_count).width
    word_count = packed.size // (column_count * WORD_BYTES)
    interleaved = (
        packed.reshape(column_count, word_count, WORD_BYTES)
        .transpose(1, 0, 2)
        .reshape(1, word_count, column_count * WORD_BYTES)
    )
    panels = [
        pack_panels(interleaved, width * WORD_BYTES),
        *(pack_panels(parameter.T[None], width) for parameter in parameters),
    ]
    return PanelPackedMatMul(column_count, value.op.bits)(ensure_dense(a)[None], *panels)[0]


@attrs.frozen(eq=False)
class _Blocks:
    """The addresses of consecutive blocks of one panel. `zero_points` is not read if the weights have none."""

    words: Pointer
    scales: Pointer
    zero_points: Pointer
    count: Int


@attrs.frozen
class _Decoder(Routine):
    """The base class of the routines that decode quantised blocks."""

    vector_count: int
    bits: int
    block_size: int
    zero_dtype: np.dtype | None

    @property
    def lanes(self) -> int:
        return self.target.count_lanes(FLOAT32)

    @property
    def width(self) -> int:
        return self.vector_count * self.lanes

    @property
    def weights_per_word(self) -> int:
        return WORD_BITS // self.bits

    @property
    def block_words(self) -> int:
        return self.block_size // self.weights_per_word

    def declare_blocks(self, k: Builder) -> _Blocks:
        pointers = [k.add_pointer_parameter(dtype) for dtype in (np.dtype("uint32"), FLOAT32, self.zero_dtype or UINT8)]
        return _Blocks(pointers[0], pointers[1], pointers[2], k.add_integer_parameter())

    def load_row(self, start: Pointer, row: Int) -> list[Val]:
        return [
            (start + (row * self.width + vector * self.lanes)).load(self.lanes) for vector in range(self.vector_count)
        ]

    def load_offsets(self, blocks: _Blocks, block: Int) -> list[Val]:
        """Return the negated zero points of block `block`."""
        if self.zero_dtype is None:
            return [blocks.words.k.constant(-(1 << (self.bits - 1)), FLOAT32)] * self.vector_count
        return [-zero.astype(FLOAT32) for zero in self.load_row(blocks.zero_points, block)]

    def decode_words(self, blocks: _Blocks, row: Val) -> Iterator[list[Val]]:
        """Yield the float32 weights for each position along K that word row `row` holds."""
        for line in range(0, self.width * WORD_BYTES, CACHE_LINE):
            ((blocks.words + row * self.width).view(UINT8) + (PREFETCH_DISTANCE_BYTES + line)).prefetch()
        block = (row.view(np.uint64) // self.block_words).view(INT64)
        words = self.load_row(blocks.words, row)
        offsets = self.load_offsets(blocks, block)
        scales = self.load_row(blocks.scales, block)
        for field in range(self.weights_per_word):
            yield [
                self.extract_centred_value(word, field, offset) * scale
                for word, offset, scale in zip(words, offsets, scales, strict=True)
            ]

    def extract_centred_value(self, word: Val, field: int, offset: Val) -> Val:
        """Return bit field `field` of `word` as float32, plus `offset`.

        The field is converted without shifting it, and then scaled down by an exact multiplication.
        """
        shift = field * self.bits
        if shift + self.bits == WORD_BITS:
            return (word >> shift).view(INT32).astype(FLOAT32) + offset
        quantised_value = (word & (((1 << self.bits) - 1) << shift)).view(INT32).astype(FLOAT32)
        return word.k.fma(quantised_value, 2.0**-shift, offset) if shift else quantised_value + offset


@attrs.frozen
class Expander(_Decoder):
    """Dequantises blocks into a float32 panel."""

    def emit(self, k: Builder) -> None:
        blocks, panel = self.declare_blocks(k), k.add_pointer_parameter(FLOAT32)
        for row in k.range(blocks.count * self.block_words):
            for field, weights in enumerate(self.decode_words(blocks, k.constant(row))):
                for index, vector in enumerate(weights):
                    row_start = panel + row * (self.weights_per_word * self.width)
                    (row_start + (field * self.width + index * self.lanes)).store(vector)


@attrs.frozen
class PackedTile(_Decoder):
    """Multiplies up to MAX_PACKED_TILE_ROWS rows by blocks into [rows, width], bitwise equal to Expander and Tile."""

    def emit(self, k: Builder) -> None:
        blocks, table, row_count = self.declare_blocks(k), k.add_pointer_parameter(INT64), k.add_integer_parameter()
        offset = k.add_integer_parameter()
        totals = k.add_pointer_parameter(FLOAT32)
        accumulate = k.add_integer_parameter()
        word_count, chain_words = blocks.count * self.block_words, BLOCK_TERMS // self.weights_per_word
        for height in range(1, MAX_PACKED_TILE_ROWS + 1):
            with k.when(row_count.eq(height)):
                starts = [k.to_pointer((table + row).load(), FLOAT32) + offset for row in range(height)]
                # Consecutive partial sums are independent, so a single row computes several at once.
                chain_start: Int = 0
                max_chain_count = math.ceil(MIN_ACCUMULATORS / (height * self.vector_count))
                for chain_count in sorted({max_chain_count, 1}, reverse=True):
                    step = chain_count * chain_words
                    stop = word_count // step * step if chain_count > 1 else word_count
                    for first in k.range(chain_start, stop, step):
                        first_words = [first + chain * chain_words for chain in range(chain_count)]
                        chains = self._emit_chains(
                            blocks, starts, first_words, k.minimum(chain_words, word_count - first)
                        )
                        for start, sums in zip(first_words, chains, strict=True):
                            stored = [(totals + index * self.lanes, total.get()) for index, total in enumerate(sums)]
                            store_partial_sums(stored, accumulate.ne(0) | k.constant(start).ne(0))
                    chain_start = stop

    def _emit_chains(
        self, blocks: _Blocks, starts: list[Pointer], first_words: list[Int], word_count: Int
    ) -> list[list[Variable]]:
        """For each of `first_words`, return the sums over `word_count` words from it, as [row × vector]."""
        k = blocks.words.k
        zeros = k.constant(0, FLOAT32).splat(self.lanes)
        chains = [[k.variable(zeros) for _ in range(len(starts) * self.vector_count)] for _ in first_words]
        for index in k.range(word_count):
            rows = [k.constant(first + index) for first in first_words]
            decoded = [self.decode_words(blocks, row) for row in rows]
            for field, weights in enumerate(zip(*decoded, strict=True)):
                for row, vectors, sums in zip(rows, weights, chains, strict=True):
                    elements = [(start + (row * self.weights_per_word + field)).load() for start in starts]
                    for total, (element, vector) in zip(sums, itertools.product(elements, vectors), strict=True):
                        total.set(k.fma(element, vector, total.get()))
        return chains


@kernel_for(PanelPackedMatMul)
@attrs.frozen
class PackedMatMulKernel(MatMulKernel):
    @cached_property
    def tile(self) -> Tile:
        width = estimate_size(self.work.operands[2].view.shape[-1])
        return Tile(self.target, FLOAT32, width // self.target.count_lanes(FLOAT32))

    @cached_property
    def block_count(self) -> int:
        return estimate_size(self.work.operands[2].view.shape[2])

    @cached_property
    def decoders(self) -> tuple[Expander, PackedTile]:
        assert isinstance(self.work.anchor, PanelPackedMatMul)
        zero_dtype = next((zeros.dtype for zeros in self.work.operands[3:]), None)
        fields = (
            self.target,
            self.tile.vector_count,
            self.work.anchor.bits,
            estimate_size(self.reduction_size) // self.block_count,
            zero_dtype,
        )
        return Expander(*fields), PackedTile(*fields)

    @property
    def callees(self) -> Sequence[Routine]:
        return [self.tile, *self.decoders]

    @cached_property
    def slice_size(self) -> int:
        unit = math.lcm(self.decoders[0].block_size, BLOCK_TERMS)
        return max(self.max_pass_size // unit, 1) * unit

    @cached_property
    def pass_count(self) -> Size:
        return ceildiv(self.reduction_size, self.slice_size)

    @property
    def scratch_bytes(self) -> Size:
        return super().scratch_bytes + self.slice_size * self.tile.width * FLOAT32.itemsize

    def _emit_panel(
        self,
        call: KernelInvocation,
        emitter: FormulaEmitter,
        table: Pointer,
        first_row: Int,
        row_count: Int,
        weights: Pointer,
        column: Int,
    ) -> None:
        k, tile, (expander, packed_tile) = call.k, self.tile, self.decoders
        sums = (call.scratch + self.table_bytes).view(FLOAT32)
        panel = (call.scratch + call.size(super().scratch_bytes)).view(FLOAT32)

        def locate_blocks(block: Int) -> list[Pointer]:
            scales, *zero_points = (
                locate(call, operand, 0, column // tile.width, block) for operand in self.work.operands[2:]
            )
            return [
                weights + block * (expander.block_words * tile.width * WORD_BYTES),
                scales,
                *(zero_points or [scales]),
            ]

        has_few_rows = k.constant(row_count) <= MAX_PACKED_TILE_ROWS
        pass_blocks = self.slice_size // expander.block_size
        for pass_index in k.range(call.size(self.pass_count)):
            block, accumulate = pass_index * pass_blocks, self.get_accumulate_flag(pass_index)
            block_count, offset = k.minimum(pass_blocks, self.block_count - block), pass_index * self.slice_size
            with k.when(has_few_rows):
                self.call(
                    k, packed_tile, *locate_blocks(block), block_count, table, row_count, offset, sums, accumulate
                )
            with k.when(~has_few_rows):
                self.call(k, expander, *locate_blocks(block), block_count, panel)
                rows = Rows(table, row_count, block_count * expander.block_size, offset)
                for part, _, row in tile.iterate_tiles(rows, panel):
                    self.call(k, tile, *tile.build_arguments(part, panel, sums + row * tile.width, accumulate))
            self.carry_sums(call, 0, row_count, pass_index)
        for row in k.range(row_count):
            emit_epilogue(emitter.fix_axes({1: first_row + row}), tile, sums + row * tile.width, column)
