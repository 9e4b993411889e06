"""Elementwise operations whose operands are dense along a different axis than the result, as in a transpose.

A chunk consists of square tiles of those two axes. Such operands are transposed through registers into scratch, so that
every memory access is a full vector.
"""

from collections.abc import Sequence
from functools import cached_property

import attrs
import numpy as np

from kernelrt.graph.fusion.fused_step import Access, Formula
from kernelrt.graph.sizes import Size, ceildiv, estimate_size, maximum, minimum, prod
from kernelrt.kernel import loop_nest
from kernelrt.kernel.block_transpose import Transposer
from kernelrt.kernel.formula_emitter import FormulaEmitter, estimate_term_cycles
from kernelrt.kernel.language import Int
from kernelrt.kernel.routine import CHUNK_CYCLES, Kernel, KernelInvocation, Routine, kernel_for

TILE_SIZE = 64
"""The side of a tile: four cache lines of float32 in each direction, and 16 KiB in total."""

MIN_PLANE_ELEMENTS = 32
"""The minimum size of a plane of the two axes. With fewer elements, each register tile would be mostly empty."""


@kernel_for(None)
@attrs.frozen
class TransposingLoops(Kernel):
    @cached_property
    def formula(self) -> Formula:
        return loop_nest.simplify_loop_nest(self.work.formula)

    @cached_property
    def transposed_terms(self) -> dict[int, tuple[Access, int]]:
        """Maps the index of each term that is not dense along the result's last axis to (term, its dense axis)."""
        found: dict[int, tuple[Access, int]] = {}
        for term_index, term in enumerate(self.formula.terms):
            if (
                isinstance(term, Access)
                and term.dtype.itemsize in (2, 4, 8)
                and term.view.get_stride(-1) not in (0, 1, None, *loop_nest.SHUFFLED_STRIDES)
            ):
                dense_axes = (axis for axis in range(len(self.formula.shape)) if term.view.get_stride(axis) == 1)
                if (axis := next(dense_axes, None)) is not None and all(axis == other for _, other in found.values()):
                    found[term_index] = term, axis
        return found

    @cached_property
    def transposed_axis(self) -> int:
        return next(axis for _, axis in self.transposed_terms.values())

    @property
    def is_applicable(self) -> bool:
        if (
            self.work.formula.reduced_axes
            or not self.transposed_terms
            or self.formula.destination.view.get_stride(-1) != 1
        ):
            return False
        return estimate_size(self.formula.shape[self.transposed_axis] * self.formula.shape[-1]) >= MIN_PLANE_ELEMENTS

    def _create_transposer(self, access: Access) -> Transposer:
        return Transposer(self.target, np.dtype(f"f{access.dtype.itemsize}"))

    @property
    def callees(self) -> Sequence[Routine]:
        return list(dict.fromkeys(self._create_transposer(access) for access, _ in self.transposed_terms.values()))

    @cached_property
    def lanes(self) -> int:
        return self.target.vector_bytes // 4

    @cached_property
    def grid(self) -> list[Size]:
        tiled_axes = (self.transposed_axis, len(self.formula.shape) - 1)
        return [
            ceildiv(size, TILE_SIZE) if axis in tiled_axes else size for axis, size in enumerate(self.formula.shape)
        ]

    @cached_property
    def tile_cycles(self) -> Size:
        row_count, column_count = (minimum(self.formula.shape[axis], TILE_SIZE) for axis in (self.transposed_axis, -1))
        return row_count * ceildiv(column_count, self.lanes) * (4 + sum(map(estimate_term_cycles, self.formula.terms)))

    @cached_property
    def chunk_tiles(self) -> Size:
        return maximum(CHUNK_CYCLES // 2 // maximum(self.tile_cycles, 1), 1)

    @property
    def chunk_count(self) -> Size:
        return ceildiv(prod(self.grid), self.chunk_tiles)

    @property
    def cycles(self) -> Size:
        return prod(self.grid) * self.tile_cycles

    @property
    def scratch_bytes(self) -> Size:
        return len(self.transposed_terms) * TILE_SIZE * TILE_SIZE * 8

    def emit_chunk(self, call: KernelInvocation) -> None:
        k, size, last_axis = call.k, call.size, len(self.formula.shape) - 1
        emitter, first = FormulaEmitter.from_formula(call, self.formula), call.chunk * size(self.chunk_tiles)
        stop = k.minimum(first + size(self.chunk_tiles), size(prod(self.grid)))
        buffers = {
            term_index: (call.scratch + i * TILE_SIZE * TILE_SIZE * 8).view(term.dtype)
            for i, (term_index, (term, _)) in enumerate(self.transposed_terms.items())
        }
        for coordinates in k.iterate_coordinates(first, stop, [*map(size, self.grid)]):
            outer = {axis: i for axis, i in enumerate(coordinates) if axis not in (self.transposed_axis, last_axis)}
            plane = emitter.fix_axes(outer).hoist_invariants()
            top, left = coordinates[self.transposed_axis] * TILE_SIZE, coordinates[last_axis] * TILE_SIZE
            row_count = self._compute_tile_extent(call, self.transposed_axis, top)
            column_count = self._compute_tile_extent(call, last_axis, left)
            corner = plane.fix_axes({self.transposed_axis: top, last_axis: left})
            for term_index, (access, _) in self.transposed_terms.items():
                stride = size(access.view.axes[last_axis][0].stride)
                self.call(
                    k,
                    self._create_transposer(access),
                    corner.get_address(access),
                    stride,
                    column_count,
                    row_count,
                    buffers[term_index],
                    TILE_SIZE,
                )
            for row in k.range(row_count):
                row_emitter = plane.fix_axes({self.transposed_axis: top + row}).hoist_invariants()
                for lane_range in k.iterate_lanes(0, column_count, [self.lanes]):
                    vector_emitter = row_emitter.vectorise(
                        last_axis, attrs.evolve(lane_range, start=left + lane_range.start)
                    )
                    vector_emitter.values.update(
                        {
                            term_index: (buffer + (row * TILE_SIZE + lane_range.start)).load(lane_range.lanes)
                            for term_index, buffer in buffers.items()
                        }
                    )
                    vector_emitter.store()

    def _compute_tile_extent(self, call: KernelInvocation, axis: int, start: Int) -> Int:
        extent = call.size(self.formula.shape[axis])
        return extent if self.grid[axis] == 1 else call.k.minimum(TILE_SIZE, extent - start)
