"""The fast path of a run, which replays the previous one without validating feeds or selecting a variant."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernelrt.native import ffi, lib
from kernelrt.plan.segments import BranchPlan, SegmentPlan
from kernelrt.plan.task_table import RNG_STATE_SLOT
from kernelrt.plan.tensor_spec import TensorSpec
from kernelrt.runtime.execution.execution_frame import Allocator, Frame
from kernelrt.runtime.execution.executor import Destinations, Executor
from kernelrt.runtime.execution.launch import Queue
from kernelrt.runtime.feed_validation import get_expected_shape

_from_buffer, _start_run = ffi.from_buffer, lib.krt_run_start


class CachedLaunch:
    """Owns the frame of a run's first segment, and reuses it for feeds of the same dtypes and ranks.

    The methods avoid calls and temporaries, because they take most of the time of a small model's run.
    """

    def __init__(
        self,
        executor: Executor,
        variant: SegmentPlan,
        frame: Frame,
        feeds: Mapping[str, np.ndarray],
        specs: Sequence[TensorSpec],
        state: Mapping[str, np.ndarray],
        state_updates: Destinations,
    ) -> None:
        """Cache the finished run of `feeds`, which end with `state`. Replays reuse `state` and `state_updates`."""
        self.executor, self.variant, self.frame = executor, variant, frame
        self.addresses, self.native_run = frame.addresses, frame.run
        self._state, self._state_updates = state, state_updates
        declared = {spec.name: spec for spec in specs}
        sizes = [size for name, x in feeds.items() for size in get_expected_shape(declared[name], x.ndim)]
        self._fixed_sizes = [(symbol, size) for symbol, size in enumerate(sizes) if isinstance(size, int)]
        self._state_symbols = [size for array in state.values() for size in array.shape]
        indices, unread_index = {slot: index for index, slot in frame.external_slots}, len(frame.external_slots)
        self.inputs = [
            (name, x.shape, x.dtype, indices.get(slot, unread_index))
            for slot, (name, x) in enumerate(feeds.items())
            if name not in state
        ]
        """Each feed's name, latest shape, dtype and index in `addresses`."""
        self._feed_count = len(self.inputs)
        self.is_one_call = [*variant.results.values()] == [
            x.slot for x in variant.tasks.outputs
        ] and variant.next_branch is None
        """Whether one call of the C runner computes every result."""
        self._rng_index = indices.get(RNG_STATE_SLOT)
        feed_names, result_names = list(feeds), {slot: name for name, slot in variant.results.items()}
        self._updates = [
            (result_names[output_slot], feed_names[input_slot])
            for output_slot, input_slot in variant.replaced_slots.items()
            if feed_names[input_slot] not in state
        ]
        """The (result, feed) names that the variant was compiled to update in place."""
        self._is_plain = self.is_one_call and self._rng_index is None and not self._updates
        self._describe_outputs()

    def run(
        self, feeds: Mapping[str, Any], out: Destinations | None, deadline: float | None, queue: Queue | None
    ) -> dict[str, Any] | None:
        """Replay the launch, and return the results. Return None, having run nothing, if the arguments do not match."""
        addresses = self.addresses
        try:
            if len(feeds) != self._feed_count:
                return None
            for name, shape, dtype, index in self.inputs:
                array = feeds[name]
                if array.dtype is not dtype and array.dtype != dtype:  # An unpickled dtype is a new object.
                    return None
                if array.shape != shape:
                    return self.run(feeds, out, deadline, queue) if self._resize(feeds) else None
                addresses[index] = _from_buffer(array)
        except LookupError, AttributeError, TypeError, ValueError, BufferError:
            return None
        if out is not None or queue is not None or not self._is_plain:
            return self._run_with_options(feeds, out, deadline, queue)
        results = {}
        for name, allocate, shape, dtype, index in self.outputs:
            results[name] = array = allocate(shape, dtype)
            addresses[index] = _from_buffer(array)
        if status := _start_run(self.native_run):
            self.frame.finish(status, deadline)
        return results

    def _run_with_options(
        self, feeds: Mapping[str, Any], out: Destinations | None, deadline: float | None, queue: Queue | None
    ) -> dict[str, Any] | None:
        if out is not None and type(out) is not dict:
            return None
        for result_name, feed_name in self._updates:
            if not out or out.get(result_name) is not feeds[feed_name]:
                return None
        if not self.is_one_call:
            return None if out else self._run_segments(feeds, deadline, queue)
        addresses, results, unmatched_count = self.addresses, {}, len(out) if out else 0
        for name, allocate, shape, dtype, index in self.outputs:
            if out and (array := out.get(name)) is not None:
                if type(array) is not np.ndarray or array.dtype != dtype or array.shape != shape:
                    return None
                if not array.flags.carray:  # It must be contiguous, aligned and writeable.
                    return None
                unmatched_count -= 1
            else:
                array = allocate(shape, dtype)
            results[name], addresses[index] = array, _from_buffer(array)
        if out and (unmatched_count or lib.krt_run_has_overlap(self.native_run, self._get_byte_counts())):
            return None
        rng_state = None
        if self._rng_index is not None:
            addresses[self._rng_index] = _from_buffer(rng_state := self.executor.generate_rng_state())
        if queue is not None:
            queue.submit(self.frame, (feeds, results, rng_state))
        elif status := _start_run(self.native_run):
            self.frame.finish(status, deadline)
        return results

    def _run_segments(
        self, feeds: Mapping[str, Any], deadline: float | None, queue: Queue | None
    ) -> dict[str, Any] | None:
        arrays = [feeds[entry[0]] for entry in self.inputs]
        for array in arrays:
            if type(array) is not np.ndarray:  # Later segments and host code may read it.
                return None
        slots, symbols = dict(enumerate((*arrays, *self._state.values()))), list(self.frame.symbols)
        results = self.executor.run_segments(
            self.variant, self.frame, slots, symbols, self._state_updates, deadline, queue
        )
        for name in self._state_updates:
            del results[name]
        return results

    def _resize(self, feeds: Mapping[str, Any]) -> bool:
        inputs, symbols = [], []
        for name, previous_shape, dtype, index in self.inputs:
            if len(shape := feeds[name].shape) != len(previous_shape):
                return False
            inputs.append((name, shape, dtype, index))
            symbols += shape
        symbols += self._state_symbols
        for symbol, size in self._fixed_sizes:
            if symbols[symbol] != size:
                return False
        self._feed_count = -1  # A failed bind leaves the frame unusable, so that no feeds may match.
        if not self.frame.bind(symbols):
            return False
        self.inputs, self._feed_count = inputs, len(inputs)
        self._describe_outputs()
        return True

    def _describe_outputs(self) -> None:
        self.outputs: list[tuple[str, Allocator, tuple[int, ...], np.dtype, int]] = []
        """Each result's name, allocator, shape, dtype and index in `addresses`."""
        self._byte_counts = None
        if self.is_one_call:
            index = len(self.frame.tasks.input_slots)
            for name, (_, allocate, shape, dtype) in zip(self.variant.results, self.frame.outputs, strict=True):
                if name not in self._state_updates:
                    self.outputs.append((name, allocate, shape, dtype, index))
                index += 1

    def _get_byte_counts(self) -> Any:
        """Return the size of each external for `krt_run_has_overlap`. A feed that is updated in place has size 0."""
        if self._byte_counts is None:
            self._byte_counts = counts = ffi.new("int64_t[]", len(self.addresses))
            updated_feeds = {feed_name for _, feed_name in self._updates}
            for name, shape, dtype, index in self.inputs:
                counts[index] = 0 if name in updated_feeds else math.prod(shape) * dtype.itemsize
            for _, _, shape, dtype, index in self.outputs:
                counts[index] = math.prod(shape) * dtype.itemsize
        return self._byte_counts

    def release(self) -> None:
        """Return the frame to the executor. The launch must not be run again."""
        self.executor.release_frame(self.variant, self.frame)


def run_and_cache(
    executor: Executor,
    branch: BranchPlan,
    feeds: Mapping[str, Any],
    out: Destinations | None = None,
    deadline: float | None = None,
    queue: Queue | None = None,
    state: Mapping[str, np.ndarray] = {},
    state_updates: Mapping[str, np.ndarray] = {},
) -> tuple[dict[str, Any], CachedLaunch | None]:
    """Run from `branch` on validated `feeds`, and return the results and, if the run can be replayed, its launch.

    `feeds` ends with `state`, and `out` includes `state_updates`.
    """
    slots, symbols = dict(enumerate(feeds.values())), list[int]()
    variant, frame = executor.enter_branch(branch, slots, symbols)
    results = executor.run_segments(variant, frame, slots, symbols, out, deadline, queue)
    # The elements of an object array are converted to strings on every run, which a replay would skip.
    has_numeric_feeds = all(isinstance(x, np.ndarray) and not x.dtype.hasobject for x in feeds.values())
    is_replayable = has_numeric_feeds and (variant.next_branch is None or len(out or ()) == len(state_updates))
    if not is_replayable or frame.timestamps or executor.requires_launch(frame):
        executor.release_frame(variant, frame)
        return results, None
    return results, CachedLaunch(executor, variant, frame, feeds, branch.inputs, state, state_updates)
