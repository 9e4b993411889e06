import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import onnx
import pytest
from onnx import helper

import kernelrt
from kernelrt.graph import KernelGraph
from kernelrt.graph.operators.registry import OPERATORS, onnx_op
from tests import model_builders
from tests.model_builders import assert_same, list_task_summaries, node, normal

DOMAIN = "tests.custom"
ROWS = {"x": ("float32", ["n", 4])}


@kernelrt.custom_op(DOMAIN)
def Snake(x, *, alpha=1.0):
    return x + np.sin(alpha * x) ** 2 / alpha


@kernelrt.custom_op(DOMAIN, on_host=True, dtypes=[None, "int64"])
def Median(x, *, axis=-1):
    return np.median(x, axis), np.argsort(x, axis)


def build_call_model(op_type, outputs="y", inputs="x", version=1, **attributes):
    nodes = [node(op_type, inputs, outputs, domain=DOMAIN, **attributes)]
    return model_builders.model(nodes, ROWS, outputs, domains={DOMAIN: version})


def test_custom_op_fuses_into_preceding_matmul_at_any_size(rng):
    weights = normal(rng, 4, 40)
    nodes = [node("MatMul", "x w", "h"), node("Snake", "h", "y", domain=DOMAIN, alpha=0.5)]
    session = kernelrt.load(
        model_builders.model(nodes, ROWS, "y", {"w": weights}, domains={DOMAIN: 1}), host_fallback=False
    )
    compiled = kernelrt.stats().kernels_compiled
    for row_count in 1, 7, 0:
        x = normal(rng, row_count, 4)
        assert_same([session.run({"x": x})["y"]], [Snake(x @ weights, alpha=0.5)])
    assert (len(list_task_summaries(session)), kernelrt.stats().kernels_compiled) == (1, compiled)


@pytest.mark.parametrize("reference", [Snake, "Snake", f"{DOMAIN}.Snake"], ids=["function", "name", "full name"])
def test_graph_op_adds_custom_operator_that_runs_after_save(reference, rng, tmp_path):
    graph, x = KernelGraph(), normal(rng, 3, 4)
    middle, order = graph.op("Median", graph.op(reference, graph.input("x", *ROWS["x"]), alpha=2), outputs=2, axis=0)
    graph.output("middle", middle + 1)
    graph.output("order", order + 1)
    graph.save(tmp_path / "model.onnx")
    expected = [each + 1 for each in Median(Snake(x, alpha=2), axis=0)]
    for source in graph, tmp_path / "model.onnx":
        assert_same(model_builders.run_kernelrt(source, {"x": x}), expected)


def test_host_custom_op_appears_in_placement_and_requires_host_fallback(rng):
    nodes = [node("Snake", "x", "h", domain=DOMAIN), node("Median", "h", "m", domain=DOMAIN), node("Neg", "m", "y")]
    proto, x = model_builders.model(nodes, ROWS, "y", domains={DOMAIN: 1}), normal(rng, 3, 4)
    for device, first_device in ("cpu", "cpu:0"), (["npu", "cpu"], "npu-910:0"):
        session = kernelrt.load(proto, device)
        assert_same([session.run({"x": x})["y"]], [-np.median(Snake(x), -1)])
        assert [(part.device, part.nodes) for part in session.placement] == [
            (first_device, ("Snake_h",)),
            ("host", ("Median_m",)),
            (first_device, ("Neg_y",)),
        ]
    with pytest.raises(kernelrt.UnsupportedError, match="only the host can run Median"):
        kernelrt.load(proto, host_fallback=False)


@pytest.mark.parametrize("on_host", [False, True])
def test_custom_op_receives_omitted_inputs_and_each_attribute_type(on_host, rng):
    @kernelrt.custom_op(DOMAIN, on_host=on_host)
    def Everything(x, absent=None, last=None, *, table, axes, node):
        assert (absent, node) == (None, "text")
        return (x * table + last).sum(axes), 2

    x, table = normal(rng, 3, 4), normal(rng, 4)
    proto = build_call_model(
        "Everything", "y two", "x _ x", table=onnx.numpy_helper.from_array(table), axes=[0], node="text"
    )
    assert_same(model_builders.run_kernelrt(proto, {"x": x}), [(x * table + x).sum(0), np.float32(2)])


def test_call_onnx_applies_operator_inside_custom_op(rng):
    kernelrt.custom_op(DOMAIN, "ColumnSoftmax")(lambda x: kernelrt.call_onnx("Softmax", x, axis=0))
    x = normal(rng, 3, 4)
    assert_same(
        model_builders.run_kernelrt(build_call_model("ColumnSoftmax"), {"x": x}), [np.exp(x) / np.exp(x).sum(0)]
    )


def test_host_custom_op_accepts_strings():
    kernelrt.custom_op(DOMAIN, "Uppercase", on_host=True)(lambda words: [word.upper() for word in words])
    graph = KernelGraph()
    graph.output("y", graph.op("Uppercase", graph.input("words", object, ("n",))))
    for words in ["a", "größe"], []:
        assert_same(
            model_builders.run_kernelrt(graph, {"words": np.array(words, object)}),
            [np.array([*map(str.upper, words)], object)],
        )


def test_host_custom_op_cannot_modify_feed_or_earlier_result():
    buffer = np.zeros((1, 4), np.float32)
    kernelrt.custom_op(DOMAIN, "Reusing", on_host=True)(lambda x: np.add(x, 1, out=buffer))
    nodes = [node("Reusing", "x", "a", domain=DOMAIN), node("Neg", "x", "n"), node("Reusing", "n", "b", domain=DOMAIN)]
    x = np.ones((1, 4), np.float32)
    assert_same(
        model_builders.run_kernelrt(model_builders.model(nodes, ROWS, "a b", domains={DOMAIN: 1}), {"x": x}),
        [x + 1, 1 - x],
    )
    kernelrt.custom_op(DOMAIN, "Mutating", on_host=True)(lambda x: np.negative(x, out=x))
    with pytest.raises(kernelrt.InputError, match=r"Mutating_y.*test_definition.py:\d+.*read-only"):
        model_builders.run_kernelrt(build_call_model("Mutating"), {"x": x})
    assert (x == 1).all()


def test_custom_op_since_selects_definition_by_domain_version(rng):
    kernelrt.custom_op(DOMAIN, "Versioned", since=2)(lambda x: x + 2)
    kernelrt.custom_op(DOMAIN, "Versioned", since=4)(lambda x: x + 4)
    x = normal(rng, 1, 4)
    assert_same(
        [model_builders.run_kernelrt(build_call_model("Versioned", version=n), {"x": x})[0] for n in (3, 4)],
        [x + 2, x + 4],
    )
    with pytest.raises(kernelrt.UnsupportedError, match=f"defined in the domain '{DOMAIN}' from version 2"):
        kernelrt.load(build_call_model("Versioned"))


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_session_and_its_pickle_retain_definition_from_load_time(device):
    kernelrt.custom_op(DOMAIN, "Changing")(lambda x: x + 1)
    nodes = [node("Changing", "x", "h", domain=DOMAIN), node("Neg", "h", "y")]
    proto, feeds = model_builders.model(nodes, ROWS, "y", domains={DOMAIN: 1}), {"x": np.zeros((1, 4), np.float32)}
    old = kernelrt.load(proto, device)
    kernelrt.custom_op(DOMAIN, "Changing")(lambda x: x + 2)
    sessions = old, pickle.loads(cloudpickle.dumps(old)), kernelrt.load(proto, device)
    assert [session.run(feeds, fetch=["h"])["h"][0, 0] for session in sessions] == [1, 1, 2]


def test_custom_op_runs_in_branch_inside_function(rng):
    branch = model_builders.graph([node("Snake", "a", "s", domain=DOMAIN)], {}, "s")
    body = [node("If", "c", "b", then_branch=branch, else_branch=branch)]
    proto = model_builders.model(
        [node("Outer", "x c", "y", domain="local")], ROWS, "y", {"c": True}, domains={"local": 1}
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, 1)]
    proto.functions.append(helper.make_function("local", "Outer", ["a", "c"], ["b"], body, opsets))
    x = normal(rng, 2, 4)
    assert_same([pickle.loads(pickle.dumps(kernelrt.load(proto))).run({"x": x})["y"]], [Snake(x)])


def test_trainer_differentiates_traced_custom_op_and_rejects_host_one(rng):
    def compute_loss(h):
        h = Snake(h, alpha=0.7)
        h = np.where(h > 0, h, np.expm1(h)) / np.linalg.norm(h, axis=-1, keepdims=True)
        return (np.roll(h, 1, 0) * h + np.logaddexp(h, 0)).mean() + h.var()

    x, weights = normal(rng, 5, 4), normal(rng, 4, 3)
    nodes = [node("MatMul", "x w", "h"), node("Objective", "h", "loss", domain=DOMAIN)]
    proto = model_builders.model(nodes, ROWS, "loss", {"w": weights}, domains={DOMAIN: 1})
    kernelrt.custom_op(DOMAIN, "Objective")(compute_loss)
    trainer = kernelrt.Trainer(proto, optimizer=kernelrt.SGD(lr=1))
    trainer.step({"x": x})
    perturbations = 1e-6 * np.eye(weights.size).reshape(-1, *weights.shape)
    gradients = [
        (compute_loss(x @ (weights + perturbation)) - compute_loss(x @ (weights - perturbation))) / 2e-6
        for perturbation in perturbations
    ]
    np.testing.assert_allclose((weights - trainer.weights_to_host()["w"]).ravel(), gradients, atol=1e-5)

    kernelrt.custom_op(DOMAIN, "Objective", on_host=True)(compute_loss)
    with pytest.raises(kernelrt.UnsupportedError, match="Objective_loss"):
        kernelrt.Trainer(proto).step({"x": x})


SCALE = 2


def Scaled(x):
    return x * SCALE


@pytest.mark.parametrize("define", [kernelrt.custom_op, onnx_op])
def test_load_with_cache_dir_uses_current_definition(define, tmp_path, monkeypatch):
    if define is onnx_op:
        monkeypatch.setitem(OPERATORS, (DOMAIN, "Scaled"), [])
    define(domain=DOMAIN)(Scaled)
    onnx.save(build_call_model("Scaled"), path := tmp_path / "model.onnx")
    for scale in 2, 3:
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert (
            model_builders.run_kernelrt(path, {"x": np.ones((1, 4), np.float32)}, cache_dir=tmp_path)[0] == scale
        ).all()


def test_subprocess_finds_custom_op_by_entry_point_or_pickle(tmp_path, monkeypatch):
    source = "import kernelrt\n@kernelrt.custom_op({!r})\ndef Halve(x):\n    return x / 2\n"
    (tmp_path / "advertised_ops.py").write_text(source.format(DOMAIN))
    (tmp_path / "pickled_ops.py").write_text(source.format("tests.pickled"))
    (dist_info := tmp_path / "ops-1.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Name: ops\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text(f"[kernelrt.operators]\n{DOMAIN} = advertised_ops\n")
    onnx.save(build_call_model("Halve"), tmp_path / "model.onnx")
    monkeypatch.syspath_prepend(tmp_path)
    graph = KernelGraph()
    graph.output("y", graph.op(__import__("pickled_ops").Halve, graph.input("x", *ROWS["x"])))
    (tmp_path / "session").write_bytes(pickle.dumps(kernelrt.load(graph)))
    script = """if True:
        import pickle, kernelrt
        for session in kernelrt.load("model.onnx"), pickle.load(open("session", "rb")):
            print(session.run({"x": [[2, 4, 6, 8]]})["y"])"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "[[1. 2. 3. 4.]]\n" * 2


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(
    ("function", "outputs", "message"),
    [
        (lambda x: None, "y", "returned None for output 0, not an array"),
        (lambda x: {"y": x}, "y", "not an array"),
        (lambda x: x > 0, "y", "returned bool for output 0, where float32 is expected"),
        (lambda x: x * np.float64(2), "y", "returned float64"),
        (lambda x: x, "y z", "has 2 outputs, but its function returned 1"),
        (
            lambda x, other: x,
            "y",
            r"does not match the signature Wrong\(x, other\): missing a required argument: 'other'",
        ),
        (lambda x, *, scale: x, "y", "missing a required.* argument: 'scale'"),
        (lambda x: undefined, "y", r"raised NameError at .*test_definition.py:\d+"),  # noqa: F821
        (lambda x: x + np.ones(3, np.float32), "y", "needs them equal|could not be broadcast"),
    ],
)
def test_error_in_custom_op_function_names_the_node(function, outputs, message, on_host):
    kernelrt.custom_op(DOMAIN, "Wrong", on_host=on_host)(function)
    with pytest.raises(kernelrt.Error, match=f"'Wrong_y'.*({message})"):
        model_builders.run_kernelrt(build_call_model("Wrong", outputs), {"x": np.ones((1, 4), np.float32)})


def test_invalid_definition_or_reference_of_custom_op_is_rejected():
    for invalid_call, message in [
        (lambda: kernelrt.custom_op(Scaled), "needs the operator's domain"),
        (lambda: kernelrt.custom_op(DOMAIN)(lambda x: x), "has no name"),
        (lambda: kernelrt.custom_op("ai.onnx", "Relu")(Scaled), "already has the operator Relu"),
        (lambda: kernelrt.load(build_call_model("Snake", beta=1.0)), "Snake-1 with the attribute 'beta'"),
        (lambda: kernelrt.load(build_call_model("snake")), "though 'Snake' is defined"),
        (lambda: kernelrt.load(build_call_model("Undefined")), "see kernelrt.custom_op"),
        (lambda: KernelGraph().op("Undefined"), "neither ONNX nor kernelrt.custom_op"),
        (lambda: KernelGraph().op(Snake, 1.0, beta=1), "unexpected keyword argument 'beta'"),
    ]:
        with pytest.raises(kernelrt.Error, match=message):
            invalid_call()


def test_custom_op_accepts_annotations_that_are_undefined_at_run_time():
    @kernelrt.custom_op("com.example", "Annotated")
    def double(x: OnlyForTypeCheckers) -> OnlyForTypeCheckers:  # noqa: F821
        return x * 2

    nodes = [node("Annotated", "x", "y", domain="com.example")]
    feeds = {"x": np.float32([1, 2])}
    assert model_builders.run_kernelrt(model_builders.model(nodes, feeds, "y", domains={"com.example": 1}), feeds)[
        0
    ].tolist() == [2, 4]
