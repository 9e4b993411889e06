"""The tasks that passes and fusion produce for common graphs. test_random_graphs.py checks the results more widely."""

import numpy as np
import pytest

import kernelrt
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.scope import Scope
from kernelrt.graph.passes import Pass, rule, run_passes
from tests.model_builders import (
    assert_same,
    ints,
    list_task_summaries,
    model,
    node,
    normal,
    run_onnxruntime,
    to_symbolic_types,
)


def run_and_list_tasks(nodes, feeds, constants=(), outputs="y", **axes):
    proto = model(nodes, to_symbolic_types(feeds, **axes), outputs, constants)
    session = kernelrt.load(proto)
    assert_same(list(session.run(feeds).values()), run_onnxruntime(proto, feeds))
    return list_task_summaries(session)


def test_passes_fold_constants_and_eliminate_common_and_dead_code(rng):
    nodes = [node("Exp", "k", "e"), node("Tanh", "x", "a"), node("Tanh", "x", "b"), node("Log", "x", "dead")]
    nodes += [node("Add", "a b", "s"), node("Mul", "s e", "y")]
    assert run_and_list_tasks(nodes, {"x": normal(rng, 3, 100)}, {"k": normal(rng, 100)}) == ["tanh add mul"]


def test_shape_arithmetic_compiles_to_no_task(rng):
    nodes = [node("Shape", "x", "shape"), node("Gather", "shape first", "n"), node("Concat", "n rest", "new", axis=0)]
    nodes += [node("Relu", "x", "r"), node("Reshape", "r new", "y")]
    assert run_and_list_tasks(nodes, {"x": normal(rng, 3, 4, 5)}, {"first": ints(0), "rest": ints(-1)}) == ["max"]


def test_batch_norm_folds_and_transposes_cancel_between_convolutions(rng):
    constants = {name: np.abs(normal(rng, 40)) + 0.5 for name in ("gain", "bias", "mean", "variance", "b")}
    constants |= {"w": normal(rng, 40, 40, 1, 1) / 4, "v": normal(rng, 40, 40, 1, 1) / 4}
    nodes = [node("Conv", "x w b", "a"), node("BatchNormalization", "a gain bias mean variance", "n")]
    nodes += [node("Relu", "n", "r"), node("Conv", "r v", "c"), node("Add", "c r", "s"), node("Conv", "s w", "d")]
    nodes += [node("GlobalMaxPool", "d", "y")]
    expected = ["copy", "PanelMatMul add max", "PanelMatMul add", "PanelMatMul", "reduce-max"]
    assert run_and_list_tasks(nodes, {"x": normal(rng, 2, 40, 6, 6)}, constants, x=[0]) == expected


def test_decomposed_norm_fuses_into_one_task(rng):
    nodes = [node("ReduceMean", "x last", "m"), node("Sub", "x m", "c"), node("Mul", "c c", "s")]
    nodes += [node("ReduceMean", "s last", "v"), node("Sqrt", "v", "d"), node("Div", "c d", "y")]
    assert len(run_and_list_tasks(nodes, {"x": normal(rng, 3, 4, 50)}, {"last": ints(-1)})) == 1


def test_value_with_another_reader_is_stored_once(rng):
    nodes = [node("MatMul", "x w", "m"), node("Relu", "m", "y")]
    assert run_and_list_tasks(nodes, {"x": normal(rng, 3, 9)}, {"w": normal(rng, 9, 9)}, "y m") == [
        "PanelMatMul",
        "max",
    ]


@rule(P.Elementwise)
def cancel_negations(value):
    inner = value.inputs[0]
    return inner.inputs[0] if value.op == inner.op == P.Elementwise("neg") else None


def test_run_passes_rejects_rewrite_of_value_with_another_reader():
    with Scope().activate():
        x = P.Input(0, np.dtype("f4"), (3,))()
        negated = -x
        assert run_passes([-negated], [Pass("test", [cancel_negations])])[0].op == x.op
        assert run_passes([-negated, F.exp(negated)], [Pass("test", [cancel_negations])])[0].op == P.Elementwise("neg")


def test_run_passes_raises_if_rule_changes_shape():
    with Scope().activate(), pytest.raises(AssertionError, match="turned float32"):
        run_passes([-P.Input(0, np.dtype("f4"), (3,))()], [Pass("test", [rule(P.Elementwise)(lambda v: v[None])])])


def test_long_chain_compiles_without_recursion_to_few_kernels():
    nodes = [node("Abs", f"v{i}", f"v{i + 1}") if i % 2 else node("Add", f"v{i} v0", f"v{i + 1}") for i in range(3000)]
    x, before = np.arange(-4, 4, dtype=np.float32), kernelrt.stats().kernels_compiled
    expected = x
    for _ in range(1500):
        expected = np.abs(expected + x)
    assert_same([kernelrt.load(model(nodes, {"v0": x}, "v3000")).run({"v0": x})["v3000"]], [expected])
    assert kernelrt.stats().kernels_compiled - before < 6
