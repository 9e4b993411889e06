"""Runs on different streams that use one device tensor."""

import time

import numpy as np
import pytest

import kernelrt
from kernelrt.graph import KernelGraph
from kernelrt.runtime import KernelRuntimeManager
from kernelrt.testing.fixtures import TABLE, TABLE_SIZE, build_doubling_graph, build_lookup_graph, load_program


class StreamHarness:
    def __init__(self, device):
        self.runtime = KernelRuntimeManager.instance().get(device)
        self.program = load_program(self.runtime, build_doubling_graph())
        self.streams = [self.runtime.stream() for _ in range(3)]

    def run_doubling(self, x, stream, out=None):
        return self.runtime.run_task(self.program, {"x": x}, stream, None if out is None else {"y": out})["y"]


@pytest.fixture
def npu():
    return StreamHarness("npu-310")


def test_unordered_read_raises_race_error_after_writer_finishes(npu):
    a, b, _ = npu.streams
    x = npu.run_doubling(TABLE, a)
    time.sleep(0.05)
    a.record()
    with pytest.raises(kernelrt.RaceError, match=f"{b.name} reads input 'x', which a run on {a.name} writes"):
        npu.run_doubling(x, b)
    b.wait(a.record())
    np.testing.assert_array_equal(npu.run_doubling(x, b).to_host(), 4 * TABLE)


def test_event_recorded_before_write_does_not_prevent_race_error(npu):
    a, b, _ = npu.streams
    early = a.record()
    x = npu.run_doubling(TABLE, a)
    b.wait(early)
    early.synchronize()
    b.synchronize()
    with pytest.raises(kernelrt.RaceError):
        npu.run_doubling(x, b)


def poll_event(event):
    while not event.done:
        time.sleep(0.001)


ORDERINGS = {
    "the writer's event": lambda x, a, b, c: b.wait(x.ready_event),
    "a third stream": lambda x, a, b, c: (c.wait(a.record()), b.wait(c.record())),
    "a sync": lambda x, a, b, c: a.synchronize(),
    "a sync of a stream that waited": lambda x, a, b, c: (c.wait(a.record()), c.synchronize()),
    "polling": lambda x, a, b, c: poll_event(a.record()),
    "a copy to the host": lambda x, a, b, c: x.to_host(),
}


@pytest.mark.parametrize("order", ORDERINGS.values(), ids=ORDERINGS)
def test_synchronisation_prevents_race_error(npu, order):
    order(x := npu.run_doubling(TABLE, npu.streams[0]), *npu.streams)
    np.testing.assert_array_equal(npu.run_doubling(x, npu.streams[1]).to_host(), 4 * TABLE)


def test_unordered_write_raises_race_error(npu):
    a, b, c = npu.streams
    x = npu.runtime.to_device(TABLE)
    results = [npu.run_doubling(x, stream) for stream in (a, c)]
    for reader in a, c:
        with pytest.raises(kernelrt.RaceError, match=f"{b.name} writes output 'y', which a run on {reader.name} reads"):
            npu.run_doubling(-TABLE, b, out=x)
        b.wait(reader.record())
    assert npu.run_doubling(-TABLE, b, out=x) is x
    with pytest.raises(kernelrt.RaceError, match=f"{a.name} writes output 'y', which a run on {b.name} writes"):
        npu.run_doubling(TABLE, a, out=x)
    np.testing.assert_array_equal([y.to_host() for y in (*results, x)], [2 * TABLE, 2 * TABLE, -2 * TABLE])


@pytest.mark.parametrize("device", ["npu-310", "cpu"])
def test_random_unordered_access_raises_on_npu_and_waits_on_cpu(device, rng):
    harness, arrays = StreamHarness(device), [TABLE[:2] + index for index in range(4)]
    addresses = [harness.runtime.to_device(array) for array in arrays]
    # `runs` has each run's source and target, and `predecessors` the runs that are ordered before each stream.
    runs, predecessors, race_count = [], [set(), set(), set()], 0
    for _ in range(300):
        (stream_index, other_index), (source, target) = rng.choice(3, 2, replace=False), rng.choice(4, 2, replace=False)
        conflicts = {run for run, used in enumerate(runs) if target in used or source == used[1]}
        if (choice := rng.random()) < 0.4:
            harness.streams[stream_index].wait(harness.streams[other_index].record())
            predecessors[stream_index] |= predecessors[other_index]
        elif choice < 0.45:
            harness.streams[stream_index].synchronize()
            predecessors = [each | predecessors[stream_index] for each in predecessors]
        elif harness.runtime.simulated and not conflicts <= predecessors[stream_index]:
            with pytest.raises(kernelrt.RaceError):
                harness.run_doubling(addresses[source], harness.streams[stream_index], addresses[target])
            race_count += 1
        else:
            harness.run_doubling(addresses[source], harness.streams[stream_index], addresses[target])
            arrays[target] = 2 * arrays[source]
            predecessors[stream_index].add(len(runs))
            runs.append((source, target))
    np.testing.assert_array_equal([address.to_host() for address in addresses], arrays)
    assert len(runs) > 30
    assert bool(race_count) == harness.runtime.simulated


def test_run_task_can_rewrite_output_of_failed_run(npu):
    program = load_program(npu.runtime, build_lookup_graph())
    (a, b, _) = npu.streams
    y = npu.runtime.to_device(TABLE[:1])
    npu.runtime.run_task(program, {"rows": np.array([TABLE_SIZE])}, a, {"y": y})
    with pytest.raises(kernelrt.InputError, match="index outside"):
        y.to_host()
    np.testing.assert_array_equal(npu.run_doubling(TABLE[:1], b, out=y).to_host(), 2 * TABLE[:1])


def test_run_task_copies_identity_output_to_out_address(npu):
    graph, y = KernelGraph(), npu.runtime.to_device(TABLE)
    graph.output("y", graph.op("Identity", graph.input("x", "f4", ("n", TABLE_SIZE))))
    x = npu.run_doubling(TABLE, a := npu.streams[0])
    npu.runtime.run_task(load_program(npu.runtime, graph), {"x": x}, a, {"y": y})
    np.testing.assert_array_equal(y.to_host(), 2 * TABLE)


def test_run_task_rejects_invalid_out_addresses(npu):
    x, cpu_address = npu.runtime.to_device(TABLE), KernelRuntimeManager.instance().get("cpu").to_device(TABLE)
    for out, message in [
        ({"z": npu.runtime.to_device(TABLE)}, "does not return"),
        ({"y": TABLE.copy()}, "must be a row-major DeviceAddress"),
        ({"y": npu.runtime.to_device(TABLE[:1])}, "should be float32"),
        ({"y": cpu_address}, "is on cpu:0"),
    ]:
        with pytest.raises(kernelrt.Error, match=message):
            npu.runtime.run_task(npu.program, {"x": x}, out=out)
