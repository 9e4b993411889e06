"""Tests of the life cycle: init, gen_task, load_task, run_task, sync_stream and release."""

import numpy as np
import pytest

from kernelrt.errors import DeviceError, InputError
from kernelrt.runtime import KernelRuntime
from kernelrt.testing.fixtures import (
    TABLE,
    TABLE_SIZE,
    DeviceTestBase,
    build_doubling_graph,
    build_lookup_graph,
    load_program,
)


class LifeCycleTests(DeviceTestBase):
    def test_calls_out_of_order_raise_device_error(self, runtime: KernelRuntime) -> None:
        graph = build_lookup_graph()
        with pytest.raises(DeviceError, match="gen_task first"):
            runtime.load_task(graph)
        assert "Gather_0" in str(runtime.gen_task(graph))
        with pytest.raises(DeviceError, match="load_task first"):
            runtime.run_task(graph, {"rows": np.array([2])})

    def test_unload_task_frees_memory_and_allows_reload(self, runtime: KernelRuntime) -> None:
        program, free_bytes = runtime.gen_task(build_lookup_graph()), runtime.memory_info()[0]
        for _ in range(2):
            runtime.load_task(program)
            y = runtime.run_task(program, {"rows": np.array([2, 7])})["y"]
            runtime.sync_stream()
            assert runtime.memory_info()[0] < free_bytes - TABLE.nbytes / 2
            runtime.unload_task(program)
            assert runtime.memory_info()[0] > free_bytes - TABLE.nbytes / 10
            np.testing.assert_array_equal(y.to_host(), TABLE[[2, 7]] @ TABLE)

    def test_run_task_rejects_invalid_feed_and_stays_usable(self, runtime: KernelRuntime) -> None:
        program = load_program(runtime, build_doubling_graph())
        with pytest.raises(InputError, match="'x'"):
            runtime.run_task(program, {"x": np.zeros((1, TABLE_SIZE + 1), np.float32)})
        np.testing.assert_array_equal(runtime.run_task(program, {"x": TABLE})["y"].to_host(), 2 * TABLE)

    def test_release_invalidates_runtime_programs_and_addresses(self, runtime: KernelRuntime) -> None:
        address, program = runtime.to_device(TABLE), load_program(runtime, build_doubling_graph())
        runtime.release()
        for call in address.to_host, lambda: runtime.gen_task(build_doubling_graph()), runtime.sync_stream:
            with pytest.raises(DeviceError, match="released"):
                call()
        runtime.init()
        with pytest.raises(DeviceError, match="gen_task first"):
            runtime.load_task(program)
        with pytest.raises(DeviceError, match="released"):
            runtime.run_task(load_program(runtime, build_doubling_graph()), {"x": address})
