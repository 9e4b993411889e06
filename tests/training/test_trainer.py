"""The trainer, against PyTorch."""

import functools
import signal

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import kernelrt
from kernelrt import SGD, AdamW, CrossEntropy, InputError, MeanSquaredError, Trainer, UnsupportedError
from kernelrt.graph import KernelGraph
from tests import model_builders
from tests.model_builders import ints, model, node, normal, run_onnxruntime
from tests.training.networks import (
    assert_same_weights,
    build_network,
    create_batch,
    export_network,
    get_exported_model,
    train_with_pytorch,
)

OPTIMIZERS = {
    "plain": ("SGD", {"lr": 0.1}),
    "momentum": ("SGD", {"lr": 0.05, "momentum": 0.9}),
    "dampened": ("SGD", {"lr": 0.05, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    "nesterov": ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
    "adamw": ("AdamW", {"lr": 0.01}),
    "tuned adamw": ("AdamW", {"lr": 0.02, "betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.3}),
}
RUNS = [("mlp", optimizer, "cpu") for optimizer in OPTIMIZERS] + [("mlp", "adamw", "ipu"), ("lstm", "momentum", "cpu")]
RUNS += [(name, o, device) for name in ("cnn", "transformer") for o, device in [("adamw", "cpu"), ("momentum", "ipu")]]


@pytest.mark.parametrize(("name", "optimizer", "device"), RUNS)
def test_ten_steps_match_pytorch(name, optimizer, device):
    (kind, settings) = OPTIMIZERS[optimizer]
    net = build_network(name)
    batches = [create_batch(name, i, 8 - i % 3) for i in range(10)]
    trainer = Trainer(get_exported_model(name), CrossEntropy(), getattr(kernelrt, kind)(**settings), device=device)
    losses = [trainer.step(feeds)["loss"] for feeds in batches]
    expected = train_with_pytorch(net, getattr(torch.optim, kind)(net.parameters(), **settings), batches)
    np.testing.assert_allclose(losses, expected, atol=1e-4)
    assert_same_weights(trainer.weights_to_host(), net)
    assert trainer.updates == 10


@pytest.mark.parametrize("precision", ["allow_fp32_to_fp16", "force_fp16"])
def test_training_converges_on_npu(precision):
    from kernelrt.device.npu import NpuOptions

    options, feeds = NpuOptions(precision=precision), create_batch("cnn", 0)
    trainer = Trainer(
        get_exported_model("cnn"), CrossEntropy(), AdamW(0.02), device="npu", options=options, loss_scale=128
    )
    losses = [trainer.step(feeds)["loss"] for _ in range(40)]
    assert losses[0] > 1 and losses[-1] < 0.05


def test_npu_overflow_leaves_state_unchanged():
    trainer = Trainer(get_exported_model("mlp"), CrossEntropy(), SGD(0.1), device="npu", loss_scale=2.0**30)
    with pytest.raises(kernelrt.DeviceError, match="overflows float16"):
        trainer.step(create_batch("mlp", 0))
    assert_same_weights(trainer.weights_to_host(), build_network("mlp"), 0)
    assert trainer.updates == 0


LOSSES = {
    "squares": (MeanSquaredError(), nn.MSELoss(), lambda rng: normal(rng, 8, 4)),
    "ignored": (CrossEntropy(ignore_index=2), nn.CrossEntropyLoss(ignore_index=2), lambda rng: rng.integers(0, 4, 8)),
    "smoothed": (
        CrossEntropy(label_smoothing=0.2),
        nn.CrossEntropyLoss(label_smoothing=0.2),
        lambda rng: rng.choice([0, 1, 3, -100], 8),
    ),
    "soft": (CrossEntropy(), nn.CrossEntropyLoss(), lambda rng: rng.dirichlet([1] * 4, 8).astype(np.float32)),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_added_loss_matches_pytorch(kind):
    (loss, torch_loss, create_target), net, rng = LOSSES[kind], build_network("mlp"), np.random.default_rng(0)
    batches = [{"x": normal(rng, 8, 7), loss.target: create_target(rng)} for _ in range(3)]
    trainer = Trainer(get_exported_model("mlp"), loss, SGD(0.3))
    losses = [trainer.step(feeds)["loss"] for feeds in batches]
    np.testing.assert_allclose(
        losses, train_with_pytorch(net, torch.optim.SGD(net.parameters(), 0.3), batches, torch_loss), rtol=1e-5
    )
    assert_same_weights(trainer.weights_to_host(), net, 1e-6)


def test_step_trains_on_loss_in_model():
    rng = np.random.default_rng(0)
    x, w, labels = normal(rng, 5, 3), normal(rng, 3, 4), ints(0, 3, 1, 1, 2)
    nodes = [node("MatMul", "x w", "y"), node("SoftmaxCrossEntropyLoss", "y labels", "loss")]
    trainer = Trainer(model(nodes, {"x": x, "labels": labels}, "y loss", {"w": w}), "loss", SGD(0.5))
    outputs = trainer.step({"x": x, "labels": labels})
    np.testing.assert_allclose(outputs["y"], x @ w, 1e-5)
    errors = torch.tensor(x @ w).softmax(1).numpy() - np.eye(4)[labels]
    np.testing.assert_allclose(trainer.weights_to_host()["w"], w - 0.5 * x.T @ errors / 5, 1e-5)


def test_accumulation_and_loss_scaling_match_one_large_batch():
    net, batches = build_network("mlp"), [create_batch("mlp", i, 12) for i in range(3)]
    trainer = Trainer(get_exported_model("mlp"), CrossEntropy(), AdamW(0.01), accumulate=3, loss_scale=1024)
    for feeds in batches:
        for part in range(3):
            trainer.step({name: x[part::3] for name, x in feeds.items()})
    train_with_pytorch(net, torch.optim.AdamW(net.parameters(), 0.01), batches)
    assert_same_weights(trainer.weights_to_host(), net, 1e-5)
    assert trainer.updates == 3


def test_new_lr_or_batch_size_compiles_nothing():
    net, trainer = build_network("mlp"), Trainer(get_exported_model("mlp"), CrossEntropy(), SGD())
    counts = set()
    for index, lr in enumerate([0.3, 0.0, 0.1, 0.02]):
        trainer.lr = lr
        trainer.step(feeds := create_batch("mlp", index, 5 + index))
        train_with_pytorch(net, torch.optim.SGD(net.parameters(), lr), [feeds])
        counts.add((kernelrt.stats().kernels_compiled, len(trainer.program.list_variants())))
    assert len(counts) == 1
    assert_same_weights(trainer.weights_to_host(), net, 1e-6)


def test_evaluate_changes_nothing_and_needs_no_labels():
    net = build_network("mlp")
    trainer = Trainer(get_exported_model("mlp"), CrossEntropy(), SGD(0.1))
    feeds = create_batch("mlp", 0)
    trainer.step(feeds)
    train_with_pytorch(net, torch.optim.SGD(net.parameters(), 0.1), [feeds])
    (y,) = trainer.evaluate({"x": feeds["x"]}).values()
    np.testing.assert_allclose(y, net(torch.tensor(feeds["x"])).detach(), atol=1e-6)
    assert trainer.evaluate(feeds)["loss"] == pytest.approx(trainer.step(feeds)["loss"])


def test_step_changes_only_trainable_weights(tmp_path):
    net, feeds = build_network("mlp"), create_batch("mlp", 0)
    (path := tmp_path / "model.onnx").write_bytes(get_exported_model("mlp"))
    trainer = Trainer(path, CrossEntropy(), SGD(0.5), trainable=["0.bias", "4.*"])
    trainer.step(feeds)
    train_with_pytorch(net, torch.optim.SGD([net[0].bias, *net[4].parameters()], 0.5), [feeds])
    assert set(trainer.trainable) == trainer.weights_to_host().keys() == {"0.bias", "4.weight", "4.bias"}
    for _ in range(2):
        trainer.save(path)
    onnx.checker.check_model(saved := onnx.load(path))
    assert_same_weights({x.name: onnx.numpy_helper.to_array(x) for x in saved.graph.initializer}, net, 1e-6)
    np.testing.assert_allclose(run_onnxruntime(saved, {"x": feeds["x"]})[0], trainer.evaluate(feeds)["y"], atol=1e-6)


def test_training_mode_batch_norm_and_dropout_match_pytorch(tmp_path):
    torch.manual_seed(0)
    net, feeds = nn.Sequential(nn.Linear(7, 4), nn.BatchNorm1d(4), nn.Dropout(1e-9)), create_batch("mlp", 0)
    trainer = Trainer(
        export_network(net, feeds["x"], training=torch.onnx.TrainingMode.TRAINING), CrossEntropy(), SGD(0.1)
    )
    net[1].reset_running_stats()
    before = trainer.weights_to_host()["1.running_mean"]
    trainer.step(feeds)
    train_with_pytorch(net, torch.optim.SGD(net.parameters(), 0.1), [feeds])
    weights = trainer.weights_to_host()
    np.testing.assert_allclose(weights.pop("1.running_mean"), 0.9 * before + net[1].running_mean.numpy(), atol=1e-6)
    assert_same_weights({name: x for name, x in weights.items() if name != "1.running_var"}, net, 1e-6)
    trainer.save(tmp_path / "tuned.onnx")
    (expected,) = run_onnxruntime(onnx.load(tmp_path / "tuned.onnx"), row := {"x": feeds["x"][:1]})
    np.testing.assert_allclose(expected, trainer.evaluate(row)["y"], atol=1e-6)


def test_save_preserves_header(tmp_path):
    proto = onnx.load_from_string(get_exported_model("mlp"))
    proto.doc_string, proto.model_version, proto.domain, proto.graph.doc_string = "licence", 7, "com.example", "graph"
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    onnx.helper.set_model_props(proto, {"author": "example"})
    for source in Trainer(proto, CrossEntropy()), KernelGraph.from_onnx(proto):
        source.save(tmp_path / "saved.onnx")
        saved = onnx.load(tmp_path / "saved.onnx")
        fields = "doc_string", "model_version", "domain", "producer_name", "producer_version", "ir_version"
        for field in *fields, "metadata_props":
            assert getattr(saved, field) == getattr(proto, field), field
        assert (saved.graph.doc_string, saved.graph.input) == ("graph", proto.graph.input)


def test_float16_weights_keep_small_updates():
    w, x = np.ones(70, np.float16), np.ones(70, np.float16)
    nodes = [node("Mul", "x w", "y"), node("ReduceSum", "y", "loss", keepdims=0)]
    trainer = Trainer(model(nodes, {"x": x}, "loss", {"w": w}), optimizer=SGD(2.0**-14))
    for _ in range(64):
        trainer.step({"x": x})
    model_builders.assert_same([trainer.weights_to_host()["w"]], [w - np.float16(2.0**-8)], 0, 0)


def test_step_supports_data_dependent_shapes():
    w, x = np.float32([1, 2, 3, 4]), np.float32([2, -1, 3, -5])
    nodes = [node("Mul", "x w", "y"), node("Exp", "y", "e"), node("Greater", "e one", "keep")]
    nodes += [node("Compress", "e keep", "kept"), node("ReduceMean", "kept", "loss", keepdims=0)]
    trainer = Trainer(model(nodes, {"x": x}, "loss", {"w": w, "one": np.float32(1)}), optimizer=SGD(1e-4))
    trainer.step({"x": x})
    np.testing.assert_allclose(trainer.weights_to_host()["w"], w - 1e-4 * (x > 0) * x * np.exp(x * w) / 2, 1e-5)


def create_loop_nodes():
    body_inputs = {"i": np.array(0), "go": np.array(True), "h": np.ones(3, np.float32)}
    body = model_builders.graph([node("Identity", "go", "on"), node("Mul", "h w", "next")], body_inputs, "on next")
    return [node("Loop", "trip_count _ x", "y", body=body)]


@pytest.mark.parametrize(
    ("nodes", "node_name"),
    [(create_loop_nodes(), "Loop_y"), ([node("Round", "w", "r"), node("Mul", "x r", "y")], "Round_r")],
)
def test_step_names_node_without_gradient(nodes, node_name):
    x = np.ones(3, np.float32)
    proto = model(nodes, {"x": x}, "y", {"w": x * 2, "trip_count": np.array(2)})
    with pytest.raises(UnsupportedError, match=f"node '{node_name}'.* no gradient"):
        Trainer(proto, MeanSquaredError()).step({"x": x, "target": x})


@pytest.mark.parametrize("label", [4, -1])
def test_invalid_label_leaves_state_unchanged(label):
    trainer, feeds = Trainer(get_exported_model("transformer"), CrossEntropy(), AdamW()), create_batch("transformer", 0)
    trainer.step(feeds)
    before = trainer.weights_to_host()
    with pytest.raises(InputError, match=r"CrossEntropy.* index"):
        trainer.step(feeds | {"labels": np.full(8, label)})
    np.testing.assert_equal((trainer.weights_to_host(), trainer.updates), (before, 1))


def test_keyboard_interrupt_leaves_step_atomic():
    graph, x = KernelGraph(), np.ones((2048, 512), np.float32)
    y = graph.input("x", x.dtype, x.shape)
    for layer in range(24):
        y = y @ graph.constant(np.full((512, 512), 1 / 512, np.float32), f"w{layer}")
    graph.output("loss", y.mean())
    trainer = Trainer(graph, optimizer=SGD(1e-3), threads=1)
    trainer.step({"x": x})
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.06)
        while True:
            trainer.step({"x": x})
    signal.signal(signal.SIGALRM, previous)
    first_elements = [w[0, 0] for w in trainer.weights_to_host().values()]
    np.testing.assert_allclose(first_elements, first_elements[0], 1e-5)
    assert first_elements[0] * 512 == pytest.approx(1 - trainer.updates * 1e-3, abs=2e-4)


@pytest.mark.parametrize(
    ("action", "pattern"),
    [
        (functools.partial(Trainer, loss="loss"), "no tensor 'loss'.*'y'"),
        (functools.partial(Trainer, loss=CrossEntropy(name="y")), "already has a tensor named 'y'"),
        (functools.partial(Trainer, loss=CrossEntropy(), trainable=["0.wait"]), "no weight '0.wait'.*0.weight"),
        (functools.partial(Trainer, loss=CrossEntropy(), trainable=[]), "nothing to train"),
        (functools.partial(Trainer, loss=CrossEntropy(), accumulate=0), "accumulate"),
        (functools.partial(Trainer, loss=CrossEntropy(), optimizer="adam"), "SGD or AdamW"),
        (functools.partial(Trainer, loss=CrossEntropy(), device=["npu", "cpu"]), "one device"),
        (lambda _: SGD(lr=-1), "lr must be"),
        (lambda _: SGD(nesterov=True), "needs momentum > 0"),
        (lambda _: AdamW(betas=(0.9, 1)), "betas"),
        (
            lambda proto: Trainer(proto, CrossEntropy()).step({"x": create_batch("mlp", 0)["x"]}),
            "missing input 'labels'",
        ),
        (
            lambda proto: Trainer(proto, CrossEntropy()).step(create_batch("mlp", 0) | {"labels": ints(1)}),
            "'labels' has 1",
        ),
    ],
)
def test_invalid_arguments_raise_input_error(action, pattern):
    with pytest.raises(InputError, match=pattern):
        action(get_exported_model("mlp"))


def test_trainer_rejects_non_scalar_loss():
    with pytest.raises(kernelrt.ModelError, match="'y' must be a floating-point scalar"):
        Trainer(get_exported_model("mlp"), loss="y")


def test_close_frees_device_memory():
    device = kernelrt.get_device("npu:5")
    free = device.memory_info()
    with Trainer(get_exported_model("mlp"), CrossEntropy(), AdamW(), device=device) as trainer:
        trainer.step(create_batch("mlp", 0))
        assert device.memory_info() < free
    assert device.memory_info() == free
    with pytest.raises(kernelrt.DeviceError, match="closed"):
        trainer.weights_to_host()
