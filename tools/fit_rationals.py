"""Prints the fitted coefficients in kernelrt/kernel/maths/elementary_functions.py: `python tools/fit_rationals.py`.

An odd function is fitted as x * P(x²) / Q(x²), by least squares that are reweighted to minimise the
maximum relative error (Lawson's iteration). The tail of the float64 erf is an ordinary least-squares polynomial.
"""

import math

import numpy as np
from numpy.polynomial import polynomial

ITERATION_COUNT = 300


def fit_odd_rational(function, limit, p_degree, q_degree):
    x = limit * np.sin(np.linspace(1e-4, np.pi / 2, 4000))
    target, powers = function(x) / x, np.vander((x / limit) ** 2, max(p_degree, q_degree) + 1, increasing=True)
    weights, denominator = np.ones_like(x), np.ones_like(x)
    system = np.hstack([powers[:, : p_degree + 1], -target[:, None] * powers[:, 1 : q_degree + 1]])
    for _ in range(ITERATION_COUNT):
        scale = np.sqrt(weights) / (denominator * target)
        solution = np.linalg.lstsq(system * scale[:, None], target * scale, rcond=None)[0]
        p, q = solution[: p_degree + 1], np.r_[1, solution[p_degree + 1 :]]
        denominator = polynomial.polyval(powers[:, 1], q)
        error = np.abs(polynomial.polyval(powers[:, 1], p) / denominator / target - 1)
        weights = weights * error / (weights * error).mean()
    return [[float(f"{c / limit ** (2 * i):.9g}") for i, c in enumerate(side)] for side in (p, q)], error.max()


def fit_erf_tail(degree):
    """Fit P(t) in erfc(x) = exp(-x²) * P(t), with t = (x - 2) / (x + 2), to minimise the absolute error on [1, 6]."""
    x = (3.5 + 2.5 * np.cos(np.linspace(0, np.pi, 4000))).astype(np.longdouble)
    system = np.exp(-x * x)[:, None] * np.vander((x - 2) / (x + 2), degree + 1, increasing=True)
    target, solution = np.vectorize(math.erfc)(x.astype(float)), np.zeros(degree + 1)
    for _ in range(3):  # The solver works in float64, so refine against an extended-precision residual.
        solution += np.linalg.lstsq(system.astype(float), (target - system @ solution).astype(float), rcond=1e-16)[0]
    return solution.tolist(), float(np.abs(target - system @ solution).max())


if __name__ == "__main__":
    for name, *problem in [("tanh", np.tanh, 9.1, 4, 4), ("erf", np.vectorize(math.erf), 3.95, 5, 5)]:
        (numerator, denominator), max_error = fit_odd_rational(*problem)
        print(f"{name}: relative error {max_error:.1e}\n  {numerator}\n  {denominator}")
    coefficients, max_error = fit_erf_tail(14)
    print(f"erf's tail in float64: absolute error {max_error:.1e}\n  {coefficients}")
