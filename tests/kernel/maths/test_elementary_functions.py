"""Checks the ULP error of the vector maths functions against NumPy in a wider type."""

import math

import attrs
import numpy as np
import pytest

import kernelrt
from kernelrt.kernel.jit import compiler
from kernelrt.kernel.maths import scalar_ops
from kernelrt.kernel.maths.conversions import convert_dtype
from kernelrt.kernel.routine import Routine
from kernelrt.kernel.target import TARGETS
from tests.model_builders import model, node

WIDER = {np.float32: np.float64, np.float64: np.longdouble}
REFERENCE_ULPS = {np.float32: 0, np.float64: 0 if np.finfo(np.longdouble).nmant > 52 else 1}


def erf(x):
    return np.vectorize(math.erf)(x.astype(float)).astype(x.dtype)


FUNCTIONS = {  # Each has its reference, and its maximum ULP error in float32 and in float64.
    "Exp": (np.exp, 1.5, 1.5),
    "Expm1": (np.expm1, 2, 2),
    "Log": (np.log, 1.5, 1.5),
    "Log1p": (np.log1p, 2, 2),
    "Sin": (np.sin, 2, 2.5),
    "Cos": (np.cos, 2, 2.5),
    "Tan": (np.tan, 4, 4),
    "Asin": (np.arcsin, 4, 4),
    "Acos": (np.arccos, 4, 4),
    "Atan": (np.arctan, 3, 3),
    "Sinh": (np.sinh, 2, 2),
    "Cosh": (np.cosh, 2, 2),
    "Tanh": (np.tanh, 6, 3),
    "Asinh": (np.arcsinh, 3, 3),
    "Acosh": (np.arccosh, 3, 3),
    "Atanh": (np.arctanh, 3, 3),
    "Erf": (erf, 6, 2),
}


def create_special_values(dtype):
    info = np.finfo(dtype)
    positive = [0, info.smallest_subnormal, info.smallest_normal, 0.5, 1, 2, 3, info.max, np.inf, np.nan]
    return np.array([*positive, *np.negative(positive)], dtype)


def sample_arguments(rng, dtype, count=10_000):
    """Sample every magnitude, the common range densely, and the points where functions switch method or overflow."""
    info = np.finfo(dtype)
    edges = np.array([1, np.log(info.max), np.log(info.max) + np.log(2), np.log(info.smallest_subnormal)])
    parts = [
        create_special_values(dtype),
        np.frombuffer(rng.bytes(count * info.bits // 8), dtype),
        *(rng.uniform(-limit, limit, count) for limit in (1, 10, np.log(info.max), 1e8)),
        (edges * (1 + rng.standard_normal((count // 4, 1)) * 2.0 ** -rng.integers(4, info.nmant, (count // 4, 1)))),
        np.pi / 2 * np.rint(2 ** rng.uniform(0, 26, count)),
    ]
    return np.concatenate([part.astype(dtype).ravel() for part in parts])


def compute_max_ulps(actual, exact):
    """Return the maximum ULP error of `actual`, after asserting that NaN, infinities and signs match `exact`."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        is_finite, is_not_nan = np.isfinite(rounded), ~np.isnan(rounded)
        np.testing.assert_array_equal(actual[~is_finite], rounded[~is_finite])
        np.testing.assert_array_equal(np.signbit(actual[is_not_nan]), np.signbit(rounded[is_not_nan]))
        ulp = np.spacing(np.minimum(abs(rounded), np.nextafter(np.finfo(actual.dtype).max, 0)))
        return (abs(actual - exact) / ulp)[is_finite].max() - REFERENCE_ULPS[actual.dtype.type]


def run_operator(op_type, **feeds):
    inputs = {name: (x.dtype, ["n"]) for name, x in feeds.items()}
    return kernelrt.load(model([node(op_type, " ".join(feeds), "z")], inputs, "z", opset=29)).run(feeds)["z"]


@pytest.mark.parametrize("dtype", WIDER)
@pytest.mark.parametrize("op_type", FUNCTIONS)
def test_function_is_within_ulp_bound(rng, op_type, dtype):
    reference, *bounds = FUNCTIONS[op_type]
    x = sample_arguments(rng, dtype)
    with np.errstate(all="ignore"):
        exact = reference(x.astype(WIDER[dtype]))
    assert compute_max_ulps(run_operator(op_type, x=x), exact) <= bounds[dtype is np.float64]


@pytest.mark.parametrize("dtype", WIDER)
def test_power_is_accurate_up_to_overflow(rng, dtype):
    special_x, special_y = (
        grid.ravel() for grid in np.meshgrid(create_special_values(dtype), create_special_values(dtype))
    )
    x = sample_arguments(rng, dtype)
    with np.errstate(all="ignore"):
        y = rng.uniform(-1.1, 1.1, len(x)) * np.log(np.finfo(dtype).max) / np.log(abs(x))
        x, y = np.r_[x, special_x], np.r_[np.where(x < 0, np.rint(y), y).astype(dtype), special_y]
        x = np.where(np.isnan(x), np.nan, x)  # C's pow treats a signalling NaN differently
        exact = np.power(x.astype(WIDER[dtype]), y.astype(WIDER[dtype]))
    assert compute_max_ulps(run_operator("Pow", x=x, y=y), exact) <= 1.5


def test_power_is_exact_when_representable_in_float64():
    cases = [(base, n, base**n) for base in range(2, 300) for n in range(54) if base**n < 2**53]
    cases += [(root * root, 0.5, root) for root in range(1, 3000)]
    x, y, expected = np.array(cases, np.float64).T
    np.testing.assert_array_equal(run_operator("Pow", x=x, y=y), expected)


def test_sin_of_huge_argument_does_not_affect_other_lanes(rng):
    x = rng.uniform(-100, 100, 50).astype(np.float32)
    mixed = np.where(np.arange(50) % 7, x, np.float32(1e30))
    np.testing.assert_array_equal(run_operator("Sin", x=mixed)[mixed == x], run_operator("Sin", x=x)[mixed == x])


def test_cos_of_scalar_matches_math_cos():
    proto = model([node("Cos", "x", "y")], {"x": (np.float64, [])}, "y")
    session = kernelrt.load(proto)
    for x in 1.0, 1e300:
        assert session.run({"x": np.array(x)})["y"] == pytest.approx(math.cos(x), rel=1e-15)


@attrs.frozen
class EveryFunction(Routine):
    def emit(self, k):
        for dtype in map(np.dtype, WIDER):
            pointer = k.add_pointer_parameter(dtype)
            x = pointer.load(self.target.count_lanes(dtype))
            for name in FUNCTIONS:
                x = scalar_ops.get_operation(name.lower())(x)
            x = scalar_ops.get_operation("pow")(x, x)
            for low_precision in "float16", "bfloat16", "float8_e4m3fnuz", "int4":
                x = convert_dtype(convert_dtype(x, np.dtype(low_precision)), dtype)
            pointer.store(x)


@pytest.mark.parametrize("name", TARGETS)
def test_functions_compile_without_compiler_runtime_helpers(name):
    image = compiler.compile_object(EveryFunction(TARGETS[name]))
    assert image.startswith(b"\x7fELF")
    assert not any(helper in image for helper in (b"__extend", b"__trunc", b"__gnu_", b"roundeven", b"fma\0"))
