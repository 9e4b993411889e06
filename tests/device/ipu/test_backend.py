"""IpuBackend for inference: batches, replicas, shards, the pipeline and the life cycle."""

import numpy as np
import onnxruntime
import pytest

import kernelrt
from kernelrt.device.ipu import IpuBackend, IpuGc200, IpuStrategy, chips
from kernelrt.graph import KernelGraph
from kernelrt.graph.weights import Weight
from tests.device.networks import build_matmul_chain, build_perceptron
from tests.model_builders import normal

PIPELINED = IpuStrategy(num_ipus=2, micro_batch_size=4, batches_per_step=4, pipelining=True)
X = normal(np.random.default_rng(1), 16, 12)


@pytest.fixture(autouse=True)
def empty_chips():
    for index in range(4):
        kernelrt.get_device(("ipu", index)).reset()


def build_network(**settings):
    return build_perceptron(np.random.default_rng(0), 12, 12, 12, 12, 12, **settings)


def compute_expected(x, weights=None):
    weights = {name: weight.read() for name, weight in build_network().weights.items()} | (weights or {})
    for layer in range(4):
        x = np.tanh(x @ weights[f"w{layer}"] + weights[f"b{layer}"])
    return x


def compile_backend(graph, strategy=None, scope=None, **lists):
    backend = IpuBackend(strategy, scope=scope)
    backend.compile(graph, **lists)
    return backend


def get_used_bytes(placement):
    return [chips.CHIP_BYTES - kernelrt.get_device(each.device).memory_info()[0] for each in placement]


@pytest.mark.parametrize(
    "strategy",
    [
        IpuStrategy(),
        PIPELINED,
        IpuStrategy(num_ipus=3, batches_per_step=4),
        IpuStrategy(replicas=2, micro_batch_size=4, batches_per_step=2, device="ipu-bow"),
        IpuStrategy(num_ipus=4, replicas=2, micro_batch_size=4, batches_per_step=2, pipelining=True),
    ],
)
def test_run_matches_numpy_under_each_strategy(strategy):
    backend = compile_backend(build_network(), strategy, feed_list=["x"], fetch_list=["y"])
    assert len({each.device for each in backend.placement}) == strategy.num_ipus
    for x in X, -X:
        np.testing.assert_allclose(backend.run({"x": x})["y"], compute_expected(x), atol=1e-5)


def test_enable_fp16_halves_memory_and_stays_close():
    fp32_backend = compile_backend(build_network())
    fp16_backend = compile_backend(build_network(), IpuStrategy(enable_fp16=True))
    assert get_used_bytes(fp32_backend.placement)[0] == 2 * get_used_bytes(fp16_backend.placement)[0]
    assert 1e-5 < abs(fp16_backend.run({"x": X})["y"] - compute_expected(X)).max() < 5e-3


@pytest.mark.parametrize("pipelining", [True, False])
def test_first_stage_overlaps_second_only_with_pipelining(pipelining, monkeypatch):
    """The race checker knows whether any wait, on a stream or on the host, puts one run after another."""
    strategy = IpuStrategy(num_ipus=2, micro_batch_size=4, batches_per_step=4, pipelining=pipelining)
    backend, run_task, ends, overlaps = compile_backend(build_network(), strategy), IpuGc200.run_task, [], []

    def record_overlap(device, task, feeds, stream, out):
        results = run_task(device, task, feeds, stream, out)
        if "y" in results:
            ends.append(results["y"].ready_event)
        elif ends:
            try:
                stream.require_after("", ends[-1], "")
                overlaps.append(False)
            except kernelrt.RaceError:
                overlaps.append(True)
        return results

    monkeypatch.setattr(IpuGc200, "run_task", record_overlap)
    np.testing.assert_allclose(backend.run({"x": X})["y"], compute_expected(X), atol=1e-5)
    assert overlaps == [pipelining] * 3


def test_compile_shards_model_too_large_for_one_chip():
    graph, rng = KernelGraph(), np.random.default_rng(0)
    ids, columns, rows = graph.input("ids", "int64", (2,)), normal(rng, 2, 1 << 20, 1), []
    for name, column in zip("ab", columns, strict=True):
        rows.append(graph.op("Gather", graph.constant(np.float32(0), name), ids))
        graph.weights[name] = Weight.from_array(np.broadcast_to(column, (1 << 20, 120)))
    graph.output("y", rows[0] * rows[1])
    with pytest.raises(kernelrt.OutOfMemoryError, match="2 chips"):
        compile_backend(graph)
    result = compile_backend(graph, IpuStrategy(num_ipus=2)).run({"ids": [5, 999_999]})["y"]
    np.testing.assert_array_equal(result, np.broadcast_to(columns.prod(0)[[5, 999_999]], (2, 120)))


def test_compile_names_oversized_shard_and_releases_chips():
    backend = IpuBackend(IpuStrategy(num_ipus=2))
    with pytest.raises(kernelrt.OutOfMemoryError, match=r"in shard 0 of 2, .* the fullest"):
        backend.compile(build_matmul_chain(40, 4096, 1))
    assert backend.placement == []
    backend.compile(build_network())
    np.testing.assert_allclose(backend.run({"x": X})["y"], compute_expected(X), atol=1e-5)


def test_automatic_sharding_balances_chips():
    even = compile_backend(build_perceptron(np.random.default_rng(0), *[256] * 7, rows=64), IpuStrategy(num_ipus=3))
    assert get_used_bytes(even.placement) == [pytest.approx(2 * 256 * 256 * 4, rel=0.01)] * 3
    uneven = compile_backend(
        build_perceptron(np.random.default_rng(0), 2048, *[256] * 9, rows=64), IpuStrategy(num_ipus=2)
    )
    assert [sum("MatMul" in name for name in each.nodes) for each in uneven.placement] in ([1, 8], [2, 7])


def test_manual_sharding_passes_tensor_across_skipped_chip():
    graph = KernelGraph()
    x = graph.op("Sin", graph.input("x", "float32", ("batch", "length")))
    graph.output("y", graph.op("Reshape", graph.op("Exp", graph.op("Cos", x)) + x, graph.op("Shape", x)))
    strategy = IpuStrategy(num_ipus=3, batches_per_step=4, pipelining=True, sharding={"Cos_*": 1, "Add_3": 2})
    backend = compile_backend(graph, strategy)
    assert [each.nodes[:2] for each in backend.placement] == [("Sin_0",), ("Cos_1", "Exp_2"), ("Add_3", "Shape_4")]
    for x in X, X[:8, :5]:
        np.testing.assert_allclose(backend.run({"x": x})["y"], np.exp(np.cos(np.sin(x))) + np.sin(x), rtol=1e-5)


def test_run_joins_results_along_their_batch_axes():
    graph = KernelGraph()
    x = graph.input("x", "float32", ("batch", 4)) * graph.input("gain", "float32", ())
    for name, result in {"transposed": x.transpose(), "totals": x.sum(0), "total": x.sum(0, 1)}.items():
        graph.output(name, result)
    results, x = compile_backend(graph, PIPELINED).run({"x": X[:, :4], "gain": 2}), 2 * X[:, :4]
    np.testing.assert_array_equal(results["transposed"], x.T)
    np.testing.assert_allclose(results["totals"], x.reshape(4, 4, 4).sum(1), atol=1e-5)
    np.testing.assert_allclose(results["total"], x.reshape(4, 16).sum(1), atol=1e-5)


def test_run_raises_micro_batch_error_and_recovers():
    graph = KernelGraph()
    graph.output("y", graph.op("Exp", graph.op("Gather", X, graph.input("ids", "int64", ("batch",)))))
    backend = compile_backend(graph, PIPELINED)
    for invalid_index in 0, 7, 15:
        with pytest.raises(kernelrt.InputError, match="'Gather_0' was given an index outside"):
            backend.run({"ids": np.where(np.arange(16) == invalid_index, 99, 0)})
        np.testing.assert_allclose(backend.run({"ids": np.arange(16)})["y"], np.exp(X), rtol=1e-5)


def test_compile_reads_scope_and_weights_to_host_writes_it(tmp_path):
    identity = np.eye(12, dtype="float32")
    backend = compile_backend(build_network(), PIPELINED, scope := {"w1": identity.copy(), "unrelated": "anything"})
    scope["w1"][:] = 0
    np.testing.assert_allclose(backend.run({"x": X})["y"], compute_expected(X, {"w1": identity}), atol=1e-5)
    assert backend.weights_to_host().keys() == build_network().weights.keys() == scope.keys() - {"unrelated"}
    np.testing.assert_array_equal(scope["w1"], identity)
    backend.save_model_proto(tmp_path / "model.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": X})
    np.testing.assert_allclose(y, compute_expected(X, {"w1": identity}), atol=1e-5)
    with pytest.raises(kernelrt.InputError, match=r"scope\['w1'\] is float32\[3, 12\], expected float32\[12, 12\]"):
        compile_backend(build_network(), scope={"w1": identity[:3]})


def test_compile_takes_unfed_input_from_scope():
    graph = KernelGraph()
    graph.output("y", graph.input("x", "float32", (16, 12)) + graph.input("bias", "float32", (12,)))
    np.testing.assert_array_equal(
        compile_backend(graph, scope={"bias": X[0]}, feed_list="x").run({"x": X})["y"], X + X[0]
    )
    with pytest.raises(kernelrt.InputError, match="'bias', which is in neither feed_list nor the scope"):
        compile_backend(graph, feed_list=["x"])


def test_detach_frees_chips_and_reset_allows_recompiling(tmp_path):
    build_network().save(path := tmp_path / "model.onnx")
    backend = compile_backend(path, PIPELINED)
    path.write_bytes(b"")
    backend.run({"x": X})
    before = get_used_bytes(placement := backend.placement)
    backend.detach()
    assert (get_used_bytes(placement), min(before) > 0) == ([0, 0], True)
    other = compile_backend(build_network(), PIPELINED)
    assert other.placement == placement
    np.testing.assert_allclose(backend.run({"x": X})["y"], compute_expected(X), atol=1e-5)
    assert not {each.device for each in backend.placement} & {each.device for each in placement}
    with pytest.raises(kernelrt.DeviceError, match="call reset first"):
        backend.compile(build_network())
    backend.reset()
    with pytest.raises(kernelrt.DeviceError, match="call compile first"):
        backend.run({"x": X})
    backend.compile(build_network(), fetch_list=["Tanh_2:0"])
    assert backend.run({"x": X})["Tanh_2:0"].shape == (16, 12)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"pipelining": True}, "pipelining needs num_ipus > replicas"),
        ({"num_ipus": 3, "batches_per_step": 2, "pipelining": True}, "at least 3 micro-batches"),
        ({"num_ipus": 3, "replicas": 2}, "must be a multiple of replicas=2"),
        ({"num_ipus": 17}, "there are 16"),
        ({"batches_per_step": 0}, "positive integer"),
        ({"gradient_accumulation": 2}, "needs an optimizer"),
        ({"sharding": {"MatMul_0": 0}}, "sharding needs num_ipus > replicas"),
        ({"num_ipus": 2, "sharding": {"MatMul_0": 2}}, "a replica has chips 0 to 1"),
        ({"num_ipus": 2, "sharding": {"Conv*": 1}}, "no such node"),
        ({"num_ipus": 2, "sharding": {"MatMul_0": 0}}, "leaves chip 1 without nodes"),
        ({"num_ipus": 2, "sharding": {"MatMul_3": 1, "MatMul_6": 0}}, "flows only to later chips"),
        ({"num_ipus": 14}, "too few nodes"),
        ({"micro_batch_size": 2}, "fixes the rows of input 'x' at 4"),
        ({"batches_per_step": 3}, "has 16 rows, but a run takes 12: micro_batch_size 4 × batches_per_step 3"),
        ({"device": "cpu"}, "must be a kind of IPU"),
    ],
)
def test_invalid_strategy_raises_input_error_with_reason(settings, reason):
    with pytest.raises(kernelrt.InputError, match=reason):
        compile_backend(build_network(rows=4), IpuStrategy(**settings)).run({"x": X})
