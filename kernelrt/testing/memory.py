"""Tests of copies, layouts, memory accounting and out-of-memory errors."""

import numpy as np
import pytest

from kernelrt.errors import OutOfMemoryError
from kernelrt.runtime import KernelRuntime
from kernelrt.testing.fixtures import TABLE, DeviceTestBase, build_doubling_graph, load_program


class MemoryTests(DeviceTestBase):
    @pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "float16", "float32"])
    @pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)], ids=str)
    def test_to_device_and_to_host_round_trip(self, runtime: KernelRuntime, dtype: str, shape: tuple[int, ...]) -> None:
        original = np.asarray(np.random.default_rng(0).integers(0, 9, shape)).astype(dtype)
        address = runtime.to_device(source := original.copy())
        source[...] = address.to_host()[...] = 0  # Neither array may alias the device's buffer.
        np.testing.assert_array_equal(address.to_host(), original, strict=True)
        assert (runtime.pinned(shape, dtype).shape, address.shape, address.dtype) == (shape, shape, dtype)

    def test_run_task_accepts_feed_in_every_layout(self, runtime: KernelRuntime) -> None:
        program = load_program(runtime, build_doubling_graph())
        for layout in None, *runtime.layouts:
            y = runtime.run_task(program, {"x": runtime.to_device(TABLE[:19], layout)})["y"]
            np.testing.assert_array_equal(y.to_host(), 2 * TABLE[:19])

    def test_memory_info_tracks_allocation_and_free(self, runtime: KernelRuntime) -> None:
        free_bytes, total_bytes = runtime.memory_info()
        address = runtime.to_device(TABLE)
        padding_bytes = free_bytes - runtime.memory_info()[0] - TABLE.nbytes - runtime.block_overhead
        assert 0 <= padding_bytes < runtime.alignment
        del address
        assert runtime.memory_info() == (free_bytes, total_bytes)

    def test_out_of_memory_error_reports_usage_and_device_stays_usable(self, runtime: KernelRuntime) -> None:
        address = runtime.to_device(TABLE)
        with pytest.raises(OutOfMemoryError, match=r"(?s)are free.*largest.*351\.6 KiB"):
            runtime.pinned([runtime.memory_info()[1]], "uint8")
        y = runtime.run_task(load_program(runtime, build_doubling_graph()), {"x": address})["y"]
        np.testing.assert_array_equal(y.to_host(), 2 * TABLE)
