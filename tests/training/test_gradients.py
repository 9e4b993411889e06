"""Every primitive's gradient, compiled, against central differences of its NumPy reference in float64."""

import numpy as np
import pytest

import kernelrt
from kernelrt.graph import KernelGraph, Node, TensorSpec
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.basic.scatter import scatter
from kernelrt.graph.core.value import Primitive
from kernelrt.graph.operators import onnx_op
from kernelrt.graph.operators.attention import attend, compute_key_range
from kernelrt.graph.primitives.determinant import Determinant
from kernelrt.graph.primitives.quantised import Dequantize
from kernelrt.graph.primitives.recurrence import Recurrence
from kernelrt.graph.primitives.recurrent_cells import Activation, GruCell, LstmCell
from kernelrt.graph.primitives.scan_sort import scan
from kernelrt.training.step_builder import StepBuilder
from tests.model_builders import ints, run_numpy_reference

DIFFERENCE_STEP = 1e-6


@onnx_op(domain="kernelrt.training")
def Function(*inputs, function):
    return function(*inputs)


def build_graph(function, arrays, symbolic):
    names = [f"x{i}" for i in range(len(arrays))]
    specs = [
        TensorSpec(n, x.dtype, (None,) * x.ndim if symbolic else x.shape) for n, x in zip(names, arrays, strict=True)
    ]
    node = Node("Function", tuple(names), ("y",), {"function": function}, "f", "kernelrt.training", 1)
    return KernelGraph(inputs=specs, outputs=[TensorSpec("y")], nodes=[node]), dict(zip(names, arrays, strict=True))


def compute_gradients(function, arrays, upstream, symbolic=False):
    graph, feeds = build_graph(function, arrays, symbolic)
    builder = StepBuilder.from_graph(graph, {})
    builder.graph.inputs.append(TensorSpec("dy", upstream.dtype, upstream.shape))
    builder.graph.outputs = [*map(TensorSpec, builder.add_gradients({"y": "dy"}, list(feeds), strict=False))]
    return list(kernelrt.load(builder.graph).run(feeds | {"dy": upstream}).values())


def check_gradients(function, *arrays, symbolic=False, step=DIFFERENCE_STEP, tolerance=1e-6):
    """Compare the gradients of `function` with central differences, along three random directions per input."""
    rng = np.random.default_rng(1)
    graph, feeds = build_graph(function, arrays, False)
    result = run_numpy_reference(graph, feeds)[0]
    upstream = rng.standard_normal(result.shape).astype(result.dtype)
    for (name, x), gradient in zip(feeds.items(), compute_gradients(function, arrays, upstream, symbolic), strict=True):
        assert (gradient.dtype, gradient.shape) == (x.dtype, x.shape)
        for direction in rng.standard_normal((3, *x.shape)):
            perturbed = [np.asarray(x + sign * step * direction, x.dtype) for sign in (1, -1)]
            upper, lower = (run_numpy_reference(graph, feeds | {name: each})[0] for each in perturbed)
            slope = ((upper - lower) * upstream).sum() / (2 * step)
            assert (gradient * direction).sum() == pytest.approx(slope, rel=tolerance, abs=tolerance), name


def create_normal_arrays(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape) for shape in shapes]


DOMAINS = dict.fromkeys(["sqrt", "log", "pow"], (0.2, 3)) | {"acosh": (1.2, 3)}
DOMAINS |= dict.fromkeys(["asin", "acos", "atanh", "log1p", "tan"], (-0.9, 0.9))
BINARY = {"add", "sub", "mul", "div", "rem", "max", "min", "pow", "atan2"}
REAL = [name for name, op in P.SCALAR_OPS.items() if op.accepts(np.dtype(float)) and not op.compares]


@pytest.mark.parametrize("name", [name for name in REAL if name not in ("where", "require")])
def test_scalar_op_gradient_matches_central_differences(name):
    operands = np.random.default_rng(0).uniform(*DOMAINS.get(name, (-3, 3)), (1 + (name in BINARY), 3, 5))
    check_gradients(lambda *inputs: F.apply_elementwise(name, *inputs), *operands)


def insert_zeros(x):
    x = x.copy()
    x[1, 2] = x[2, 0] = x[2, 3] = 0
    return x


def apply_lstm(inputs, hidden, memory, peephole, weights):
    cell = LstmCell(tuple(map(Activation, ["sigmoid", "tanh", "tanh"])), np.inf, True, False)
    loop = Recurrence((cell, cell), (False, True), is_quantised=False)
    return loop(inputs, hidden, memory, peephole, peephole * 2, -peephole, weights, F.to_tensor(ints(3, 2)))


def apply_gru(inputs, hidden, gates, candidate):
    cell = GruCell(tuple(map(Activation, ["sigmoid", "tanh"])), np.inf, False)
    return Recurrence((cell,), (False,), is_quantised=False)(inputs, hidden, gates, candidate)


ROWS = ints(2, 0, 2, -1, 1)
CASES = {
    "where": (lambda a, b: F.where(a > b, a, b * b), create_normal_arrays((4, 3), (3,))),
    "require": (lambda x: P.Require("require", "")(x < 99, x), create_normal_arrays(5)),
    "relu": (lambda x: F.maximum(x, 0) * F.minimum(0.5, x), create_normal_arrays(9)),
    "alias": (lambda x: P.Alias()(x) * P.Resident()(x), create_normal_arrays(5)),
    "reshape and transpose": (lambda x: x.transpose(2, 0, 1).reshape(8, 3).T, create_normal_arrays((2, 3, 4))),
    "broadcast": (lambda x: F.broadcast_to(x, (2, 3, 4, 5)), create_normal_arrays((3, 1, 5))),
    "slices": (lambda x: x[1:4, ::2] * x[4:1:-1, 6::-2] + x[::2, 1:5], create_normal_arrays((5, 7))),
    "overlapping slices": (lambda x: x[:2] * x[1:3] + x[2:4] * x[4:] + x[:2] * x[0], create_normal_arrays((6, 3))),
    "windows": (lambda x: F.extract_windows(x, (3, 2), (2, 1), (1, 3)), create_normal_arrays((2, 8, 6, 3))),
    "sparse windows": (lambda x: F.extract_windows(x, (2,), (3,), (1,)), create_normal_arrays((1, 10, 2))),
    "concat": (lambda a, b: F.concat([a, b, a], 1), create_normal_arrays((2, 3), (2, 1))),
    "take": (lambda x: F.take(x, F.to_tensor(ints(2, 0, 2, -1)), 1), create_normal_arrays((2, 4, 3))),
    "gather": (
        lambda x: F.gather(
            x, {2: F.to_tensor(ints(1, 1, 0).reshape(3, 1, 1)), 0: F.to_tensor(ints(0, 3).reshape(1, 1, 2))}
        ),
        create_normal_arrays((4, 3, 2)),
    ),
    "matmul": (lambda a, b: a @ b, create_normal_arrays((2, 1, 3, 4), (5, 4, 6))),
    "transposed matmul": (lambda a, b: a.T @ b.T, create_normal_arrays((4, 3), (5, 4))),
    "softmax": (lambda x: P.Softmax(1)(x), create_normal_arrays((2, 5, 3))),
    "determinant": (
        lambda x: Determinant()(x),
        [np.stack([*create_normal_arrays((3, 3)), np.ones((3, 3)) + np.diag([0, 0, 1])])],
    ),
    "lstm": (apply_lstm, create_normal_arrays((3, 2, 2, 12), (2, 2, 3), (2, 2, 3), (2, 3), (2, 3, 4, 3))),
    "gru": (apply_gru, create_normal_arrays((3, 2, 1, 9), (2, 1, 3), (1, 3, 2, 3), (1, 3, 1, 3))),
}
for kind in "add", "mul", "max", "min":
    data = [insert_zeros(x) if kind == "mul" else x for x in create_normal_arrays((3, 5, 2), (3, 5, 2))]
    CASES[f"reduce {kind}"] = lambda x, kind=kind: F.reduce(kind, x, (1, 2)) + F.reduce(kind, x, 1)[:, 0], data[:1]
    CASES[f"scatter {kind}"] = lambda x, y, kind=kind: scatter(x, 1, [F.to_tensor(ROWS[:, None])], y, kind), data
    if kind in ("add", "mul"):
        CASES[f"scan {kind}"] = lambda x, kind=kind: scan(kind, x, 1), data[:1]
CASES["scatter"] = lambda x, y: scatter(x, 0, [F.to_tensor(ROWS)] * 2, y), create_normal_arrays((3, 4), 5)


@pytest.mark.parametrize("name", CASES)
def test_primitive_gradient_matches_central_differences(name):
    check_gradients(CASES[name][0], *CASES[name][1])


@pytest.mark.parametrize("name", ["slices", "windows", "take", "concat", "reduce max", "softmax", "scan mul"])
def test_gradient_with_symbolic_sizes_matches_central_differences(name):
    check_gradients(CASES[name][0], *CASES[name][1], symbolic=True)


@pytest.mark.parametrize("seed", range(8))
def test_conv_gradient_matches_central_differences(seed):
    rng = np.random.default_rng(seed)
    rank, groups, group_size = 1 + seed % 2 + (seed == 7), rng.choice([1, 2, 4]).item(), rng.integers(1, 3).item()
    window, strides, dilations = (tuple(rng.integers(1, limit, rank).tolist()) for limit in (4, 4, 3))
    conv = P.Conv(strides, dilations, tuple(map(tuple, rng.integers(0, 3, (rank, 2)).tolist())), groups)
    image = (2, *rng.integers(5, 9, rank), groups * group_size)
    check_gradients(conv, *create_normal_arrays(image, (*window, group_size, groups * rng.integers(1, 3))))


def test_cast_and_dequantize_gradients_match_central_differences():
    quantised = np.arange(6, dtype=np.int8)
    check_gradients(
        lambda x: x.astype(np.float32).astype(np.float64) * x, *create_normal_arrays(6), step=1e-2, tolerance=1e-3
    )
    scale = np.float32([1, 2, 3, 4, 5, 6])
    check_gradients(
        lambda x: Dequantize()(F.to_tensor(quantised), x, F.to_tensor(quantised[::-1])),
        scale,
        step=1e-1,
        tolerance=1e-3,
    )


def test_attention_gradient_matches_central_differences_and_ignores_padding():
    def compute_attention(queries, keys, values, bias, sink):
        # Query 0 has no keys, and keys from index 3 on are padding.
        key_range = compute_key_range(4, key_count=3, offset=-1, before=1, after=0)
        return attend(queries, keys, values, [bias], key_range, softcap=2.0, sink=sink).result

    arrays = create_normal_arrays((2, 2, 4, 3), (2, 1, 5, 3), (2, 1, 5, 2), (4, 5), (2, 1, 1))
    check_gradients(compute_attention, *arrays)
    upstream = np.ones((2, 2, 4, 2))
    expected = compute_gradients(compute_attention, arrays, upstream)
    arrays[1][:, :, 3:] = arrays[2][:, :, 3:] = np.nan
    for actual, gradient in zip(compute_gradients(compute_attention, arrays, upstream), expected, strict=True):
        np.testing.assert_array_equal(actual, gradient)


def find_subclasses(kind):
    return {kind, *(inner for each in kind.__subclasses__() for inner in find_subclasses(each))}


def test_only_listed_primitives_lack_gradient():
    """They are leaves, have no float results, are piecewise constant, or exchange data between ranks."""
    packages = "kernelrt.graph.core.basic", "kernelrt.graph.primitives"
    primitives = {kind for kind in find_subclasses(Primitive) if kind.__module__.startswith(packages)}
    leaves = {"Input", "Literal", "Stored", "Sizes", "Iota"}
    discrete = {"Sort", "Count", "Find", "Suppress", "CastText", "FindText", "Forest", "Couple"}
    containers = {"Container", "EmptyOptional", "Items", "SplitSequence", "ContainerInput"}
    collectives = {"Collective", "AllReduce", "AllGather", "ReduceScatter", "Broadcast"}
    without_gradient = {kind.__name__ for kind in primitives if kind.compute_gradients is Primitive.compute_gradients}
    assert without_gradient == leaves | discrete | containers | collectives


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (F.sigmoid, [-200, 0, 200], [0, 0.25, 0]),
        (lambda x: F.where(x < 0, F.exp(x), x), [1000, 0], [1, 1]),
        (lambda x: F.sqrt((x * x).sum(keepdims=True)) + 0 * x, [0, 0], [0, 0]),
        (lambda x: F.maximum(x, 0), [-1, 0, 1], [0, 0, 1]),
        (lambda x: F.broadcast_to(x.max(), x.shape), [1, 3, 3], [0, 3, 0]),
        (lambda x: F.where(F.equal(y := P.Softmax(0)(x), y), y, 0), [-np.inf, -np.inf], [0, 0]),
    ],
)
def test_gradient_has_no_nan_at_edge_cases(function, x, expected):
    x = np.float32(x)
    np.testing.assert_array_equal(compute_gradients(function, [x], np.ones_like(x))[0], expected)
