"""Runner: the one way to run a program, which sessions, trainers, partitions and streams all call."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kernelrt.runtime.bounded_cache import copy_with_entry
from kernelrt.runtime.execution import rng_state
from kernelrt.runtime.execution.cached_launch import CachedLaunch, run_and_cache
from kernelrt.runtime.execution.context import RunContext
from kernelrt.runtime.execution.destinations import run_into
from kernelrt.runtime.execution.executor import Destinations, Executor
from kernelrt.runtime.execution.launch import OBSERVER, Queue
from kernelrt.runtime.execution.loop_runner import LoopBodyRunner
from kernelrt.runtime.feed_validation import normalise_fetch, validate_host_feeds

type Feeds = Mapping[str, Any]

type RunFunction = Callable[
    [Feeds, Sequence[str] | None, Destinations | None, float | None, Queue | None], dict[str, Any]
]
"""The signature of `Runner.run`, which a partitioned program and a tool's wrapper have too."""


class Runner:
    """Runs a loaded program from any number of threads. It owns the arenas of its runs, and replays their launches."""

    def __init__(
        self,
        context: RunContext,
        validate_feeds: Callable[[Feeds], dict[str, Any]] | None = None,
        state: Mapping[str, np.ndarray] = {},
        create_rng_state: Callable[[], np.ndarray] | None = None,
        on_compiled: Callable[[], None] | None = None,
    ) -> None:
        """Create a runner for the program of `context`.

        `validate_feeds` replaces the check against the program's inputs, and `create_rng_state` the program's own
        sequence of random states. `state` holds inputs that stay on the device. Every run reads them, and writes over
        them the results that `KernelGraph.updates` lists. `on_compiled` is called after a run that compiled a variant.
        """
        self._context, self._state, self._memory = context, state, context.memory
        self._validate_feeds = validate_feeds or functools.partial(validate_host_feeds, context.signature)
        generate_rng_state = functools.partial(
            rng_state.generate_rng_state, create_rng_state or context.create_rng_state
        )
        self._executor = Executor(context, LoopBodyRunner, generate_rng_state, on_compiled)
        self._idle_launches: list[CachedLaunch] = []
        self._idle_launches_by_fetch = {context.output_names: self._idle_launches}

    def run(
        self,
        feeds: Feeds,
        fetch: Sequence[str] | None,
        out: Destinations | None,
        deadline: float | None,
        queue: Queue | None,
    ) -> dict[str, Any]:
        """Run the program on `feeds`, and return the tensors in `fetch`, by default its outputs.

        `out` maps result names to arrays to write them into, and `deadline` is a value of `time.monotonic`. With a
        `queue`, the results are not yet written on return.
        """
        launches = self._idle_launches if fetch is None else self._get_idle_launches(fetch := normalise_fetch(fetch))
        if not self._memory.released and OBSERVER.get() is None:
            try:
                cached = launches.pop()
            except IndexError:
                pass
            else:
                results = cached.run(feeds, out, deadline, queue)
                launches.append(cached)
                if results is not None:
                    return results
        self._memory.check_not_released()
        names, validated = self._context.output_names if fetch is None else tuple(fetch), self._validate_feeds(feeds)
        if out is None:
            return self._run_validated(launches, validated, names, deadline, queue, None)
        run = functools.partial(self._run_validated, launches, validated, names, deadline, queue)
        return run_into(out, run, validated, names, can_update_feeds=True)

    def _get_idle_launches(self, fetch: tuple[str, ...]) -> list[CachedLaunch]:
        if (launches := self._idle_launches_by_fetch.get(fetch)) is None:
            self._idle_launches_by_fetch = copy_with_entry(self._idle_launches_by_fetch, fetch, launches := [])
        return launches

    def _run_validated(
        self,
        launches: list[CachedLaunch],
        feeds: dict[str, Any],
        fetch: tuple[str, ...],
        deadline: float | None,
        queue: Queue | None,
        out: Destinations | None,
    ) -> dict[str, Any]:
        if cached := _pop_launch(launches):
            # Validation converts lists and strided arrays, which may have been all that prevented a replay.
            if OBSERVER.get() is None and (results := cached.run(feeds, out, deadline, queue)) is not None:
                launches.append(cached)
                return results
            cached.release()
        context, state, feeds = self._context, self._state, {**feeds, **self._state}
        updates = {new: state[old] for new, old in context.updates.items() if old in state and new in fetch}
        destinations = {**(out or {}), **updates}
        branch = context.select_root_branch(feeds, fetch, destinations)
        results, cached = run_and_cache(self._executor, branch, feeds, destinations, deadline, queue, state, updates)
        if cached:
            launches.append(cached)
        return {name: result for name, result in results.items() if name not in updates}

    @contextlib.contextmanager
    def borrow_launch(self) -> Iterator[CachedLaunch | None]:
        """Yield the launch that the next run would replay, if any, so that the profiler can time that same path."""
        yield (cached := _pop_launch(self._idle_launches))
        if cached:
            self._idle_launches.append(cached)


def _pop_launch(launches: list[CachedLaunch]) -> CachedLaunch | None:
    try:
        return launches.pop()
    except IndexError:
        return None
