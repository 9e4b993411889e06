"""Anchor kernels read their operands, and write their results, through any view."""

import numpy as np
import pytest

from tests.model_builders import assert_agrees_with_onnxruntime, ints, model, node, to_symbolic_types


def choose_view(rng, shape):
    """Return random nodes that compute "v" of `shape` from "x", the shape of "x", and the nodes' constants."""
    a, b, c = shape
    backwards = {"from": ints(-1), "to": ints(-99), "last": ints(2), "by": ints(-2)}
    choices = [
        ([node("Transpose", "x", "v")], (c, b, a), {}),
        ([node("Expand", "x shape", "v")], (a, 1, 1), {"shape": ints(*shape)}),
        ([node("Slice", "x from to last by", "v")], (a, b, 2 * c), backwards),
        ([node("Transpose", "x", "t"), node("Reshape", "t shape", "v")], (a * b, c), {"shape": ints(*shape)}),
        ([node("Relu", "x", "v")], shape, {}),
    ]
    return choices[rng.integers(len(choices))]


def list_operations(rng, shape):
    axis = int(rng.integers(3))
    return [
        ([node("CumSum", "v axis", "r", reverse=axis % 2)], {"axis": np.int64(axis)}),
        ([node("TopK", "v k", "r order", axis=axis)], {"k": ints(min(2, shape[axis]))}),
        ([node("ScatterElements", "v i v", "r", axis=axis, reduction="add")], {"i": rng.integers(-1, 1, shape)}),
        ([node("ScatterND", "v i v", "r", reduction="max")], {"i": rng.integers(-1, 1, (shape[0], 1))}),
        ([node("Pad", "v pads", "r", mode="edge")], {"pads": rng.integers(0, 3, 6)}),
        ([node("ArgMin", "v", "r", axis=axis)], {}),
        ([node("NonZero", "v", "r")], {}),
        ([node("Unique", "v", "r", axis=axis)], {}),
        ([node("Einsum", "v v", "r", equation="abc,abd->dac")], {}),
    ]


CONSUMERS = [
    [node("Transpose", "r", "y")],
    [node("Neg", "r", "y")],
    [node("Neg", "r", "n"), node("Concat", "n r", "y", axis=-1)],
    [node("Abs", "r", "n"), node("Transpose", "n", "u"), node("Concat", "u u", "y", axis=0)],
]


@pytest.mark.parametrize("seed", range(36))
def test_operators_between_random_views_match_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 3, 17], 3).tolist()
    before, source, constants = choose_view(rng, shape)
    choices = list_operations(rng, shape)
    middle, operator_constants = choices[seed % len(choices)]
    nodes, x = before + middle + CONSUMERS[rng.integers(len(CONSUMERS))], rng.integers(-3, 4, source).astype(np.float32)
    feeds, constant_inputs = [({"x": x}, {}), ({}, {"x": x})][int(rng.random() < 0.2)]
    inputs = to_symbolic_types(feeds) if rng.random() < 0.5 else feeds
    assert_agrees_with_onnxruntime(model(nodes, inputs, "y", constants | operator_constants | constant_inputs), feeds)
