"""The state that all runs of one loaded plan share."""

import itertools
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import attrs
import numpy as np

from kernelrt.errors import DeviceError, InputError
from kernelrt.memory import MemoryManager
from kernelrt.plan.segments import BranchPlan, RootKey
from kernelrt.runtime.execution.launch import OBSERVER, Launch
from kernelrt.runtime.feed_validation import Signature
from kernelrt.thread_pool import ThreadPool


class CompilerRequiredError(Exception):
    """A stored plan has no variant for a run. The run has changed nothing, so it can be repeated with the compiler."""


def raise_closed(*_: object) -> NoReturn:
    raise DeviceError("the session is closed")


def _validate_seed(seed: Any) -> int | None:
    if seed is not None and not isinstance(seed, int | np.integer):
        raise InputError(f"seed must be an integer, not {seed!r}")
    return None if seed is None else int(seed)


@attrs.define(eq=False, kw_only=True)
class RunContext:
    """A plan on a device. A subclass that has the compiler overrides the methods that would need it."""

    signature: Signature
    output_names: tuple[str, ...]
    roots: Mapping[RootKey, BranchPlan]
    memory: MemoryManager
    thread_pool: ThreadPool
    seed: int | None = attrs.field(converter=_validate_seed)
    rng_counter: Iterator[int] = attrs.Factory(itertools.count)
    """Counts the runs that use random numbers."""
    updates: Mapping[str, str] = attrs.Factory(dict)
    """For each result that every variant may write in place, the name of the input that it overwrites."""
    is_task_by_task: bool = False
    variants_compiled: int = 0

    def create_rng_state(self) -> np.ndarray:
        """Return the contents of RNG_STATE_SLOT for the next run: the seed and the run's index."""
        seed = secrets.randbits(64) if self.seed is None else self.seed % 2**64
        return np.array([seed, next(self.rng_counter)], np.uint64)

    def return_rng_state(self, state: np.ndarray) -> None:
        """Make the next run use the index of `state` again, because its own run was abandoned."""
        self.rng_counter = itertools.chain([int(state[1])], self.rng_counter)

    def select_root_branch(
        self, feeds: Mapping[str, Any], fetch: tuple[str, ...], out: Mapping[str, np.ndarray]
    ) -> BranchPlan:
        """Return the first branch of a run. An array of `out` that is also one of `feeds` is updated in place."""
        feed_names = {id(feed): name for name, feed in feeds.items()} if out else {}
        updates = {(name, feed_names[id(array)]) for name, array in out.items() if id(array) in feed_names}
        return self.get_root_branch(tuple(feeds), fetch, tuple(sorted(updates - self.updates.items())))

    def get_root_branch(
        self, feed_names: tuple[str, ...], fetch: tuple[str, ...], updates: tuple[tuple[str, str], ...]
    ) -> BranchPlan:
        # An observer reads the graphs behind the tasks, which a plan does not have.
        if OBSERVER.get() or (branch := self.roots.get((feed_names, fetch, updates, None))) is None:
            raise CompilerRequiredError
        return branch

    def compile_variant(self, branch: Any, key: list[Any], slots: Mapping[int, Any], symbols: Sequence[int]) -> None:
        """Add to `branch` a variant for the contents of `slots`. `symbols` are those of the earlier segments."""
        raise CompilerRequiredError

    def get_launch_type(self) -> type[Launch]:
        """Return the class that runs a segment from Python. Any but Launch itself runs every segment."""
        return Launch
