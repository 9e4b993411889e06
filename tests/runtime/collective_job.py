"""The script that each rank runs for test_collectives.py: `python collective_job.py SCENARIO [ARGUMENTS]`."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import kernelrt
from kernelrt.distributed import rank, world_size
from kernelrt.graph import KernelGraph

UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def generate_rank_inputs(shape, dtype):
    """Return every rank's input: small integers, whose sums and products are exact in any order and dtype."""
    return np.random.default_rng(list(shape)).integers(-4, 5, (world_size(), *shape)).astype(dtype)


def load_single_node(op_type, dtype, shape, device="cpu", **attributes):
    graph = KernelGraph()
    graph.output("y", graph.op(op_type, graph.input("x", dtype, shape), **attributes))
    return kernelrt.load(graph, device=device, threads=1)


def check_all_collectives(device, dtype):
    graph = KernelGraph()
    x = graph.input("x", dtype, ("rows", "columns"))
    for reduction in UFUNCS:
        graph.output(reduction, graph.op("AllReduce", x, reduction=reduction))
    graph.output("gathered", graph.op("AllGather", x.transpose(), axis=-1))
    graph.output("scattered", graph.op("ReduceScatter", x + x))
    graph.output("scattered_max", graph.op("ReduceScatter", x.transpose(), reduction="max", axis=1))
    graph.output("broadcast", graph.op("Broadcast", x, root=world_size() - 1))
    session = kernelrt.load(graph.to_onnx(), device=device, threads=1, host_fallback=False)
    assert all(f"{name}(" in str(session.program) for name in ("AllReduce", "AllGather", "ReduceScatter", "Broadcast"))
    compiled = kernelrt.stats().kernels_compiled
    for shape in [(6, 5), (12, 1), (0, 3), (6, 0), (18, 3001)]:
        xs = generate_rank_inputs(shape, dtype)
        if device == "cpu" and xs.dtype.kind == "f" and xs.size:
            xs[0, 0, 0], xs[-1, -1, 0], xs[0, 1, 0] = np.nan, np.nan, np.inf
        with np.errstate(invalid="ignore"):
            expected = {name: ufunc.reduce(xs, dtype=dtype) for name, ufunc in UFUNCS.items()}
        expected["gathered"] = np.concatenate(xs).T
        expected["scattered"] = np.split(expected["sum"] * 2, world_size())[rank()]
        expected["scattered_max"] = np.split(expected["max"], world_size())[rank()].T
        expected["broadcast"] = xs[-1]
        for name, y in session.run({"x": xs[rank()]}).items():
            assert_array_equal(y, expected[name], f"{name} of {dtype}{shape} on {device}", strict=True)
    assert kernelrt.stats().kernels_compiled == compiled


def check_collective_order(device):
    """Check ranks that differ in which inputs are constant or equal, which results they read, and in what order."""
    graph = KernelGraph()
    x = graph.input("x", "float32", ("n",))
    first = graph.op("AllReduce", np.float32([1, 1]))
    second = graph.op("AllReduce", x if rank() else np.float32([1, 1]))
    graph.op("AllGather", np.zeros((0, 2), np.float32))
    lengths = graph.op("AllGather", graph.op("Shape", x))
    last = graph.op("Broadcast", np.float32(rank() + 7))
    outputs = {"first": first, "second": second, "lengths": lengths}
    for name, tensor in ({"last": last} | dict(reversed(outputs.items())) if rank() else outputs).items():
        graph.output(name, tensor)
    results = kernelrt.load(graph, device=device, threads=1).run({"x": np.float32([10, 20])})
    size = world_size()
    expected = {"first": [size, size], "second": [10 * size - 9, 20 * size - 19], "lengths": [2] * size, "last": 7}
    assert {name: y.tolist() for name, y in results.items()} == {name: expected[name] for name in results}


def check_partitioned_graph():
    """Check a graph of three partitions, as the NPU has no float64. Rank 0 reads no result from two of them."""
    graph = KernelGraph()
    x = graph.input("x", "float32", (2,))
    wide = graph.op("AllReduce", graph.op("Cast", x, to=onnx.TensorProto.DOUBLE))
    graph.output("y", graph.op("AllReduce", x + 1))
    last = graph.op("AllGather", wide)
    if rank():
        graph.output("last", last)
    session = kernelrt.load(graph, device=["npu", "cpu"], threads=1)
    results, size = session.run({"x": np.float32([1, 2])}), world_size()
    assert results["y"].tolist() == [2 * size, 3 * size]
    assert not rank() or results["last"].tolist() == [size, 2 * size] * size


def check_microsoft_operators():
    helper = onnx.helper
    nodes = [
        helper.make_node("AllReduce", ["x"], ["sum"], domain="com.microsoft"),
        helper.make_node("AllGather", ["sum"], ["y"], domain="com.microsoft", group_size=world_size()),
    ]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, None]) for name in "xy")
    xs = generate_rank_inputs((2, 3), "float32")
    session = kernelrt.load(helper.make_model(helper.make_graph(nodes, "main", [x], [y])), threads=1)
    assert_array_equal(session.run({"x": xs[rank()]})["y"], np.tile(xs.sum(0), world_size()))


def check_mismatch_errors(device):
    session = load_single_node("ReduceScatter", "float32", ("n",), device)
    with pytest.raises(kernelrt.InputError, match=f"has 7 on axis 0.* divides among {world_size()} ranks"):
        session.run({"x": np.ones(7, np.float32)})
    with pytest.raises(kernelrt.InputError, match=r"ReduceScatter_0.*rank 0 .*float32\[0\].* rank 1 .*float32\[6\]"):
        session.run({"x": np.ones(6 * rank(), np.float32)})
    dtype = "int32" if rank() else "float32"
    with pytest.raises(kernelrt.InputError, match=r"float32\[6\].* rank 1 .*int32\[6\]"):
        load_single_node("ReduceScatter", dtype, ("n",), device).run({"x": np.ones(6, dtype)})
    assert_array_equal(session.run({"x": np.ones(6, np.float32)})["y"], [world_size()] * (6 // world_size()))


def check_cached_program(directory):
    """Check a load from the cache in `directory`, which may hold the program of a job of another size."""
    session = kernelrt.load(Path(directory) / "gather.onnx", threads=1, cache_dir=Path(directory) / "cache")
    assert session.run({"x": np.int64([rank()])})["y"].tolist() == list(range(world_size()))


def run_all_checks(directory):
    for device in ("cpu", f"npu:{rank()}"):
        for dtype in ("float32", "float16", *(["uint8"] if device == "cpu" else [])):
            check_all_collectives(device, dtype)
        check_collective_order(device)
        if world_size() > 1:
            check_mismatch_errors(device)
    check_partitioned_graph()
    check_microsoft_operators()
    check_cached_program(directory)
    assert ("mpi4py" in sys.modules) == (world_size() > 1)
    (Path(directory) / f"rank {rank()} of {world_size()}").touch()


def stop_one_rank(mode, device):
    """Stop rank 1 between two collectives, by an exception if `mode` is "raise" and otherwise by exiting."""
    session, feeds = load_single_node("AllReduce", "float32", (2,), device), {"x": np.ones(2, np.float32)}
    session.run(feeds)
    if rank() == 1:
        raise RuntimeError("injected failure") if mode == "raise" else SystemExit(0)
    session.run(feeds)


if __name__ == "__main__":
    {"check": run_all_checks, "fail": stop_one_rank}[sys.argv[1]](*sys.argv[2:])
