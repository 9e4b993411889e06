"""Kernels that count and find the true elements of a mask, using the bitmask of a vector comparison."""

from collections.abc import Iterator

import attrs

from kernelrt.dtypes import INT64
from kernelrt.graph.primitives.scan_sort import Count, Find
from kernelrt.graph.sizes import Size
from kernelrt.kernel.formula_emitter import locate
from kernelrt.kernel.language import Int, Pointer, Val
from kernelrt.kernel.layout_rules import register_layout_rule
from kernelrt.kernel.routine import Kernel, KernelInvocation, kernel_for
from kernelrt.kernel.row_kernel import store_rows_densely

SCANNED_LANES = 32
"""The number of elements that one branch skips when all of them are false."""

register_layout_rule(Count, Find)(store_rows_densely)


def _to_bitmask(mask: Val) -> Val:
    """Return an int64 with one bit for each lane of `mask`, which must have fewer than 64 lanes."""
    if mask.lanes == 1:
        return mask.astype(INT64)
    packed = mask.k.assign(f"bitcast {mask} to i{mask.lanes}")
    return mask.k.emit_value(INT64, 1, f"zext i{mask.lanes} {packed} to i64")


def _iterate_mask_vectors(mask: Pointer, length: Int) -> Iterator[tuple[Int, Val]]:
    """Emit a loop over `length` elements at `mask`, and yield the start index and the elements of each vector."""
    vector_end = length // SCANNED_LANES * SCANNED_LANES
    for first, stop, lanes in (0, vector_end, SCANNED_LANES), (vector_end, length, 1):
        for start in mask.k.range(first, stop, lanes):
            yield start, (mask + start).load(lanes)


def iterate_true_lanes(mask: Val) -> Iterator[Val]:
    """Emit a loop over the indices of the true lanes of `mask`, in ascending order."""
    k = mask.k
    remaining_bits = k.variable(_to_bitmask(mask))
    with k.loop_while(lambda: remaining_bits.get().ne(0)):
        bits = remaining_bits.get()
        yield k.call("llvm.cttz", (INT64, 1), bits, "i1 true", overloads=[bits])
        remaining_bits.set(bits & (bits - 1))


def iterate_true_positions(mask: Pointer, length: Int) -> Iterator[Val]:
    """Emit a loop over the positions of the true elements among the `length` at `mask`, in ascending order."""
    for start, vector in _iterate_mask_vectors(mask, length):
        for lane in iterate_true_lanes(vector):
            yield start + lane


@kernel_for(Count)
@attrs.frozen
class CountKernel(Kernel):
    @property
    def chunk_count(self) -> Size:
        return 1

    @property
    def cycles(self) -> Size:
        return self.work.operands[0].view.shape[0] // SCANNED_LANES

    def emit_chunk(self, call: KernelInvocation) -> None:
        k, (source,) = call.k, self.work.operands
        total = k.variable(0)
        for _, vector in _iterate_mask_vectors(locate(call, source), call.size(source.view.shape[0])):
            total.set(total.get() + k.intrinsic("ctpop", _to_bitmask(vector)))
        locate(call, self.work.formula.destination).store(total.get())


@kernel_for(Find)
@attrs.frozen
class FindKernel(Kernel):
    """Writes at most the counted number of positions, and pads with zeros: a feed may change after it is counted."""

    @property
    def chunk_count(self) -> Size:
        return 1

    @property
    def cycles(self) -> Size:
        return self.work.operands[0].view.shape[0] // SCANNED_LANES + 2 * self.work.formula.shape[0]

    def emit_chunk(self, call: KernelInvocation) -> None:
        k, (source,) = call.k, self.work.operands
        mask, result = locate(call, source), locate(call, self.work.formula.destination)
        length, count = call.size(source.view.shape[0]), call.size(self.work.formula.shape[0])
        found_count = k.variable(0)
        for position in iterate_true_positions(mask, length):
            with k.when(found_count.get() >= count):
                k.emit_return()
            (result + found_count.get()).store(position)
            found_count.set(found_count.get() + 1)
        for index in k.range(found_count.get(), count):
            (result + index).store(0)
