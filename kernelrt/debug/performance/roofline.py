"""Measures the host's peak arithmetic rate and memory bandwidth, for the roofline chart."""

import functools

import numpy as np

from kernelrt.debug.performance.profiler import Cost, profile
from kernelrt.graph import KernelGraph
from kernelrt.runtime.device_api.device_names import DEFAULT_DEVICE
from kernelrt.runtime.estimate import PeakRates
from kernelrt.runtime.session import load

MATRIX_SIZE = 512
"""Large enough for the register tile to dominate the time, and small enough for the weights to stay in cache."""

ROWS_PER_THREAD = 256

BANDWIDTH_MEBIBYTES = 256
"""The size of the array that measures bandwidth. It exceeds the last-level cache of nearly every processor."""

BANDWIDTH_ROW_LENGTH = 1 << 14

REPEATS = 5


@functools.cache
def measure_host_peak_rates(threads: int) -> PeakRates:
    """Measure the best of a few runs of a float32 matrix product and of a large sum. The result is cached."""
    product, reduction = KernelGraph(), KernelGraph()
    rows = np.ones((ROWS_PER_THREAD * threads, MATRIX_SIZE), np.float32)
    product.output("y", product.input("x", "float32", rows.shape) @ np.ones((MATRIX_SIZE, MATRIX_SIZE), np.float32))
    large_array = np.ones((BANDWIDTH_MEBIBYTES * 2**20 // (4 * BANDWIDTH_ROW_LENGTH), BANDWIDTH_ROW_LENGTH), np.float32)
    reduction.output("y", reduction.input("x", "float32", large_array.shape).sum(1))
    flops_per_second = _measure_fastest_run(product, rows, threads).gflops_per_second * 1e9
    bytes_per_second = _measure_fastest_run(reduction, large_array, threads).gigabytes_per_second * 1e9
    thread_text = f"{threads} thread{'s' * (threads > 1)}"
    method = f"a float32 matrix product and a sum over {BANDWIDTH_MEBIBYTES} MiB"
    source = f"measured on this host with {thread_text}, by {method}"
    return PeakRates(flops_per_second, bytes_per_second, source)


def _measure_fastest_run(graph: KernelGraph, x: np.ndarray, threads: int) -> Cost:
    with load(graph, DEFAULT_DEVICE, threads) as session:
        return min((profile(session, {"x": x}).measured for _ in range(REPEATS)), key=lambda cost: cost.seconds)
