"""The memory check, superstep listing and time estimate of a segment on one chip."""

import functools
import gc
from collections.abc import Sequence

from kernelrt.compiler.stream_assignment import Schedule
from kernelrt.device.chip_workload import WorkloadCounter, assign_kernels_to_tasks
from kernelrt.device.ipu import chips
from kernelrt.device.ipu.memory import TileMemory, WeightAllocation
from kernelrt.device.ipu.out_of_memory import create_out_of_memory_error
from kernelrt.device.ipu.supersteps import ceil_divide
from kernelrt.device.ipu.tile_mapping import BOUNDARY, STATE, WEIGHTS, ChipSegment, TileMapping
from kernelrt.formatting import format_byte_count
from kernelrt.graph.fusion.fused_step import FusedStep
from kernelrt.graph.lowering.lowered_segment import LoweredSegment
from kernelrt.locks import compile_lock
from kernelrt.runtime.counting import Workload
from kernelrt.runtime.estimate import Estimate, PeakRates

MAX_CACHED_MAPPINGS = 256
"""Enough for every sequence length of a padded text. An evicted mapping is computed again when it is needed."""


class TileMapper:
    """Maps a lowered segment to tiles at any sizes. It fuses the segment again only for sizes that fail its guards."""

    def __init__(self, lowered_segment: LoweredSegment) -> None:
        self.lowered_segment = lowered_segment
        self.initial_symbols = tuple(1 if hint is None else hint for hint in lowered_segment.scope.assumptions.hints)
        """The symbol values of the run that the segment was lowered for, or 1 for each before any run."""
        with compile_lock:
            self._segments = [
                ChipSegment.from_lowered_segment(lowered_segment, lowered_segment.scope.assumptions.hints)
            ]

    def map_initial_sizes(self, fp16: bool) -> TileMapping:
        return TileMapping(self._segments[0], WorkloadCounter(self.initial_symbols), fp16)

    def map_sizes(self, symbols: Sequence[int], fp16: bool) -> TileMapping:
        counter = WorkloadCounter(symbols)
        if (segment := next((each for each in self._segments if each.is_valid_for(counter)), None)) is None:
            with compile_lock:
                self._segments.append(segment := ChipSegment.from_lowered_segment(self.lowered_segment, symbols))
        return TileMapping(segment, counter, fp16)


class TileFootprint:
    """The IPU's Footprint. Its constructor rejects a segment that fits at no size, before any kernel is compiled."""

    def __init__(self, memory: TileMemory, hertz: float, fp16: bool, lowered_segment: LoweredSegment) -> None:
        self._memory, self._hertz, self._mapper = memory, hertz, TileMapper(lowered_segment)
        self._get_mapping = functools.lru_cache(MAX_CACHED_MAPPINGS)(
            functools.partial(self._mapper.map_sizes, fp16=fp16)
        )
        self._allocations: list[WeightAllocation] = []
        self._latest_mapping, self._has_run = self._mapper.map_initial_sizes(fp16), False
        self._weight_keys = set(self._latest_mapping.segment.weight_keys.values())
        self._require_fit(self._latest_mapping, self._mapper.initial_symbols)

    def load(self) -> None:
        mapping = self._latest_mapping
        self._require_fit(mapping, self._mapper.initial_symbols)
        pairs = zip(mapping.segment.tensors, mapping.tensor_bytes, strict=True)
        weights = {mapping.segment.weight_keys[x.buffer]: nbytes for x, nbytes in pairs if x.kind == WEIGHTS}
        self._allocations = [self._memory.allocate_weight(*weight) for weight in weights.items()]

    def check_capacity(self, symbols: Sequence[int]) -> None:
        self._require_fit(mapping := self._get_mapping(tuple(symbols)), symbols)
        self._latest_mapping, self._has_run = mapping, True

    def _require_fit(self, mapping: TileMapping, symbols: Sequence[int]) -> None:
        # The chip's total usage is an upper bound on that of other programs, and is faster to compute.
        min_free_bytes = self._memory.get_memory_info()[0] // chips.TILE_COUNT
        if mapping.upper_bound <= min_free_bytes or mapping.can_fit(self._get_free_tile_bytes(mapping)):
            return
        # An unreachable session may still own memory through a reference cycle.
        gc.collect()
        if not mapping.can_fit(free_bytes := self._get_free_tile_bytes(mapping)):
            sources = self._mapper.lowered_segment.scope.assumptions.sources
            raise create_out_of_memory_error(
                self._memory.device, mapping, free_bytes, sources, symbols, self._mapper.map_sizes
            )

    def _get_free_tile_bytes(self, mapping: TileMapping) -> int:
        """Return the bytes per tile that other programs and tensors leave, assuming they are evenly distributed."""
        pairs = zip(mapping.segment.tensors, mapping.tensor_bytes, strict=True)
        segment_sizes = [nbytes for tensor, nbytes in pairs if tensor.kind in (STATE, BOUNDARY)]
        return chips.TILE_BYTES - ceil_divide(
            self._memory.count_other_bytes(self._weight_keys, segment_sizes), chips.TILE_COUNT
        )

    def __str__(self) -> str:
        mapping = self._latest_mapping
        is_symbolic = any(not isinstance(tensor.element_count, int) for tensor in mapping.segment.tensors)
        sizes = (
            "" if not is_symbolic else ", at the latest run's sizes" if self._has_run else ", with each open size at 1"
        )
        lines = [f"  supersteps on {self._memory.device}, with estimated cycles{sizes}"]
        for index, superstep in enumerate(mapping.supersteps):
            exchanges = f" in {superstep.exchange_count} rounds" if superstep.exchange_count > 1 else ""
            work = f"{'product' if superstep.is_product else 'vector work'} on {superstep.tile_count} tiles"
            received = format_byte_count(superstep.received_bytes)
            lines += [
                f"{index:4}  exchange {superstep.exchange_cycles:9} cycles  {received} a tile{exchanges}",
                f"      compute  {superstep.compute_cycles:9} cycles  {work}  # {', '.join(superstep.origins)}",
            ]
        cycles, peak = sum(superstep.cycles for superstep in mapping.supersteps), mapping.peak
        usage = f"{format_byte_count(peak.nbytes)} of {format_byte_count(chips.TILE_BYTES)}"
        peak_text = f"tile {peak.tile} is the fullest, with {usage}"
        return "\n".join([*lines, f"  {cycles} cycles in all, or {cycles / self._hertz * 1e6:.1f} µs; {peak_text}"])


def estimate_cost(
    hertz: float,
    fp16: bool,
    lowered_segment: LoweredSegment,
    steps: Sequence[FusedStep],
    schedule: Schedule,
    symbols: Sequence[int],
) -> Estimate:
    """Estimate the time of `steps` by adding the cycles of the supersteps, which never overlap.

    With `hertz` and `fp16` bound, this is a CostModel.
    """
    mapping = TileMapping(ChipSegment.from_lowered_segment(lowered_segment, symbols), WorkloadCounter(symbols), fp16)
    assignments = assign_kernels_to_tasks([(each.origins, each.is_product) for each in mapping.supersteps], steps)
    seconds = tuple(sum(mapping.supersteps[index].cycles for index in indices) / hertz for indices in assignments)
    step_workloads = [
        Workload(mapping.counter.count_flops(step), superstep.tile_count * superstep.received_bytes)
        for step, superstep in zip(mapping.segment.steps, mapping.supersteps, strict=True)
    ]
    workloads = tuple(sum((step_workloads[index] for index in indices), Workload()) for indices in assignments)
    tile_cycle_rate = chips.TILE_COUNT * hertz
    source = f"the chip's {'float16' if fp16 else 'float32'} peak, and its exchange"
    peak_rates = PeakRates(
        2 * chips.MULTIPLY_ADDS[fp16] * tile_cycle_rate, chips.EXCHANGE_BYTES * tile_cycle_rate, source
    )
    return Estimate(
        seconds,
        sum(seconds),
        workloads=workloads,
        peak_rates=peak_rates,
        tile_bytes=mapping.peak.tile_bytes,
        tile_capacity=chips.TILE_BYTES,
    )
