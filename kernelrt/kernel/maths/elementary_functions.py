"""Vector maths in float32 and float64, accurate to a few ULP and correct for zeros, infinities and NaN."""

import math
from collections.abc import Sequence

import numpy as np

from kernelrt.dtypes import FLOAT32, FLOAT64, INT32, INT64
from kernelrt.kernel.language import Val

# Each is (limit, P, Q). The function is x * P(x²) / Q(x²) up to the limit, and rounds to 1 above it.
# The coefficients come from tools/fit_rationals.py.
TANH_FLOAT32 = (
    9.1,
    [0.999999977, 0.133744752, 0.00348781107, 2.0481187e-05, 1.31775222e-08],
    [1.0, 0.46707789, 0.0258473887, 0.000327292022, 7.70404619e-07],
)
ERF_FLOAT32 = (
    3.95,
    [1.12837914, 0.191551143, 0.0528755465, 0.00380819322, 0.000284687758, 2.02589359e-06],
    [1.0, 0.503090457, 0.114559958, 0.0150551555, 0.00117073205, 3.7831651e-05],
)

# Above 1, erf(x) is 1 - exp(-x²) * P((x - 2) / (x + 2)), and above the limit it rounds to 1. The same tool fits P.
ERF_FLOAT64_LIMIT = 6
ERF_FLOAT64_TAIL = [
    0.25539567631050575,
    -0.42718584741395965,
    0.24165819424248391,
    -0.0789785810149436,
    0.003732892405670382,
    0.006997461637813165,
    -0.000847143822278452,
    -0.000981973434067669,
    4.358926065665593e-05,
    0.00017435950747088025,
    2.6890315563059727e-05,
    -2.8962836904023226e-05,
    -1.1100436410603795e-05,
    1.4388992590432561e-05,
    1.536069623076262e-05,
]

ERF_FLOAT64_TERMS = 18
"""The number of terms of the Taylor series, for arguments up to 1."""

SINH_TERMS = {FLOAT32: 6, FLOAT64: 9}
"""The number of terms of the Taylor series, for arguments up to 1."""

EXP_TERMS = {FLOAT32: 8, FLOAT64: 14}
"""The number of terms of the Taylor series, for arguments up to ln(2) / 2."""

LOG_TERMS = {FLOAT32: 4, FLOAT64: 10}
"""The number of terms of the series for atanh, for arguments up to 3 - 2√2."""

LN2_HIGH = 0.693145751953125
"""The high part of ln(2). It has so few bits that its product with any exponent is exact."""
LN2_LOW = 1.428606820309417232e-6


def evaluate_polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    """Evaluate a polynomial at `x` by Horner's rule. `coefficients` start with the constant term."""
    result = x.k.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = x.k.fma(result, x, coefficient)
    return result


def clamp(x: Val, low: float, high: float) -> Val:
    return x.k.minimum(x.k.maximum(x, low), high)


def copysign(magnitude: Val | float, sign: Val) -> Val:
    return sign.k.intrinsic("copysign", magnitude, sign)


def sqrt(x: Val) -> Val:
    return x.k.intrinsic("sqrt", x)


def _get_integer_dtype(x: Val) -> np.dtype:
    return np.dtype(f"i{x.dtype.itemsize}")


def _split_by_ln2(x: Val) -> tuple[Val, Val]:
    """Return an integer n and a small r such that x = n * ln(2) + r."""
    k, rounder = x.k, 1.5 * 2.0 ** np.finfo(x.dtype).nmant
    n = k.fma(x, 1 / math.log(2), rounder) - rounder
    return n, k.fma(n, -LN2_LOW, k.fma(n, -LN2_HIGH, x))


def _scale_by_power_of_two(x: Val, n: Val) -> Val:
    """Return x * 2**n. Without AVX-512 it uses two factors, so that it overflows and underflows as a product does."""
    k, info = x.k, np.finfo(x.dtype)
    if k.target.has_feature("avx512f") and x.lanes % (lanes := k.target.count_lanes(x.dtype)) == 0:
        name = f"llvm.x86.avx512.mask.scalef.{'ps' if x.dtype == FLOAT32 else 'pd'}.512"
        all_lanes_mask, current_rounding = k.constant(-1, f"i{lanes // 8}"), k.constant(4, INT32)
        pairs = zip(x.split(lanes), n.split(lanes), strict=True)
        return k.join([k.call(name, (x.dtype, lanes), a, b, a, all_lanes_mask, current_rounding) for a, b in pairs])
    exponent = (n + 1.5 * 2.0**info.nmant).view(_get_integer_dtype(x))  # The low bits now hold n.
    for part in exponent >> 1, exponent - (exponent >> 1):
        x = x * ((part + (info.maxexp - 1)) << info.nmant).view(x.dtype)
    return x


def _clamp_to_exp_range(x: Val) -> Val:
    """Clamp `x` to the range outside which exp(x) / 2 overflows or 2 * exp(x) underflows."""
    info = np.finfo(x.dtype)
    return clamp(x, (info.minexp - info.nmant - 2) * math.log(2), (info.maxexp + 2) * math.log(2))


def _evaluate_exp_series(r: Val, first_power: int = 0, term_count: int | None = None) -> Val:
    """Sum the terms of the Taylor series of exp(r) from the power `first_power` on, divided by r**first_power."""
    return evaluate_polynomial(r, [1 / math.factorial(i) for i in range(first_power, term_count or EXP_TERMS[r.dtype])])


def exp(x: Val) -> Val:
    n, r = _split_by_ln2(_clamp_to_exp_range(x))
    return _scale_by_power_of_two(_evaluate_exp_series(r), n)


def exp_nonpositive(x: Val) -> Val:
    """Return exp(x) for x <= 0 in fewer instructions than `exp`. Results below the normal range may be 0."""
    k, info = x.k, np.finfo(x.dtype)
    bias = info.maxexp - 1
    x = k.maximum(x, -bias * math.log(2))
    # Adding this constant rounds to an integer, and leaves the biased exponent in the low bits.
    shifted = k.fma(x, 1 / math.log(2), rounder := 1.5 * 2.0**info.nmant + bias)
    n = shifted - rounder
    series = _evaluate_exp_series(k.fma(n, -LN2_LOW, k.fma(n, -LN2_HIGH, x)), term_count=EXP_TERMS[x.dtype] - 1)
    return series * (shifted.view(_get_integer_dtype(x)) << info.nmant).view(x.dtype)


def expm1(x: Val) -> Val:
    k, rounds_to_minus_one = x.k, -(np.finfo(x.dtype).nmant + 3) * math.log(2)
    n, r = _split_by_ln2(k.maximum(_clamp_to_exp_range(x), rounds_to_minus_one))
    one = _scale_by_power_of_two(k.constant(1, x.dtype).splat(x.lanes), -n)
    return copysign(_scale_by_power_of_two(k.fma(r * r, _evaluate_exp_series(r, 2), r) + (1 - one), n), x)


def _split_exponent(x: Val) -> tuple[Val, Val]:
    """Return an integer n and a small f such that x = 2**n * (1 + f)."""
    k, info, integer_dtype = x.k, np.finfo(x.dtype), _get_integer_dtype(x)
    is_subnormal = x < info.smallest_normal
    bits = k.select(is_subnormal, x * 2.0**info.nmant, x).view(integer_dtype)
    exponent = (bits - int(np.array(math.sqrt(0.5), x.dtype).view(integer_dtype))) >> info.nmant
    n = exponent.astype(INT32).astype(x.dtype)
    return k.select(is_subnormal, n - info.nmant, n), (bits - (exponent << info.nmant)).view(x.dtype) - 1


def _apply_log_special_cases(x: Val, finite_result: Val) -> Val:
    special = x.k.select(x < 0, math.nan, x.k.select(x.eq(0), -math.inf, x))
    return x.k.select((x > 0) & (x < math.inf), finite_result, special)


def _compute_finite_log(x: Val) -> Val:
    k, (n, f) = x.k, _split_exponent(x)
    s = f / (2 + f)
    square = s * s
    tail = square * evaluate_polynomial(square, [2 / (2 * i + 3) for i in range(LOG_TERMS[x.dtype])])
    return k.fma(n, LN2_HIGH, f + k.fma(n, LN2_LOW, s * (tail - f)))


def log(x: Val) -> Val:
    return _apply_log_special_cases(x, _compute_finite_log(x))


def log1p(x: Val) -> Val:
    rounded = 1 + x
    return _apply_log_special_cases(rounded, copysign(_compute_finite_log(rounded) + (x - (rounded - 1)) / rounded, x))


def _evaluate_saturating_rational(
    x: Val, limit: float, numerator: Sequence[float], denominator: Sequence[float]
) -> Val:
    square = x * x
    ratio = x * evaluate_polynomial(square, numerator) / evaluate_polynomial(square, denominator)
    return x.k.select(abs(x) > limit, copysign(1, x), clamp(ratio, -1, 1))


def tanh(x: Val) -> Val:
    if x.dtype == FLOAT32:
        return _evaluate_saturating_rational(x, *TANH_FLOAT32)
    decay = expm1(-2 * abs(x))
    return copysign(decay / (decay + 2), x)


def _compute_half_exp(x: Val) -> Val:
    """Return exp(x) / 2, which stays finite for slightly larger `x` than exp(x) does."""
    n, r = _split_by_ln2(_clamp_to_exp_range(x))
    return _scale_by_power_of_two(_evaluate_exp_series(r), n - 1)


def sinh(x: Val) -> Val:
    k, half, square = x.k, _compute_half_exp(abs(x)), x * x
    series = evaluate_polynomial(square, [1 / math.factorial(2 * i + 1) for i in range(1, SINH_TERMS[x.dtype])])
    return copysign(k.select(square < 1, k.fma(x * square, series, x), half - 0.25 / half), x)


def cosh(x: Val) -> Val:
    half = _compute_half_exp(abs(x))
    return half + 0.25 / half


def _compute_inverse_hyperbolic(x: Val, excess: Val) -> Val:
    """Return log(1 + excess), or log(2x) if `x` is so large that its square may have overflowed in `excess`."""
    is_huge = x > 2.0 ** np.finfo(x.dtype).nmant
    result = log1p(x.k.select(is_huge, x, excess))
    return x.k.select(is_huge, result + math.log(2), result)


def asinh(x: Val) -> Val:
    square = x * x
    return copysign(_compute_inverse_hyperbolic(abs(x), abs(x) + square / (1 + sqrt(1 + square))), x)


def acosh(x: Val) -> Val:
    return x.k.select(x < 1, math.nan, _compute_inverse_hyperbolic(x, (x - 1) + sqrt((x - 1) * (x + 1))))


def atanh(x: Val) -> Val:
    return copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)


def erf(x: Val) -> Val:
    if x.dtype == FLOAT32:
        return _evaluate_saturating_rational(x, *ERF_FLOAT32)
    k, magnitude = x.k, x.k.minimum(abs(x), ERF_FLOAT64_LIMIT)
    square = magnitude * magnitude
    terms = [2 / math.sqrt(math.pi) * (-1) ** i / (math.factorial(i) * (2 * i + 1)) for i in range(ERF_FLOAT64_TERMS)]
    tail = 1 - exp(-square) * evaluate_polynomial((magnitude - 2) / (magnitude + 2), ERF_FLOAT64_TAIL)
    return copysign(k.select(magnitude < 1, magnitude * evaluate_polynomial(square, terms), tail), x)


# ---- Powers. exp amplifies an error in y * log(x) up to 700 times, so that is computed in extended precision.

TWO_THIRDS_LOW = 2.0**-53 / 3
"""The rounding error of 2 / 3 in float64."""


def _add_with_error(a: Val, b: Val | float) -> tuple[Val, Val]:
    """Return the rounded sum of `a` and `b`, and its rounding error (the TwoSum algorithm)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _multiply_with_error(a: Val, b: Val | float) -> tuple[Val, Val]:
    """Return the rounded float64 product of `a` and `b`, and its rounding error."""
    k, product = a.k, a * b
    if k.target.has_feature("fma") or k.target.has_feature("neon"):
        return product, k.intrinsic("fma", a, b, -product)
    a, b = k.unify(a, b)
    a_high, b_high = ((x.view(INT64) & -(1 << 27)).view(FLOAT64) for x in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return product, (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low


def _compute_extended_log(x: Val) -> tuple[Val, Val]:
    """Return log(x) to about 64 bits, as a high and a low part.

    The series is that of `log`, with its first two terms computed exactly.
    """
    n, f = _split_exponent(x)
    divisor, divisor_low = _add_with_error(f, 2)
    s = f / divisor
    product, product_low = _multiply_with_error(s, divisor)
    s_low = ((f - product) - product_low - s * divisor_low) / divisor
    square, square_low = _multiply_with_error(s, s)
    cube, cube_low = _multiply_with_error(square, s)
    second, second_low = _multiply_with_error(cube, 2 / 3)
    second_low += (cube_low + square_low * s) * (2 / 3) + cube * TWO_THIRDS_LOW
    tail = cube * square * evaluate_polynomial(square, [2 / (2 * i + 5) for i in range(LOG_TERMS[FLOAT64] + 1)])
    total, low = n * LN2_HIGH, second_low + 2 * s_low * evaluate_polynomial(square, [1, 1, 1])
    for term in 2 * s, second, tail + n * LN2_LOW:
        total, error = _add_with_error(total, term)
        low += error
    return _apply_log_special_cases(x, total), low


def _compute_extended_power(x: Val, y: Val) -> Val:
    """Return x**y, with enough precision before the final rounding that a result representable in float64 is exact."""
    k, (logarithm, logarithm_low) = x.k, _compute_extended_log(x)
    product, low = _multiply_with_error(y, logarithm)
    clamped = _clamp_to_exp_range(product)
    n, _ = _split_by_ln2(clamped)
    low = k.select(clamped.eq(product), low + y * logarithm_low, 0)
    r, r_low = _add_with_error(clamped - n * LN2_HIGH, low - n * LN2_LOW)
    head, error = _add_with_error(r, 1)
    return _scale_by_power_of_two(head + k.fma(r * r, _evaluate_exp_series(r, 2), k.fma(r_low, head, error)), n)


def power(base: Val, exponent: Val) -> Val:
    k = base.k
    x, y = k.unify(base.astype(FLOAT64), exponent.astype(FLOAT64))
    magnitude = exp(y * log(abs(x))) if base.dtype == FLOAT32 else _compute_extended_power(abs(x), y)
    magnitude = k.select(abs(x).eq(1) & abs(y).eq(math.inf), 1, magnitude)
    is_integer = k.intrinsic("floor", y).eq(y)
    is_odd = is_integer & k.intrinsic("floor", y * 0.5).ne(y * 0.5)
    result = k.select(
        (x < 0) & (x > -math.inf) & ~is_integer, math.nan, k.select(is_odd, copysign(magnitude, x), magnitude)
    )
    return k.select(x.eq(1) | y.eq(0), 1, result).astype(base.dtype)
