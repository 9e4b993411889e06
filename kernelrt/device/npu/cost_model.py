"""The NPU's cost model: a roofline for each of the chip's kernels, laid out on the streams' timeline.

Its three constants are fitted. docs/devices.md says to what, and how well.
"""

from collections.abc import Sequence

import attrs

from kernelrt.compiler.stream_assignment import Schedule
from kernelrt.device.chip_workload import assign_kernels_to_tasks
from kernelrt.device.npu.chips import CUBE_SIDE, VECTOR_BYTES, Chip
from kernelrt.device.npu.operation_counts import Operation, count_operations
from kernelrt.device.npu.options import NpuOptions
from kernelrt.graph.fusion.fused_step import FusedStep
from kernelrt.graph.lowering.lowered_segment import LoweredSegment
from kernelrt.runtime.counting import Workload
from kernelrt.runtime.estimate import Estimate, PeakRates

ROUND_TRIP_SECONDS = 330e-6
"""The time for the host to start a task list on the device, and to detect its completion."""

LAUNCH_SECONDS = 10e-6
"""The time for a stream to dispatch a kernel, and for the cores' pipelines to fill."""

CORE_EFFICIENCY = 0.84
"""The fraction of cycles in which a busy core is not waiting for its local buffers."""


def estimate_busy_seconds(operation: Operation, chip: Chip) -> float:
    """Return the time of `operation` on `chip`, excluding its launch.

    Transfers overlap arithmetic. The vector unit consumes the cube's results, so their cycles add.
    """
    cube_cycles = operation.cube_blocks / (chip.int8_speedup if operation.is_int8 else 1)
    cycles = cube_cycles + operation.vector_bytes / VECTOR_BYTES
    # Tensors are read sequentially, so once they exceed L2 each cache line is evicted before it is reused.
    working_set = operation.intermediate_bytes + operation.dram_bytes
    traffic = operation.dram_bytes if working_set <= chip.l2_bytes else working_set
    return max(cycles / (chip.core_count * chip.hertz * CORE_EFFICIENCY), traffic / chip.dram_bytes_per_second)


def compute_task_end_times(kernels: Sequence[Sequence[float]], schedule: Schedule) -> list[float]:
    """Return the end time of each task in `schedule`. `kernels` has the busy seconds of each task's kernels.

    A kernel takes all the cores and all of DRAM's bandwidth, so another stream can hide only its launch.
    """
    ends: list[float] = []
    stream_ends: dict[str, float] = {}
    chip_free_time = 0.0
    for stream, busy, recorders in zip(schedule.streams, kernels, schedule.awaited_tasks, strict=True):
        now = max([stream_ends.get(stream, 0.0), *(ends[recorder] for recorder in recorders)])
        for seconds in busy:
            now = chip_free_time = max(now + LAUNCH_SECONDS, chip_free_time) + seconds
        ends.append(now)
        stream_ends[stream] = now
    return ends


def get_peak_rates(chip: Chip) -> PeakRates:
    flops = 2 * CUBE_SIDE**3 * chip.core_count * chip.hertz
    return PeakRates(flops, chip.dram_bytes_per_second, "the cube's float16 peak, and the bandwidth of DRAM")


@attrs.frozen
class NpuCostModel:
    """The CostModel of `chip` under `options`."""

    chip: Chip
    options: NpuOptions

    def __call__(
        self, segment: LoweredSegment, steps: Sequence[FusedStep], schedule: Schedule, symbols: Sequence[int]
    ) -> Estimate:
        if not steps:
            return Estimate((), 0.0)
        operations = count_operations(segment, symbols, self.options)
        assignments = assign_kernels_to_tasks([(each.origins, each.cube_blocks > 0) for each in operations], steps)
        kernels = [
            [estimate_busy_seconds(operations[index], self.chip) for index in indices] for indices in assignments
        ]
        task_seconds = tuple(LAUNCH_SECONDS * len(busy) + sum(busy) for busy in kernels)
        ends = tuple(ROUND_TRIP_SECONDS + end for end in compute_task_end_times(kernels, schedule))
        kernel_workloads = [
            Workload(operation.flops, operation.intermediate_bytes + operation.dram_bytes) for operation in operations
        ]
        workloads = tuple(sum((kernel_workloads[index] for index in indices), Workload()) for indices in assignments)
        return Estimate(
            task_seconds, max(ends), task_ends=ends, workloads=workloads, peak_rates=get_peak_rates(self.chip)
        )
