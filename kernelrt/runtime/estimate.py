"""The interface of a device's cost model and memory model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import attrs
import numpy as np

from kernelrt.compiler.stream_assignment import Schedule
from kernelrt.graph.fusion.fused_step import FusedStep
from kernelrt.graph.lowering.lowered_segment import LoweredSegment
from kernelrt.runtime.counting import Workload


@attrs.frozen
class PeakRates:
    """A device's peak compute rate and memory bandwidth, against which a roofline plots its tasks."""

    flops_per_second: float
    bytes_per_second: float
    source: str
    """A description of where the two figures come from, which reports display."""


@attrs.frozen
class Estimate:
    """The estimated cost of one run of a segment on the real device."""

    task_seconds: tuple[float, ...]
    """The duration of each task if it ran alone."""
    seconds: float
    """The duration of the segment, with tasks on different streams overlapping."""
    task_ends: tuple[float, ...] | None = attrs.field(default=None, kw_only=True)
    """The end time of each task in the segment, or None if the tasks run sequentially."""
    workloads: tuple[Workload, ...] | None = attrs.field(default=None, kw_only=True)
    """The workload of each task on the real device, if it differs from the simulation's."""
    peak_rates: PeakRates | None = attrs.field(default=None, kw_only=True)
    tile_bytes: Mapping[str, np.ndarray] | None = attrs.field(default=None, kw_only=True, eq=False)
    """For a tiled chip, the bytes on each tile by kind of content, when the fullest tile is at its peak."""
    tile_capacity: int | None = attrs.field(default=None, kw_only=True)
    """The memory capacity of one tile in bytes."""


type CostModel = Callable[[LoweredSegment, Sequence[FusedStep], Schedule, Sequence[int]], Estimate]
"""Estimates a segment from the fused steps of its tasks, their schedule, and the values of the symbols."""


class Footprint(Protocol):
    """A segment's memory use on a device whose memory layout differs from the host's. `str` returns its listing."""

    def load(self) -> None:
        """Reserve device memory for the weights, for the lifetime of this object."""

    def check_capacity(self, symbols: Sequence[int]) -> None:
        """Raise OutOfMemoryError unless a run with these values of `symbols` fits in device memory."""
