"""Training on the IPU, by a Trainer and through a strategy, against one CPU on the same global batch."""

import functools

import numpy as np
import onnxruntime
import pytest

import kernelrt
from kernelrt.device.ipu import IpuBackend, IpuGc200, IpuStrategy, chips
from kernelrt.graph import KernelGraph
from kernelrt.training import SGD, AdamW, CrossEntropy, MeanSquaredError
from tests.device.networks import build_matmul_chain, build_perceptron
from tests.model_builders import normal

ROW_COUNT, STEP_COUNT = 12, 10
MOMENTUM, ADAM = SGD(lr=0.1, momentum=0.9), AdamW(lr=0.01)
PIPELINED = {"num_ipus": 2, "pipelining": True, "gradient_accumulation": 3}


def build_mlp():
    return build_perceptron(np.random.default_rng(0), 6, 10, 10, 5)


def build_tied_network():
    """Build a graph with an embedding tied to the last layer, a skip connection and a convolution."""
    graph, rng = KernelGraph(), np.random.default_rng(0)
    table, filters = graph.constant(normal(rng, 5, 6), "table"), graph.constant(normal(rng, 3, 3, 3) / 3, "filters")
    first = graph.op(
        "Gather",
        table,
        graph.op("ArgMax", graph.input("x", "float32", ("batch", 6)).reshape(-1, 3, 2), axis=2, keepdims=0),
    )
    middle = graph.op("Tanh", graph.op("Conv", graph.op("Sin", first), filters, pads=[1, 1]))
    graph.output("y", (middle * first + first).mean(1) @ table.transpose())
    return graph


def create_batches():
    rng = np.random.default_rng(1)
    return [{"x": normal(rng, ROW_COUNT, 6), "labels": rng.integers(0, 5, ROW_COUNT)} for _ in range(STEP_COUNT)]


@functools.cache
def train_on_one_device(build, optimizer, device="cpu"):
    trainer = kernelrt.Trainer(build(), CrossEntropy(), optimizer, device=device)
    return [trainer.step(feeds)["loss"] for feeds in create_batches()], trainer.weights_to_host()


def compile_backend(build, optimizer, scope=None, **settings):
    backend = IpuBackend(IpuStrategy(optimizer=optimizer, loss=CrossEntropy(), **settings), scope)
    backend.compile(build())
    return backend


def assert_trained(weights, build, optimizer, atol=1e-5):
    for name, expected in train_on_one_device(build, optimizer)[1].items():
        assert abs(expected - build().weights[name].read()).max() > 0.02
        np.testing.assert_allclose(weights[name], expected, atol=atol, err_msg=name)


@pytest.mark.parametrize(("build", "optimizer"), [(build_mlp, ADAM), (build_tied_network, MOMENTUM)])
def test_trainer_on_ipu_matches_cpu(build, optimizer):
    assert_trained(train_on_one_device(build, optimizer, "ipu")[1], build, optimizer, atol=0)


def test_trainer_state_counts_against_tile_memory():
    chip, graph = IpuGc200("ipu-gc200"), build_matmul_chain(2, 512, 4)
    trainer = kernelrt.Trainer(graph, MeanSquaredError(), ADAM, device=chip)
    trainer.step({"x": np.ones((4, 512), np.float32), "target": np.ones((4, 512), np.float32)})
    state = 3 * 2 * 512 * 512 * 4
    assert chips.CHIP_BYTES - chip.memory_info()[0] == pytest.approx(state, rel=0.001)
    allocation = chip.pinned([chip.memory_info()[0] - chips.TILE_COUNT * chips.LIBRARY_BYTES], "uint8")
    with pytest.raises(kernelrt.OutOfMemoryError, match=r"4\.[12]\d+ KiB  trained weights and state"):
        trainer.step({"x": np.ones((4, 512), np.float32), "target": np.ones((4, 512), np.float64)})
    del allocation
    trainer.close()
    assert chip.memory_info()[0] == chips.CHIP_BYTES


@pytest.mark.parametrize(
    ("build", "optimizer", "settings"),
    [
        (build_mlp, ADAM, {}),
        (build_mlp, ADAM, {"replicas": 2, "gradient_accumulation": 2, "micro_batch_size": 3, "loss_scaling": 128}),
        (build_mlp, ADAM, PIPELINED),
        (build_mlp, ADAM, {**PIPELINED, "num_ipus": 4, "replicas": 2}),
        (build_tied_network, MOMENTUM, {"num_ipus": 2}),
        (
            build_tied_network,
            MOMENTUM,
            {**PIPELINED, "num_ipus": 3, "gradient_accumulation": 6, "sharding": {"Sin*": 1, "Mul*": 2}},
        ),
    ],
)
def test_ten_steps_match_one_device(build, optimizer, settings):
    backend = compile_backend(build, optimizer, **settings)
    losses = [backend.run(feeds)["loss"].mean() for feeds in create_batches()]
    np.testing.assert_allclose(losses, train_on_one_device(build, optimizer)[0], rtol=1e-4)
    assert_trained(backend.weights_to_host(), build, optimizer)


def test_ignored_labels_match_unsplit_batch():
    backend = compile_backend(build_mlp, ADAM, **PIPELINED)
    trainer = kernelrt.Trainer(build_mlp(), CrossEntropy(), ADAM)
    for feeds in create_batches():
        feeds["labels"][:7] = -100
        backend.run(feeds)
        trainer.step(feeds)
    for name, expected in trainer.weights_to_host().items():
        np.testing.assert_allclose(backend.weights_to_host()[name], expected, atol=1e-5)


def test_run_updates_once_per_batch():
    backend = compile_backend(build_mlp, ADAM, batches_per_step=STEP_COUNT, **PIPELINED)
    results = backend.run(
        {name: np.concatenate([feeds[name] for feeds in create_batches()]) for name in ("x", "labels")}
    )
    assert (results["y"].shape, results["loss"].shape) == ((STEP_COUNT * ROW_COUNT, 5), (STEP_COUNT * 3,))
    assert_trained(backend.weights_to_host(), build_mlp, ADAM)


def test_detach_and_invalid_batch_preserve_state():
    backend = compile_backend(build_mlp, ADAM, device="ipu-bow", **PIPELINED)
    devices = [kernelrt.get_device(each.device) for each in backend.placement]
    for index, feeds in enumerate(create_batches()):
        backend.run(feeds)
        if index in (3, 9):
            backend.detach()
        elif index == 5:
            with pytest.raises(kernelrt.InputError, match="index outside"):
                backend.run(feeds | {"labels": np.arange(ROW_COUNT) // 2})
    assert backend.placement == []
    assert [chip.memory_info()[0] for chip in devices] == [chips.CHIP_BYTES] * 2
    assert_trained(backend.weights_to_host(), build_mlp, ADAM)


def test_keyboard_interrupt_during_update_keeps_chips_consistent(monkeypatch):
    backend = compile_backend(build_mlp, ADAM, **PIPELINED)
    run_task = IpuGc200.run_task
    (first, *rest) = create_batches()

    def run_and_interrupt(device, task, feeds, stream, out):
        results = run_task(device, task, feeds, stream, out)
        if any("exp_avg" in name for name in out):
            monkeypatch.undo()
            raise KeyboardInterrupt
        return results

    monkeypatch.setattr(IpuGc200, "run_task", run_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        backend.run(first)
    for feeds in rest:
        backend.run(feeds)
    assert_trained(backend.weights_to_host(), build_mlp, ADAM)


def test_scope_resumes_training_under_another_strategy(tmp_path):
    scope = {"w0": (initial := build_mlp().weights["w0"].read())}
    backend = compile_backend(build_mlp, ADAM, scope, **PIPELINED)
    for feeds in create_batches()[:4]:
        backend.run(feeds)
    assert scope["w0"] is initial
    backend.weights_to_host()
    backend = compile_backend(build_mlp, ADAM, scope)
    for feeds in create_batches()[4:]:
        backend.run(feeds)
    backend.save_model_proto(tmp_path / "tuned.onnx")
    assert_trained(
        {k: x.read() for k, x in KernelGraph.from_onnx(tmp_path / "tuned.onnx").weights.items()}, build_mlp, ADAM
    )
    (y,) = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"x": feeds["x"]})
    np.testing.assert_allclose(backend.run(feeds)["y"], y, atol=1e-5)


def test_setting_lr_compiles_nothing():
    backend, feeds = compile_backend(build_mlp, ADAM), create_batches()[0]
    backend.run(feeds)
    backend.lr, before, compiled = 0, backend.weights_to_host(), kernelrt.stats().kernels_compiled
    backend.run(feeds)
    np.testing.assert_equal(backend.weights_to_host(), before)
    assert kernelrt.stats().kernels_compiled == compiled


def test_fp16_matches_fp32_and_rejects_overflowing_loss_scaling():
    backend = compile_backend(build_mlp, MOMENTUM, enable_fp16=True, loss_scaling=256, **PIPELINED)
    for feeds in create_batches():
        backend.run(feeds)
    assert_trained(backend.weights_to_host(), build_mlp, MOMENTUM, atol=2e-3)
    backend = compile_backend(build_mlp, MOMENTUM, enable_fp16=True, loss_scaling=1e9, **PIPELINED)
    with pytest.raises(kernelrt.DeviceError, match="lower the loss scaling"):
        backend.run(feeds)
    np.testing.assert_equal(backend.weights_to_host(), {name: x.read() for name, x in build_mlp().weights.items()})


def test_backward_phase_reproduces_dropout_mask():
    graph = KernelGraph()
    scaled = graph.input("x", "float32", ("batch", 50)) * graph.constant(np.ones(50, np.float32), "w")
    graph.output("y", dropped := graph.op("Dropout", scaled, np.float32(0.5), np.True_))
    graph.output("loss", dropped.sum(0, 1))
    backend = IpuBackend(IpuStrategy(optimizer=SGD(lr=1), sharding={"ReduceSum*": 1}, **PIPELINED))
    backend.compile(graph)
    y = backend.run({"x": np.ones((3, 50), np.float32)})["y"]
    assert len(np.unique(y, axis=0)) == 3
    np.testing.assert_allclose(backend.weights_to_host()["w"], 1 - y.sum(0), atol=1e-6)


def test_pipelining_rejects_insufficient_gradient_accumulation():
    with pytest.raises(kernelrt.InputError, match=r"at least 5 micro-batches .* gradient_accumulation is 4"):
        IpuStrategy(optimizer=ADAM, num_ipus=3, pipelining=True, gradient_accumulation=4)
