"""A traced function returns the same dtype, shape and elements as it does in NumPy."""

import math

import numpy as np
import pytest

import kernelrt
from kernelrt.graph import KernelGraph
from kernelrt.graph.custom.traced_array import FUNCTIONS
from kernelrt.graph.custom.ufuncs import UFUNCS
from tests.model_builders import assert_same, run_numpy_reference

TABLE = np.arange(8, dtype=np.float32).reshape(4, 2)


def build_traced_graph(function, *arrays):
    """Return a graph that calls `function`, its feeds and NumPy's results. Every size but the last is symbolic."""
    with np.errstate(all="ignore"):
        expected = [*map(np.asarray, function(*arrays))]
    kernelrt.custom_op("tests.tracing", "Traced", dtypes=[each.dtype for each in expected])(function)
    graph, feeds = KernelGraph(), {f"x{index}": array for index, array in enumerate(arrays)}
    inputs = [graph.input(name, x.dtype, (*[None] * (x.ndim - 1), x.shape[-1])) for name, x in feeds.items()]
    outputs = graph.op("tests.tracing.Traced", *inputs, outputs=len(expected))
    for index, output in enumerate(outputs if len(expected) > 1 else [outputs]):
        graph.output(f"y{index}", output)
    return graph, feeds, expected


def assert_matches_numpy(function, *arrays):
    graph, feeds, expected = build_traced_graph(function, *arrays)
    assert_same(list(kernelrt.load(graph).run(feeds).values()), expected)


VALUES_BY_DTYPE = {
    "float32": [0, -0.5, 0.25, 1, -1, 2.5, -7, 3, np.inf, -np.inf, np.nan],
    "int32": [0, 1, 2, -1, 3, -7, 12],
    "uint8": [0, 1, 2, 5, 200],
    "bool": [False, True],
}


@pytest.mark.parametrize("name", [name for name in UFUNCS if isinstance(getattr(np, name, None), np.ufunc)])
def test_traced_ufunc_matches_numpy_for_each_dtype(name):
    ufunc = getattr(np, name)
    for dtype, values in VALUES_BY_DTYPE.items():
        if (name, dtype) == ("reciprocal", "int32"):  # NumPy leaves integer 1 / 0 undefined.
            continue
        a, b = np.meshgrid(*[np.array(values, dtype)] * 2)
        operands = (a, abs(b) % 7 if name.endswith(("shift", "pow", "power")) and "int" in dtype else b)[: ufunc.nin]
        try:
            graph, feeds, expected = build_traced_graph(lambda *arrays: (ufunc(*arrays),), *operands)
        except TypeError:  # NumPy has no loop for this dtype.
            assert dtype in ("bool", "float32")
            continue
        assert_same(run_numpy_reference(graph, feeds), expected, rtol=2e-3 if expected[0].itemsize == 2 else 1e-5)


CASES = {
    "promotion": lambda x, i: (i / 2, i * 0.5, x * i, x + np.float64(1), i + True, x * [1, 2, 3, 4], (x > 0) * x, 2**x),
    "comparison": lambda x, i: (x * (i == 1), x * (i != 1), (i < 2) + (x > 0), i // 3, -i % 3, x % 0.3, x**2, i**2),
    "selection": lambda x, i: (np.where(i, x, 0), np.where(x > 0, 1, 0.5), x.clip(-1, 1), np.clip(i, None, 2)),
    "filled": lambda x, i: (np.zeros_like(i), np.ones_like(x, bool), np.full_like(x, 2.5), x.astype(np.float16)),
    "sums": lambda x, i: (x.sum(), i.sum(1), (x > 0).sum(axis=(0, 2), keepdims=True), np.prod(x, -1), i.cumsum(1)),
    "extremes": lambda x, i: (x.max(1), np.min(i), (x > 1).any(0), i.all(-1), x.argmax(1), x.argmin(keepdims=True)),
    "moments": lambda x, i: (i.mean(0), x.var(-1), x.std(1, ddof=1, keepdims=True), np.cumsum(x)),
    "shapes": lambda x, i: (x.T, x.mT, x.reshape(-1, 2), np.reshape(x, (x.shape[0], -1)), x.ravel(), x.swapaxes(0, -1)),
    "axes": lambda x, i: (x.transpose(1, 0, 2), np.moveaxis(x, 0, 2), np.expand_dims(x, (0, -1)).squeeze(0)),
    "copies": lambda x, i: (np.flip(x), np.flip(i, -1), np.broadcast_to(x, (2, *x.shape))),
    "joins": lambda x, i: (np.concatenate([x, i], 1), np.stack([x, x], -1), *np.split(x, 2, -1), *np.split(x, [1], 1)),
    "slices": lambda x, i: (x[1], x[..., ::-2], x[:, 1:, None], x[:, x.shape[1] // 2 :], x[-1, 0, np.int64(2)]),
    "gathers": lambda x, i: (x[..., [3, -1]], x[:, i[0, 0] % 3], np.take(x, i), x[np.array([1, 0])], x.take(1, 2)),
    "products": lambda x, i: (x @ TABLE, TABLE.T @ x.mT, np.einsum("abc,abd->cd", x, x)),
    "sizes": lambda x, i: (x / x.shape[0], x * x.shape[1] ** -0.5, x / math.sqrt(x.size)),
    "ranges": lambda x, i: (x[0, :, 0] + np.arange(x.shape[1]), i * len(range(x.shape[0]))),
    "shifts": lambda x, i: (np.roll(x, 1, 1), np.roll(i, -5), np.tril(x), np.triu(i, 1), x.copy().flatten()),
    "shifts of several axes": lambda x, i: (np.roll(x, (1, -2), (1, 2)), np.roll(i, 1, (0, -1))),
    "more degrees of freedom than elements": lambda x, i: (x.var(0, ddof=9),),
    "padding": lambda x, i: (np.pad(x, 1, constant_values=2), np.pad(i, [(0, 0), (1, 2), (2, 0)], "reflect")),
    "rounding": lambda x, i: (x.round(), np.round(x, 1), np.round(x * 99, -1), np.clip(x, a_min=0, a_max=1)),
    "norms": lambda x, i: (x.dot(TABLE), np.linalg.norm(x, axis=-1), np.linalg.norm(i), x.sum(dtype=float)),
    "weak sizes": lambda x, i: (np.float32(2) * x.shape[0] * x, x.shape[1] / x, np.shape(x)[0] + np.ndim(x) + i),
    "booleans": lambda x, i: ((x > 0) @ (x > 0).mT, np.einsum("abc->a", i > 1), np.amax(x > 2), np.amin(x, 0)),
    "python": lambda x, i: (sum(x), x if x.shape[0] == 2 else -x, x * np.ones(x.shape, "f4"), np.squeeze(x[:1])),
}


@pytest.mark.filterwarnings("ignore:Degrees of freedom")
@pytest.mark.parametrize("name", CASES)
def test_traced_function_matches_numpy(name, rng):
    assert_matches_numpy(
        CASES[name], rng.standard_normal((2, 3, 4), np.float32), rng.integers(0, 5, (2, 3, 4), np.int32)
    )


def test_every_traceable_function_is_documented(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "extending.md").read_text(encoding="utf-8")
    assert [function.__name__ for function in FUNCTIONS if f"`{function.__name__}`" not in page] == []


def test_size_comparison_adds_variant_and_size_arithmetic_does_not():
    def halve_or_negate(x):
        return (x[: x.shape[0] // 2] / x.shape[0] if x.shape[0] > 3 else -x,)

    session = kernelrt.load(build_traced_graph(halve_or_negate, TABLE)[0])
    for row_count in 4, 1, 9, 3, 20:
        x = np.arange(row_count * 2, dtype=np.float32).reshape(row_count, 2)
        assert_same(list(session.run({"x0": x}).values()), halve_or_negate(x))
    assert len(session.program.list_variants()) == 2


def assign_element(x):
    x[0] = 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reading a tensor's elements"),
        (lambda x: np.asarray(x), "reading a tensor's elements"),
        (lambda x: math.exp(x.sum()), "reading a tensor's elements"),
        (lambda x: np.median(x), "numpy.median cannot be compiled"),
        (lambda x: np.exp(x, out=x), "in place"),
        (lambda x: np.add.reduce(x), "add.reduce"),
        (lambda x: x[x > 0], "indexing by bool"),
        (lambda x: x[[0], [1]], "together with"),
        (lambda x: kernelrt.call_onnx("Nothing", x), "'Nothing', which is not a native operator"),
        (assign_element, "np.where"),
    ],
)
def test_untraceable_operation_error_names_operation_and_line(function, message):
    kernelrt.custom_op("tests.tracing", "Rejected")(function)
    graph = KernelGraph()
    graph.output("y", graph.op("Rejected", graph.input("x", "float32", (2, 2))))
    with pytest.raises(
        kernelrt.ModelError, match=rf"'Rejected_0'.*test_traced_array.py:\d+: .*{message}.*on_host=True"
    ):
        kernelrt.load(graph)
