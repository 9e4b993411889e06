"""A table of the addresses of a patch of pixels. Reading through it pads an image without copying it."""

from collections.abc import Sequence

import attrs
import numpy as np

from kernelrt.dtypes import INT64
from kernelrt.graph.fusion.fused_step import Access
from kernelrt.graph.sizes import estimate_size, round_up
from kernelrt.kernel.formula_emitter import compute_axis_offset, locate
from kernelrt.kernel.language import CACHE_LINE, Int, Pointer, Val
from kernelrt.kernel.routine import KernelInvocation


@attrs.frozen
class IndirectionBuffer:
    """The addresses of a patch of a channels-last `image`, at `offsets` from a corner along each spatial axis."""

    image: Access
    offsets: tuple[tuple[int, ...], ...]

    @property
    def _table_bytes(self) -> int:
        return estimate_size(round_up(int(np.prod([*map(len, self.offsets)])) * INT64.itemsize, CACHE_LINE))

    @property
    def scratch_bytes(self) -> int:
        """The size of the address table and of the pixel of zeros that follows it."""
        pixel_bytes = self.image.view.shape[-1] * self.image.dtype.itemsize
        return self._table_bytes + estimate_size(round_up(pixel_bytes, CACHE_LINE))

    def clear_padding_pixel(self, scratch: Pointer) -> None:
        for line in scratch.k.range(self._table_bytes, self.scratch_bytes, CACHE_LINE):
            (scratch + line).store(scratch.k.constant(0, scratch.dtype).splat(CACHE_LINE))

    def fill_table(self, call: KernelInvocation, scratch: Pointer, batch: Int, corner: Sequence[Int]) -> None:
        """Fill the address table for the patch at `corner`, which may be outside the image."""
        k, view, zeros = call.k, self.image.view, (scratch + self._table_bytes).to_integer()
        pixels: list[tuple[Val, Val]] = [(locate(call, self.image, batch).to_integer(), k.constant(True, bool))]
        for axis, (offsets, start) in enumerate(zip(self.offsets, corner, strict=True), 1):
            positions = k.vector(offsets) + start
            is_inside = positions.view(np.uint64) < k.constant(call.size(view.shape[axis])).view(np.uint64)
            byte_offsets = k.constant(self._compute_byte_offsets(call, axis, offsets, start)).splat(len(offsets))
            lines = (
                [(byte_offsets, is_inside)]
                if axis == len(corner)
                else [(byte_offsets[i], is_inside[i]) for i in range(len(offsets))]
            )
            pixels = [
                (address + byte_offset, is_valid & is_line_valid)
                for address, is_valid in pixels
                for byte_offset, is_line_valid in lines
            ]
        for line, (addresses, is_valid) in enumerate(pixels):
            (scratch.view(INT64) + line * addresses.lanes).store(k.select(is_valid, addresses, zeros))

    def _compute_byte_offsets(self, call: KernelInvocation, axis: int, offsets: Sequence[int], start: Int) -> Int:
        modes, itemsize = self.image.view.axes[axis], self.image.dtype.itemsize
        if len(modes) == 1 and isinstance(stride := modes[0].stride, int):
            return call.k.vector([offset * stride * itemsize for offset in offsets]) + start * (stride * itemsize)
        return compute_axis_offset(call, modes, call.k.vector(offsets) + start) * itemsize

    def load_pixel_address(self, scratch: Pointer, position: Sequence[Int]) -> Pointer:
        """Return the address of the pixel at `position`, which has an index into `offsets` for each axis."""
        index = scratch.k.ravel_multi_index(position, [*map(len, self.offsets)])
        return scratch.k.to_pointer((scratch.view(INT64) + index).load(), self.image.dtype)
