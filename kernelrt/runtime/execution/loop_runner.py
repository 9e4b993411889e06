"""Runs a loop's body, with many iterations in one call of the C runner once the shapes are stable."""

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kernelrt.dtypes import FLOAT32
from kernelrt.errors import InputError
from kernelrt.native import ffi, get_array_address, lib
from kernelrt.plan.segments import BranchPlan
from kernelrt.runtime.execution.cached_launch import CachedLaunch, run_and_cache
from kernelrt.runtime.execution.execution_frame import check_deadline
from kernelrt.runtime.execution.executor import Executor
from kernelrt.runtime.feed_validation import to_contiguous

BATCH_GROWTH, BATCH_SECONDS = 8, 0.005
"""Loop iterations run in batches that grow by this factor up to this duration, so that Ctrl-C is still handled."""

MAX_STACKED_BYTES = 16 << 20
"""The maximum size of one call's stacked outputs. They are preallocated, and the loop may stop at once."""


@attrs.define(eq=False)
class LoopBodyRunner:
    """Runs a loop's body. While the shapes stay the same, one call of the C runner executes many iterations."""

    executor: Executor
    branch: BranchPlan
    deadline: float | None
    cached_launch: CachedLaunch | None = None
    has_replayed: bool = False
    """Whether the latest iteration was a replay of `cached_launch`."""
    batch_iterations: int = BATCH_GROWTH

    def __call__(self, *feeds: Any) -> list[Any]:
        check_deadline(self.deadline)
        named_feeds = {spec.name: feed for spec, feed in zip(self.branch.inputs, feeds, strict=True)}
        results = self.cached_launch.run(named_feeds, None, self.deadline, None) if self.cached_launch else None
        self.has_replayed = results is not None
        if results is None:
            self.release_frame()
            named_feeds = {name: to_contiguous(feed) for name, feed in named_feeds.items()}
            results, self.cached_launch = run_and_cache(self.executor, self.branch, named_feeds, deadline=self.deadline)
        return [results[spec.name] for spec in self.branch.outputs]

    def get_batch_iteration_count(self, feeds: Sequence[Any], carried: range) -> int:
        cached = self.cached_launch
        if not (
            self.has_replayed and cached and not cached.frame.uses_rng and _has_stable_shapes(cached, feeds, carried)
        ):
            return 0
        is_in_order = [name for name, *_ in cached.outputs] == [spec.name for spec in self.branch.outputs]
        return self.batch_iterations if is_in_order else 0

    def repeat(
        self, feeds: Sequence[Any], carried: range, rows: Mapping[int, np.ndarray], stops: bool
    ) -> tuple[int, list[np.ndarray]]:
        check_deadline(self.deadline)
        assert self.cached_launch is not None
        start = time.monotonic()
        iteration_count, results = _run_iterations(self.cached_launch, feeds, carried, rows, stops, self.deadline)
        self.batch_iterations = (
            iteration_count * BATCH_GROWTH if time.monotonic() - start < BATCH_SECONDS else -(-iteration_count // 2)
        )
        return iteration_count, results

    def release_frame(self) -> None:
        """Return the frame of the latest iteration to its variant's idle frames."""
        if self.cached_launch:
            self.cached_launch.release()
        self.cached_launch = None

    def infer_output_types(self, *feeds: Any) -> list[tuple[np.dtype, tuple[int, ...]]]:
        """Return the dtype and shape of each body output for `feeds`, without running the body.

        A data-dependent output has its declared type, with 0 for each unknown size.
        """
        known = {}
        with contextlib.suppress(InputError):  # A body that never runs need not accept its inputs.
            variant, frame = self.executor.enter_branch(self.branch, dict(enumerate(map(to_contiguous, feeds))), [])
            slot_types = {slot: (dtype, shape) for slot, _, shape, dtype in frame.outputs}
            known = {name: slot_types[slot] for name, slot in variant.results.items() if slot in slot_types}
            self.executor.release_frame(variant, frame)
        return [
            known.get(spec.name)
            or (
                FLOAT32 if spec.dtype is None else spec.dtype,
                tuple(size if isinstance(size, int) else 0 for size in spec.shape or ()),
            )
            for spec in self.branch.outputs
        ]


def _has_stable_shapes(cached_launch: CachedLaunch, feeds: Sequence[Any], carried: range) -> bool:
    """Return whether the `carried` feeds have the same shapes and dtypes as the last replay's inputs and outputs."""
    for index, (_, _, shape, dtype, _) in zip(carried, cached_launch.outputs, strict=False):
        if not cached_launch.inputs[index][1:3] == (shape, dtype) == (feeds[index].shape, feeds[index].dtype):
            return False
    return True


def _run_iterations(
    cached_launch: CachedLaunch,
    feeds: Sequence[Any],
    carried: range,
    rows: Mapping[int, np.ndarray],
    stops: bool,
    deadline: float | None,
) -> tuple[int, list[np.ndarray]]:
    """Run a batch of iterations as `BodyRunner.repeat` specifies. Each carried value alternates between two arrays."""
    inputs, outputs = cached_launch.inputs, cached_launch.outputs
    row_bytes = sum(math.prod(shape) * dtype.itemsize for _, _, shape, dtype, _ in outputs[len(carried) :])
    count = min(*map(len, rows.values()), MAX_STACKED_BYTES // (row_bytes + 1) + 1)
    cursors = ffi.new("krt_cursor[]", len(cached_launch.addresses))
    for index, ((*_, address_index), feed) in enumerate(zip(inputs, feeds, strict=True)):
        cursors[address_index] = (
            (get_array_address(rows[index]), rows[index].strides[0]) if index in rows else (get_array_address(feed),)
        )
    pairs = []
    for index, (_, allocate, shape, dtype, address_index) in zip(carried, outputs, strict=False):
        pairs.append(pair := (allocate(shape, dtype), allocate(shape, dtype)))
        pair[0][...] = feeds[index]
        even, odd = map(get_array_address, pair)
        cursors[inputs[index][-1]], cursors[address_index] = (even, 0, odd - even), (odd, 0, even - odd)
    stacks = []
    for _, allocate, shape, dtype, address_index in outputs[len(carried) :]:
        stacks.append(stack := allocate((count, *shape), dtype))
        cursors[address_index] = get_array_address(stack), stack.nbytes // count
    completed = ffi.new("int64_t *")
    if status := lib.krt_run_iterations(
        cached_launch.native_run, cursors, outputs[0][-1] if stops else -1, count, completed
    ):
        cached_launch.frame.finish(status, deadline)
    return completed[0], [*(pair[completed[0] % 2] for pair in pairs), *(stack[: completed[0]] for stack in stacks)]
