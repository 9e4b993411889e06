"""Runs the segments of a graph in order, with the host tasks and loops between them."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from kernelrt.errors import InputError, ModelError, NodeError, OutOfMemoryError
from kernelrt.locks import compile_lock
from kernelrt.native import ffi
from kernelrt.plan.segments import BranchPlan, HostTask, SegmentPlan
from kernelrt.plan.task_table import RNG_STATE_SLOT
from kernelrt.runtime.execution.context import CompilerRequiredError, RunContext
from kernelrt.runtime.execution.execution_frame import Frame, check_deadline
from kernelrt.runtime.execution.launch import OBSERVER, Launch, Queue
from kernelrt.runtime.feed_validation import check_copy_destination, check_destination, copy_content, to_contiguous

type Slots = dict[int, Any]
type Destinations = Mapping[str, np.ndarray]

_from_buffer = ffi.from_buffer


class BodyRunnerFactory(Protocol):
    def __call__(self, executor: Executor, branch: BranchPlan, deadline: float | None, /) -> Any: ...


class Executor:
    """Selects or compiles the variant of each segment, and runs it on a frame from a private pool."""

    def __init__(
        self,
        context: RunContext,
        create_body_runner: BodyRunnerFactory,
        generate_rng_state: Callable[[], np.ndarray],
        on_compiled: Callable[[], None] | None,
    ) -> None:
        """`on_compiled` is called at the end of a run that compiled a variant."""
        self.context, self.generate_rng_state = context, generate_rng_state
        self._create_body_runner, self._on_compiled = create_body_runner, on_compiled
        self._idle_frames: weakref.WeakKeyDictionary[SegmentPlan, list[Frame]] = weakref.WeakKeyDictionary()
        self._reported_variant_count = context.variants_compiled
        self._body_executor = Executor(context, create_body_runner, generate_rng_state, None) if on_compiled else None
        """Runs loop bodies, whose ends are not the end of the run."""
        self._launch_type = context.get_launch_type()

    # ---- Variants and frames

    def enter_branch(self, branch: BranchPlan, slots: Slots, symbols: list[int]) -> tuple[SegmentPlan, Frame]:
        """Return the variant of `branch` that matches `slots`, and a bound frame. Append its symbols to `symbols`."""
        key, known_count = [], len(symbols)
        for query in branch.queries:
            key_part, values = query.evaluate(slots[query.slot])
            key.append(key_part)
            symbols += values
        if found := self._bind_variant(branch, key, symbols):
            return found
        with compile_lock:
            if not (found := self._bind_variant(branch, key, symbols)):
                self.context.compile_variant(branch, key, slots, symbols[:known_count])
        if found := found or self._bind_variant(branch, key, symbols):
            return found
        raise OutOfMemoryError(f"the input sizes {symbols} need tensors too large to address")

    def _bind_variant(self, branch: BranchPlan, key: list[Any], symbols: list[int]) -> tuple[SegmentPlan, Frame] | None:
        for variant in branch.variants:
            if variant.key == key:
                try:
                    frame = self._idle_frames[variant].pop()
                except LookupError:
                    self._idle_frames.setdefault(variant, [])
                    context = self.context
                    frame = Frame(variant.tasks, context.memory, context.thread_pool, context.is_task_by_task)
                if frame.bind(symbols):
                    return variant, frame
                self.release_frame(variant, frame)
        return None

    def release_frame(self, variant: SegmentPlan, frame: Frame) -> None:
        """Make `frame` available to later runs of `variant`."""
        self._idle_frames[variant].append(frame)

    def requires_launch(self, frame: Frame) -> bool:
        """Return whether Python code runs around or between the tasks, so that the C runner cannot run them alone."""
        return self._launch_type is not Launch or frame.task_by_task or OBSERVER.get() is not None

    # ---- Running

    def run_segments(
        self,
        variant: SegmentPlan,
        frame: Frame,
        slots: Slots,
        symbols: list[int],
        out: Destinations | None,
        deadline: float | None,
        queue: Queue | None,
    ) -> dict[str, Any]:
        """Run `variant` on the bound `frame`, then every later segment, and return the results.

        The caller keeps `frame`. The last segment writes into `out`, and is submitted to `queue` if there is one.
        """
        first_frame = frame
        if queue is not None and variant.next_branch is not None:
            queue.wait_for_feeds()
        while True:
            branch = variant.next_branch
            self._create_outputs(variant, frame, slots, out if branch is None else None)
            self._launch(variant, frame, slots, deadline, queue if branch is None else None)
            if frame is not first_frame:
                self.release_frame(variant, frame)
            if branch is None:
                break
            try:
                variant, frame = self._advance(variant, branch, slots, symbols, deadline)
            except CompilerRequiredError:
                if RNG_STATE_SLOT in slots:  # The repeated run must get the same random numbers.
                    self.context.return_rng_state(slots[RNG_STATE_SLOT])
                raise
        results = {name: slots[slot] for name, slot in variant.results.items()}
        for name in variant.borrowed_results:
            results[name] = copy_content(results[name])
        if self._on_compiled and self._reported_variant_count != self.context.variants_compiled and not OBSERVER.get():
            self._reported_variant_count = self.context.variants_compiled
            self._on_compiled()
        return results

    def _advance(
        self, finished: SegmentPlan, branch: BranchPlan, slots: Slots, symbols: list[int], deadline: float | None
    ) -> tuple[SegmentPlan, Frame]:
        """Run the host tasks that follow the `finished` segment, free its dead slots, and enter `branch`."""
        for task in finished.host_tasks:
            runners = [self._create_body_runner(self._body_executor or self, body, deadline) for body in task.bodies]
            slots.update(zip(task.output_slots, _run_host_task(task, runners, slots), strict=False))
        for slot in slots.keys() - finished.retained_slots:
            del slots[slot]
        if deadline is not None:
            check_deadline(deadline)
        return self.enter_branch(branch, slots, symbols)

    def _create_outputs(self, segment: SegmentPlan, frame: Frame, slots: Slots, out: Destinations | None) -> None:
        """Add to `slots` everything that `segment` defines, with uninitialised arrays for what its tasks write."""
        names = {segment.results[name]: name for name in out} if out else {}
        for slot, allocate, shape, dtype in frame.outputs:
            if out and slot in names:
                slots[slot] = check_destination(name := names.pop(slot), out[name], dtype, shape)
            else:
                slots[slot] = allocate(shape, dtype)
        if segment.create_host_values:
            segment.create_host_values(slots)
        if out:  # The caller copies these results, so an error must precede any in-place update.
            for slot, name in names.items():
                check_copy_destination(name, out[name], slots[slot])
        if frame.uses_rng and RNG_STATE_SLOT not in slots:
            slots[RNG_STATE_SLOT] = self.generate_rng_state()

    def _launch(
        self, variant: SegmentPlan, frame: Frame, slots: Slots, deadline: float | None, queue: Queue | None
    ) -> None:
        addresses = frame.addresses
        for index, slot in frame.external_slots:
            addresses[index] = _from_buffer(slots[slot])
        if self.requires_launch(frame):
            # A stored plan never requires a launch, so `variant` is the compiler's.
            launch = self._launch_type(variant, frame, slots)  # type: ignore[arg-type]
            if queue is None:
                launch.run(deadline)
            else:
                queue.run_on_caller(launch.run)
        elif queue is None:
            frame.execute(deadline)
        else:
            queue.submit(frame, slots)


def _run_host_task(task: HostTask, runners: Sequence[Any], slots: Slots) -> list[Any]:
    inputs = [None if slot is None else slots[slot] for slot in task.input_slots]
    node = f"node {task.node_name!r} ({task.op_type})"
    try:
        results = [*map(to_contiguous, task.function(*runners, *inputs))]
    except NodeError as error:
        raise InputError(f"{node} {error}.") from None
    except MemoryError as error:
        raise OutOfMemoryError(f"the host has no memory for {node}: {error}") from None
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise InputError(f"{node} cannot take its inputs: {error}") from error
    finally:
        for runner in runners:
            runner.release_frame()
    if any(task.output_names[len(results) :]):
        raise ModelError(f"node {task.node_name!r} has {len(task.output_names)} outputs, but gives {len(results)}")
    return results
