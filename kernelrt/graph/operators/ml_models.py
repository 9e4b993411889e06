"""ai.onnx.ml: linear models, support vector machines, and the score post-processing of all classifiers."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from kernelrt.dtypes import FLOAT32, FLOAT64, INT32
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.operators.arithmetic import Pow
from kernelrt.graph.operators.ml_features import ML, read_table, to_rows
from kernelrt.graph.operators.registry import onnx_op
from kernelrt.graph.primitives.svm_coupling import Couple
from kernelrt.graph.shape_constraints import ShapeError

NEGLIGIBLE_SCORE = 1e-7
"""SOFTMAX_ZERO treats scores up to this magnitude as zero. libsvm keeps pair probabilities this far from 0 and 1."""


def _compute_probit(p: Value) -> Value:
    """Return the inverse normal CDF of `p`: Winitzki's three-digit estimate, refined by Newton's method."""
    erf_value, a = 2 * p.astype(FLOAT64) - 1, 0.147
    logarithm = F.log(1 - erf_value * erf_value)
    middle = 2 / (math.pi * a) + logarithm / 2
    x = F.sqrt(F.maximum(F.sqrt(middle * middle - logarithm / a) - middle, 0))
    for _ in range(2):
        x = x - (F.apply_elementwise("erf", x) - abs(erf_value)) * F.exp(x * x) * (math.sqrt(math.pi) / 2)
    x = F.where(F.equal(abs(erf_value), 1), math.inf, x * math.sqrt(2))
    return F.where(erf_value < 0, -x, x).astype(p.dtype)


def apply_post_transform(scores: Value, name: str) -> Value:
    match name:
        case "NONE":
            return scores
        case "LOGISTIC":
            return F.sigmoid(scores)
        case "SOFTMAX":
            return P.Softmax(1)(scores)
        case "SOFTMAX_ZERO":
            is_zero = abs(scores) <= NEGLIGIBLE_SCORE
            return F.where(is_zero, 0, P.Softmax(1)(F.where(is_zero, -math.inf, scores)))
        case "PROBIT":
            return _compute_probit(scores)
    raise ShapeError(f"requires post_transform to be NONE, LOGISTIC, SOFTMAX, SOFTMAX_ZERO or PROBIT, got {name!r}")


def select_label(scores: Value, labels: np.ndarray) -> Value:
    """Return the entry of `labels` with the highest score in each row of `scores`. A tie selects the first."""
    if scores.shape[1] != len(labels):
        raise ShapeError(
            f"requires a class label for each score, got {len(labels)} labels and {scores.shape[1]} scores"
        )
    last = len(labels) - 1
    best = F.where(scores < scores.max(1, keepdims=True), last, F.to_tensor(np.arange(last + 1), INT32)).min(1)
    if labels.dtype.kind == "i" and np.array_equal(labels, range(len(labels))):
        return best.astype(labels.dtype)
    return F.take(F.to_tensor(labels), best, 0)


def expand_binary_scores(score: Value, is_probability: bool = False) -> Value:
    """Return the scores of both classes, given the second class's `score` as one column."""
    return F.where(F.to_tensor(np.array([False, True])), score, 1 - score if is_probability else -score)


def _apply_linear_model(
    x: Value, coefficients: Sequence[float], intercepts: Sequence[float], output_count: int
) -> Value:
    y = to_rows(x).astype(FLOAT32) @ F.to_tensor(coefficients, FLOAT32).reshape(output_count, -1).T
    return y + F.to_tensor(intercepts, FLOAT32) if intercepts else y


@onnx_op(domain=ML)
def LinearRegressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Value:
    return apply_post_transform(_apply_linear_model(x, coefficients, intercepts, targets), post_transform)


@onnx_op(domain=ML)
def LinearClassifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_strings: Sequence[str] = (),
    classlabels_ints: Sequence[int] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Value]:
    labels = read_table(classlabels_strings, classlabels_ints)
    score_count = len(intercepts) or len(coefficients) // get_assumptions().specialise(to_rows(x).shape[1])
    scores = _apply_linear_model(x, coefficients, intercepts, score_count)
    if score_count == 1 and len(labels) == 2:
        binary_scores = expand_binary_scores(scores, is_probability=post_transform == "NONE")
        return [select_label(expand_binary_scores(scores), labels), apply_post_transform(binary_scores, post_transform)]
    return [select_label(scores, labels), apply_post_transform(scores, post_transform)]


def _evaluate_svm_kernel(
    x: Value, vectors: Sequence[float], vector_count: int, kernel_type: str, parameters: Sequence[float]
) -> Value:
    """Return the kernel function of each example in `x` with each of the support `vectors`."""
    gamma, offset, degree = parameters or (0.0, 0.0, 0.0)
    columns = F.to_tensor(vectors, FLOAT32).reshape(vector_count, -1).T
    x = to_rows(x).astype(FLOAT32)
    x = F.require_shape(x, (x.shape[0], columns.shape[0]))
    match kernel_type:
        case "LINEAR":
            return x @ columns
        case "POLY":
            return Pow(gamma * (x @ columns) + offset, F.to_tensor(degree, FLOAT32))
        case "SIGMOID":
            return F.tanh(gamma * (x @ columns) + offset)
        case "RBF":
            # A matrix product would lose precision by cancellation, for features far from zero.
            distance = x[:, :, None] - columns
            return F.exp(-gamma * (distance * distance).sum(1))
    raise ShapeError(f"requires kernel_type to be LINEAR, POLY, SIGMOID or RBF, got {kernel_type!r}")


@onnx_op(domain=ML)
def SVMRegressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Value:
    if n_supports:
        x = _evaluate_svm_kernel(x, support_vectors, n_supports, kernel_type, kernel_params)
    y = _apply_linear_model(x, coefficients, rho[:1], 1)
    return apply_post_transform(F.where(y > 0, np.float32(1), -1) if one_class else y, post_transform)


def _compute_pair_weights(coefficients: Sequence[float], counts: Sequence[int], pairs: np.ndarray) -> np.ndarray:
    """Rearrange `coefficients` as [support vector, class pair]. A vector has a coefficient for each other class."""
    by_other_class = np.array(coefficients, FLOAT32).reshape(len(counts) - 1, sum(counts))
    vector_class, (first, second) = np.repeat(range(len(counts)), counts)[:, None], pairs.T
    return np.where(
        vector_class == first,
        by_other_class[second - 1].T,
        np.where(vector_class == second, by_other_class[first].T, 0),
    )


def _compute_class_probabilities(pair_probabilities: Value, pairs: np.ndarray, class_count: int) -> Value:
    """Return class probabilities by Wu, Lin and Weng's second method of pairwise coupling.

    `pair_probabilities` holds the probability of the first class of each of `pairs`, relative to the second.
    """
    pair_indices, (first, second) = np.zeros((class_count, class_count), INT32), pairs.T
    pair_indices[first, second] = pair_indices[second, first] = range(len(pairs))
    probability = F.take(
        F.minimum(F.maximum(pair_probabilities, NEGLIGIBLE_SCORE), 1 - NEGLIGIBLE_SCORE), F.to_tensor(pair_indices), 1
    )
    is_later, is_same = F.to_tensor(~np.tri(class_count, dtype=bool)), F.to_tensor(np.eye(class_count, dtype=bool))
    complement = F.where(is_same, 0, F.where(is_later, 1 - probability, probability))
    return Couple()(F.where(is_same, (complement * complement).sum(2, keepdims=True), -complement * complement.T))


@onnx_op(domain=ML)
def SVMClassifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_strings: Sequence[str] = (),
    classlabels_ints: Sequence[int] = (),
    post_transform: str = "NONE",
) -> list[Value]:
    labels = read_table(classlabels_strings, classlabels_ints)
    if not sum(vectors_per_class):
        scores = _apply_linear_model(x, coefficients, rho[:1], len(labels))
        return [select_label(scores, labels), apply_post_transform(scores, post_transform)]
    pairs = np.array([*itertools.combinations(range(len(labels)), 2)])
    similarities = _evaluate_svm_kernel(x, support_vectors, sum(vectors_per_class), kernel_type, kernel_params)
    pair_weights = F.to_tensor(_compute_pair_weights(coefficients, vectors_per_class, pairs))
    scores = similarities @ pair_weights + F.to_tensor(rho, FLOAT32)
    first, second = np.eye(len(labels), dtype=FLOAT32)[pairs.T]
    votes = (scores > 0).astype(FLOAT32) @ F.to_tensor(first - second) + second.sum(0)
    if prob_a:
        pair_probabilities = F.sigmoid(-(scores * F.to_tensor(prob_a, FLOAT32) + F.to_tensor(prob_b, FLOAT32)))
        scores = _compute_class_probabilities(pair_probabilities, pairs, len(labels))
    elif len(labels) == 2:
        scores = expand_binary_scores(scores)
    return [select_label(votes, labels), apply_post_transform(scores, post_transform)]
