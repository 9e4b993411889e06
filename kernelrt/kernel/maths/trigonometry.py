"""Vector trigonometric functions and their inverses, with the same accuracy as elementary_functions.py."""

import math
from collections.abc import Callable

import numpy as np

from kernelrt.dtypes import FLOAT32, FLOAT64, INT32
from kernelrt.kernel.language import Val
from kernelrt.kernel.maths.elementary_functions import copysign, evaluate_polynomial, sqrt

SINE_TERMS = {FLOAT32: 5, FLOAT64: 9}
"""The number of terms of the Taylor series of the sine and the cosine, for arguments up to π / 4."""

ARCTANGENT_TERMS = {FLOAT32: 9, FLOAT64: 20}
"""The number of terms of the Taylor series, for arguments up to tan(π / 8)."""

HALF_PI = 0x1921FB54442D18469898CC51701B839A252049C1114CF98E8
HALF_PI_BITS = 192
"""π / 2 as a fixed-point number, and its number of fractional bits."""

QUADRANT_BITS = {FLOAT32: 26, FLOAT64: 24}
"""Arguments below 2 to this power are reduced in vectors. Larger ones need the C library's 1000 bits of π."""

HALF_PI_PARTS = {FLOAT32: 2, FLOAT64: 4}
"""The number of parts that π / 2 is split into: enough to reduce an argument that is nearly a multiple of it."""


def _split_half_pi(dtype: np.dtype) -> list[float]:
    """Split π / 2 into a sum of floats. All but the last have so few bits that a quadrant count times them is exact."""
    remainder, parts = HALF_PI, []
    for _ in range(HALF_PI_PARTS[dtype] - 1):
        dropped_bits = remainder.bit_length() - (53 - QUADRANT_BITS[dtype])
        parts.append(remainder >> dropped_bits << dropped_bits)
        remainder -= parts[-1]
    return [part / 2**HALF_PI_BITS for part in (*parts, remainder)]


def _reduce_to_quadrant(x: Val) -> tuple[Val, Val, Val]:
    """Return the nearest quadrant index n, and the sine and cosine of x - n * π / 2."""
    k, wide = x.k, x.astype(FLOAT64)
    n = k.intrinsic("roundeven", wide * (2 / math.pi))
    for part in _split_half_pi(x.dtype):
        wide = k.fma(n, -part, wide)
    r = wide.astype(x.dtype)
    square, terms = r * r, range(1, SINE_TERMS[x.dtype])
    sine = k.fma(r * square, evaluate_polynomial(square, [(-1) ** i / math.factorial(2 * i + 1) for i in terms]), r)
    cosine = evaluate_polynomial(square, [1, *((-1) ** i / math.factorial(2 * i) for i in terms)])
    return n.astype(INT32), sine, cosine


def _evaluate_periodic(name: str, x: Val, reconstruct: Callable[[Val, Val, Val], Val], is_odd: bool) -> Val:
    k, magnitude = x.k, abs(x)
    vector_result = reconstruct(*_reduce_to_quadrant(magnitude))
    result = k.variable(vector_result * copysign(1, x) if is_odd else vector_result)
    limit = 2.0 ** QUADRANT_BITS[x.dtype]
    with k.when((magnitude >= limit).any()):
        for lane in k.range(x.lanes):
            argument = x if x.lanes == 1 else k.emit_value(x.dtype, 1, f"extractelement {x}, {k.constant(lane)}")
            with k.when(abs(argument) >= limit):
                exact = k.call(name, (FLOAT64, 1), argument.astype(FLOAT64)).astype(x.dtype)
                result.set(k.select(k.vector(range(x.lanes)).eq(lane), exact, result.get()))
    return result.get()


def _reconstruct_sine(n: Val, sine: Val, cosine: Val) -> Val:
    result = n.k.select((n & 1).eq(0), sine, cosine)
    return n.k.select((n & 2).eq(0), result, -result)


def _reconstruct_tangent(n: Val, sine: Val, cosine: Val) -> Val:
    is_even = (n & 1).eq(0)
    return n.k.select(is_even, sine, -cosine) / n.k.select(is_even, cosine, sine)


def sin(x: Val) -> Val:
    return _evaluate_periodic("sin", x, _reconstruct_sine, is_odd=True)


def cos(x: Val) -> Val:
    return _evaluate_periodic("cos", x, lambda n, sine, cosine: _reconstruct_sine(n + 1, sine, cosine), is_odd=False)


def tan(x: Val) -> Val:
    return _evaluate_periodic("tan", x, _reconstruct_tangent, is_odd=True)


def _compute_first_quadrant_angle(y: Val, x: Val | float) -> Val:
    """Return the angle of (`x`, `y`) in the first quadrant: the nearest multiple of π / 4 plus a Taylor series."""
    k, slope = y.k, math.tan(math.pi / 8)
    y, x = k.unify(y, x)
    is_shallow, is_steep = y <= x * slope, x <= y * slope
    t = k.select(is_shallow, y, k.select(is_steep, -x, y - x)) / k.select(is_shallow, x, k.select(is_steep, y, y + x))
    series = evaluate_polynomial(t * t, [(-1) ** i / (2 * i + 1) for i in range(1, ARCTANGENT_TERMS[y.dtype])])
    base = k.select(is_shallow, 0, k.select(is_steep, math.pi / 2, k.constant(math.pi / 4, y.dtype)))
    return base + k.fma(t * t * t, series, t)


def atan(x: Val) -> Val:
    return copysign(_compute_first_quadrant_angle(abs(x), 1), x)


def atan2(y: Val, x: Val) -> Val:
    """Return the angle of the point (x, y), with the results of C's atan2 for signed zeros and infinities."""
    k, (y, x) = y.k, y.k.unify(y, x)
    slope = k.select(abs(y).eq(abs(x)), y.ne(0).astype(y.dtype), abs(y / x))
    angle = _compute_first_quadrant_angle(slope, 1)
    return copysign(k.select(copysign(1, x) < 0, math.pi - angle, angle), y)


def asin(x: Val) -> Val:
    return copysign(_compute_first_quadrant_angle(abs(x), sqrt((1 - x) * (1 + x))), x)


def acos(x: Val) -> Val:
    angle = _compute_first_quadrant_angle(sqrt((1 - x) * (1 + x)), abs(x))
    return x.k.select(x < 0, math.pi - angle, angle)
