"""The NPU's pools."""

import resource

import numpy as np
import pytest

import kernelrt
from kernelrt.graph import KernelGraph
from kernelrt.runtime import KernelRuntimeManager


def test_pool_has_chip_capacity_without_committing_pages():
    manager, before = KernelRuntimeManager(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    allocation = manager.get("npu-910:7").pinned([31 << 30], "uint8")
    assert manager.get("npu-910:7").memory_info() == ((1 << 30) - 512, 32 << 30)
    assert manager.get("npu-910:6").memory_info() == (32 << 30, 32 << 30)
    assert manager.get("npu-310").memory_info() == (8 << 30, 8 << 30)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 * before
    assert allocation.ctypes.data % 512 == 0


@pytest.mark.parametrize(("requested_bytes", "allocated_bytes"), [(0, 512), (480, 512), (481, 1024), (1024, 1536)])
def test_block_size_adds_32_bytes_and_rounds_up_to_512(requested_bytes, allocated_bytes):
    runtime = KernelRuntimeManager().get("npu")
    allocation = runtime.pinned([requested_bytes], "uint8")
    free, total = runtime.memory_info()
    assert (allocation.nbytes, total - free) == (requested_bytes, allocated_bytes)


def test_out_of_memory_error_names_largest_tensors():
    graph, weights = KernelGraph(), np.ones((16, 1 << 16), "f4")
    graph.output("y", graph.input("x", "f4", ("rows", 16)) @ weights @ weights.T)
    session = kernelrt.load(graph, "npu-310")
    with pytest.raises(kernelrt.OutOfMemoryError, match=r"(?s)of 8 GiB are free.*in it.*MatMul_0.*a weight"):
        session.run({"x": np.zeros((100_000, 16), "f4")})
    assert not session.run({"x": np.zeros((3, 16), "f4")})["y"].any()
