"""Tests of streams, events and error propagation between streams."""

import numpy as np
import pytest

from kernelrt.errors import InputError
from kernelrt.runtime import KernelRuntime
from kernelrt.testing.fixtures import (
    TABLE,
    TABLE_SIZE,
    DeviceTestBase,
    build_doubling_graph,
    build_lookup_graph,
    load_program,
)


class OrderingTests(DeviceTestBase):
    def test_run_task_copies_feeds_before_returning(self, runtime: KernelRuntime) -> None:
        program, rows, outputs = load_program(runtime, build_lookup_graph()), np.zeros(200, np.int64), []
        for row in range(20):
            rows[:] = row
            outputs.append(runtime.run_task(program, {"rows": rows})["y"])
        np.testing.assert_array_equal([y.to_host()[-1] for y in outputs], TABLE[:20] @ TABLE)

    def test_wait_on_event_orders_two_streams(self, runtime: KernelRuntime) -> None:
        first, second = load_program(runtime, build_lookup_graph()), load_program(runtime, build_doubling_graph())
        a, b, rows = runtime.stream(), runtime.stream(), np.arange(3000) % TABLE_SIZE
        x = runtime.run_task(first, {"rows": runtime.to_device(rows)}, stream=a)["y"]
        b.wait(a.record())
        y = runtime.run_task(second, {"x": x}, stream=b)["y"]
        b.synchronize()
        np.testing.assert_array_equal(y.to_host(), 2 * TABLE[rows] @ TABLE)

    def test_error_propagates_to_waiting_stream_and_both_recover(self, runtime: KernelRuntime) -> None:
        first, second = load_program(runtime, build_lookup_graph()), load_program(runtime, build_doubling_graph())
        a, b = runtime.stream(), runtime.stream()

        def run_chain(row: int) -> np.ndarray:
            x = runtime.run_task(first, {"rows": np.array([row])}, stream=a)["y"]
            b.wait(a.record())
            return runtime.run_task(second, {"x": x}, stream=b)["y"].to_host()

        for wait in lambda: run_chain(TABLE_SIZE), a.synchronize:
            with pytest.raises(InputError, match="'Gather_0' was given an index outside"):
                wait()
        np.testing.assert_array_equal(run_chain(5), 2 * TABLE[[5]] @ TABLE)
