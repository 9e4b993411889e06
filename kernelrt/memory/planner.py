"""The static planner, which assigns arena offsets so that buffers with overlapping lifetimes never share bytes.

It assigns offsets largest buffer first, at typical sizes. The plan stores only which buffer lies above which, so it is
safe at all sizes, and bind recomputes the offsets with a few additions and maxima.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import numpy as np


class Lifetime(NamedTuple):
    first: int
    last: int
    """`first` and `last` are task indices, both inclusive."""
    nbytes: int


@attrs.frozen
class MemoryPlan:
    """The relative order of the buffers in an arena, from which their offsets follow at any sizes."""

    order: list[int]
    """The buffer indices, each after those of its lower neighbours."""
    lower_neighbours: list[list[int]]
    """For each buffer, the buffers that lie directly below it at some point in its lifetime."""

    def compute_offsets[T](self, sizes: Sequence[T], maximum: Callable[[T, T], T], zero: T) -> tuple[list[T], T]:
        """Return each buffer's offset and the arena's size, for `sizes` of any type that has `+` and `maximum`."""
        offsets, ends = [zero] * len(sizes), [zero] * len(sizes)
        for buffer in self.order:
            offsets[buffer] = functools.reduce(maximum, (ends[other] for other in self.lower_neighbours[buffer]), zero)
            ends[buffer] = offsets[buffer] + sizes[buffer]  # type: ignore[operator]
        covered = {other for others in self.lower_neighbours for other in others}
        return offsets, functools.reduce(maximum, (end for i, end in enumerate(ends) if i not in covered), zero)


def plan_memory(lifetimes: Sequence[Lifetime]) -> MemoryPlan:
    """Return a plan in which no two buffers with overlapping `lifetimes` share bytes."""
    first_tasks, last_tasks = (np.array([lifetime[field] for lifetime in lifetimes], np.int64) for field in (0, 1))
    offsets = _assign_offsets(first_tasks[None], last_tasks[None], [lifetime.nbytes for lifetime in lifetimes])
    order = np.argsort(offsets, kind="stable").tolist()
    top_buffers = np.full(last_tasks.max(initial=0) + 1, -1)
    lower_neighbours: list[list[int]] = [[] for _ in lifetimes]
    for buffer in order:
        tops_in_lifetime = top_buffers[first_tasks[buffer] : last_tasks[buffer] + 1]
        lower_neighbours[buffer] = [other for other in np.unique(tops_in_lifetime).tolist() if other >= 0]
        tops_in_lifetime[:] = buffer
    return MemoryPlan(order, lower_neighbours)


def plan_multi_stream_memory(first_tasks: np.ndarray, last_tasks: np.ndarray, nbytes: Sequence[int]) -> MemoryPlan:
    """Return a plan for tasks on several streams. The arrays have a row per stream and a column per buffer.

    `last_tasks` holds the last task that uses the buffer, and `first_tasks` the first task that may be unfinished when
    any use of it starts. One buffer's lifetime ends before another's begins only if its `last_tasks` are all below the
    other's `first_tasks`.
    """
    order = np.argsort(_assign_offsets(first_tasks, last_tasks, nbytes), kind="stable").tolist()
    first_tasks, last_tasks = first_tasks[:, order], last_tasks[:, order]
    lower_neighbours: list[list[int]] = [[] for _ in order]
    # Each bitset holds a buffer and all buffers transitively below it, by position in `order`.
    closures: list[int] = []
    for position, buffer in enumerate(order):
        uncovered = int.from_bytes(
            np.packbits(_find_interfering_buffers(first_tasks, last_tasks, position), bitorder="little"), "little"
        )
        closures.append(1 << position)
        while uncovered:
            lower_neighbours[buffer].append(order[top := uncovered.bit_length() - 1])
            closures[position] |= closures[top]
            uncovered &= ~closures[top]
    return MemoryPlan(order, lower_neighbours)


def _find_interfering_buffers(first_tasks: np.ndarray, last_tasks: np.ndarray, buffer: int) -> np.ndarray:
    """Return a mask of the buffers with an index below `buffer` whose lifetimes may overlap its lifetime."""
    starts_before_end = (first_tasks[:, :buffer] <= last_tasks[:, buffer, None]).any(axis=0)
    return np.logical_and(starts_before_end, (last_tasks[:, :buffer] >= first_tasks[:, buffer, None]).any(axis=0))


def _assign_offsets(first_tasks: np.ndarray, last_tasks: np.ndarray, nbytes: Sequence[int]) -> np.ndarray:
    """Return best-fit offsets: each buffer takes the smallest sufficient gap between those that interfere with it."""
    sizes = np.array([max(size, 1) for size in nbytes], float)
    order = np.lexsort((first_tasks.max(axis=0, initial=0), -sizes))
    first_tasks = first_tasks[:, order]
    last_tasks = last_tasks[:, order]
    sizes = sizes[order]
    offsets = np.zeros(len(order))
    for position in range(1, len(order)):
        interfering = np.flatnonzero(_find_interfering_buffers(first_tasks, last_tasks, position))
        interfering = interfering[np.argsort(offsets[interfering], kind="stable")]
        gap_starts = np.maximum.accumulate(np.concatenate([[0], offsets[interfering] + sizes[interfering]]))
        gaps = np.append(offsets[interfering], np.finfo(float).max) - gap_starts
        offsets[position] = gap_starts[np.argmin(np.where(gaps >= sizes[position], gaps, np.inf))]
    return offsets[np.argsort(order)]
