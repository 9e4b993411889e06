"""Sorting, and top-k selection from a long row."""

from collections.abc import Callable, Sequence
from functools import cached_property

import attrs
import numpy as np

from kernelrt.dtypes import INT64
from kernelrt.graph.primitives.scan_sort import Sort
from kernelrt.graph.sizes import Size, maximum, minimum
from kernelrt.kernel.formula_emitter import locate
from kernelrt.kernel.language import Builder, Int, Pointer, Val, Variable, is_real
from kernelrt.kernel.layout_rules import register_layout_rule
from kernelrt.kernel.library.nonzero import SCANNED_LANES, iterate_true_lanes
from kernelrt.kernel.routine import KernelInvocation, Routine, kernel_for
from kernelrt.kernel.row_kernel import RowKernel, store_rows_densely

ENTRY_WORDS = 2
"""An entry is two int64 words: a key that sorts in ascending order, and the element's position."""

MIN_BATCH_SIZE = 4
"""Merging fewer candidates than this costs more than the tighter threshold saves."""

RANKED_VECTORS = 4
"""A run of this many vectors of keys is sorted in registers."""

ENTRY_CYCLES = 50
"""The cost of one entry over all the merges of a typical sort."""


register_layout_rule(Sort)(store_rows_densely)


def write_entry(entries: Pointer, index: Int, element: Val, position: Int, descending: bool) -> None:
    key = _compute_ascending_key(element)
    (entries + index * ENTRY_WORDS).store(~key if descending else key)
    (entries + (index * ENTRY_WORDS + 1)).store(position)


def load_entry_position(entries: Pointer, index: Int) -> Val:
    return (entries + (index * ENTRY_WORDS + 1)).load()


def _compute_ascending_key(x: Val) -> Val:
    k = x.k
    if not is_real(x.dtype):
        return x.astype(INT64) ^ np.iinfo(INT64).min if x.dtype == np.uint64 else x.astype(INT64)
    magnitude = abs(x).view(f"i{x.dtype.itemsize}").astype(INT64)
    return k.select(x.ne(x), np.iinfo(INT64).max, k.select(x < 0, -magnitude, magnitude))


@attrs.frozen
class MergeSorter(Routine):
    """Sorts new entries and merges them with already sorted ones. Earlier entries win ties.

    The parameters are (entries, capacity, sorted_count, new_count, limit). The new entries follow the sorted ones, and
    the first `limit` of the merged entries are written back. `entries` has three buffers of `capacity` entries each,
    and `capacity` must exceed sorted_count + new_count.
    """

    def emit(self, k: Builder) -> None:
        entries = k.add_pointer_parameter(INT64)
        capacity, sorted_words, new_words, limit = (k.add_integer_parameter() * ENTRY_WORDS for _ in range(4))
        run_length = RANKED_VECTORS * self.target.count_lanes(INT64)
        for start in k.range(0, new_words, run_length * ENTRY_WORDS):
            _sort_by_rank(
                entries + (sorted_words + start),
                k.minimum((new_words - start) // ENTRY_WORDS, run_length),
                run_length,
                entries + (capacity + start),
            )
        source = k.variable(capacity)
        destination = k.variable(sorted_words)
        width = k.variable(run_length * ENTRY_WORDS)
        with k.loop_while(lambda: width.get() < new_words):
            old, new, run = source.get(), destination.get(), width.get()
            for start in k.range(0, new_words, 2 * run):
                middle, stop = (k.minimum(start + length, new_words) for length in (run, 2 * run))
                runs = (old + start, old + middle), (old + middle, old + stop)
                _merge_runs(entries, *runs, new + start, stop - start, is_complete=True)
            source.set(new)
            destination.set(old)
            width.set(2 * run)
        count = k.minimum(sorted_words + new_words, limit)
        with k.when(sorted_words > 0):
            _merge_runs(
                entries, (k.constant(0), sorted_words), (source.get(), source.get() + new_words), 2 * capacity, count
            )
            source.set(2 * capacity)
        for offset in k.range(0, count, ENTRY_WORDS):
            (entries + offset).store((entries + (source.get() + offset)).load(ENTRY_WORDS))


def _sort_by_rank(entries: Pointer, count: Val, lanes: int, output: Pointer) -> None:
    """Sort `count` entries into `output` by computing all their ranks at once, as the number of preceding entries."""
    k = entries.k
    indices = k.vector(range(lanes))
    keys = entries.load(lanes * ENTRY_WORDS, k.create_lane_mask(count * ENTRY_WORDS, lanes * ENTRY_WORDS)).shuffle(
        range(0, lanes * ENTRY_WORDS, ENTRY_WORDS)
    )
    ranks = k.variable(k.constant(0).splat(lanes))
    for other in k.range(count):
        key = (entries + other * ENTRY_WORDS).load()
        ranks.set(ranks.get() + ((keys > key) | (keys.eq(key) & (indices > other))).astype(INT64))
    offsets, mask = ranks.get() * ENTRY_WORDS, k.create_lane_mask(count, lanes)
    output.scatter(offsets, keys, mask)
    (output + 1).scatter(offsets, (entries + 1).gather(indices * ENTRY_WORDS, mask), mask)


def _merge_runs(
    entries: Pointer,
    first: tuple[Val, Val],
    second: tuple[Val, Val],
    output: Val,
    count: Val,
    is_complete: bool = False,
) -> None:
    """Merge the sorted runs `first` and `second` without data-dependent branches.

    It may read one entry past either run. Each iteration depends on the previous one, so with `is_complete` the merge
    proceeds from both ends at once.
    """
    k = entries.k
    fronts = k.variable(first[0]), k.variable(second[0])
    backs = k.variable(first[1] - ENTRY_WORDS), k.variable(second[1] - ENTRY_WORDS)

    def load_key(offset: Val) -> Val:
        return (entries + offset).load()

    def move_entry(cursors: tuple[Variable, Variable], takes_first: Val, destination: Val, stride: int) -> None:
        # This uses arithmetic, because LLVM would turn a select that feeds the next load into a branch.
        a, b, taken = cursors[0].get(), cursors[1].get(), takes_first.astype(INT64)
        (entries + destination).store((entries + (b + taken * (a - b))).load(ENTRY_WORDS))
        cursors[0].set(a + taken * stride)
        cursors[1].set(b + stride - taken * stride)

    for offset in k.range(0, count // 2 if is_complete else count, ENTRY_WORDS):
        a, b = (cursor.get() for cursor in fronts)
        move_entry(
            fronts, (a < first[1]) & ((b >= second[1]) | (load_key(a) <= load_key(b))), output + offset, ENTRY_WORDS
        )
        if is_complete:
            a, b = (cursor.get() for cursor in backs)
            is_later = (b < second[0]) | (load_key(k.maximum(a, 0)) > load_key(b))
            move_entry(backs, (a >= first[0]) & is_later, output + count - ENTRY_WORDS - offset, -ENTRY_WORDS)


def compute_sort_scratch_bytes(capacity: Size) -> Size:
    return 3 * capacity * ENTRY_WORDS * INT64.itemsize


@kernel_for(Sort)
@attrs.frozen
class SortKernel(RowKernel):
    """Sorts the start of a row, and then scans it one vector at a time for elements that beat the current k-th."""

    @property
    def callees(self) -> Sequence[Routine]:
        return [MergeSorter(self.target)]

    @cached_property
    def sort(self) -> Sort:
        assert isinstance(self.work.anchor, Sort)
        return self.work.anchor

    @cached_property
    def length(self) -> Size:
        return self.work.operands[0].view.shape[1]

    @cached_property
    def batch_size(self) -> Size:
        """The number of candidates that are collected before each merge."""
        return maximum(self.sort.count, MIN_BATCH_SIZE)

    @cached_property
    def capacity(self) -> Size:
        return minimum(2 * self.batch_size + SCANNED_LANES, self.length) + 1

    @property
    def scratch_bytes(self) -> Size:
        return compute_sort_scratch_bytes(self.capacity)

    @property
    def row_cycles(self) -> Size:
        return self.length // 4 + self.capacity * ENTRY_CYCLES

    def emit_row(self, call: KernelInvocation, row: Int) -> None:
        k, entries, descending = call.k, call.scratch.view(INT64), self.sort.descending
        x, result = (locate(call, access, row) for access in (self.work.operands[0], self.work.formula.destination))
        length, count, batch_size, capacity = map(
            call.size, (self.length, self.sort.count, self.batch_size, self.capacity)
        )
        start = k.minimum(2 * batch_size, length)
        for index in k.range(start):
            write_entry(entries, index, (x + index).load(), index, descending)
        self.call(k, self.callees[0], entries, capacity, 0, start, count)
        if self.sort.count != self.length:
            position, entry_count = k.variable(start), k.variable(0)

            def add_candidate(index: Val) -> None:
                write_entry(entries, entry_count.get(), (x + index).load(), index, descending)
                entry_count.set(entry_count.get() + 1)

            with k.loop_while(lambda: (position.get() < length) & (k.constant(count) > 0)):
                threshold = (x + load_entry_position(entries, count - 1)).load()
                entry_count.set(count)
                with k.loop_while(lambda: (position.get() < length) & (entry_count.get() < count + batch_size)):
                    position.set(self._emit_search(x, position.get(), length, threshold, add_candidate))
                self.call(k, self.callees[0], entries, capacity, count, entry_count.get() - count, count)
        for index in k.range(count):
            (result + index).store(load_entry_position(entries, index))

    def _emit_search(
        self, x: Pointer, start: Val, length: Int, threshold: Val, add_candidate: Callable[[Val], None]
    ) -> Val:
        """Call `add_candidate` for each candidate in the vector or element at `start`, and return the next position."""
        k = x.k
        is_full_vector = start + SCANNED_LANES <= length
        for lanes, condition in (SCANNED_LANES, is_full_vector), (1, ~is_full_vector):
            with k.when(condition):
                elements = (x + start).load(lanes)
                # A NaN on either side makes a candidate, which the keys then order correctly.
                is_rejected = elements <= threshold if self.sort.descending else elements >= threshold
                for lane in iterate_true_lanes(~is_rejected):
                    add_candidate(start + lane)
        return start + k.select(is_full_vector, SCANNED_LANES, 1)
