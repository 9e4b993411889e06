"""Pairwise coupling, which gives a support vector machine's class probabilities."""

import attrs
import numpy as np

from kernelrt.graph.core.value import Primitive, Type, Value

MAX_ITERATIONS, TOLERANCE = 100, 0.005
"""The stopping criteria of libsvm. It stops well short of the minimum, so matching its results needs the same ones."""


@attrs.frozen
class Couple(Primitive):
    """For each matrix Q of [example, class, class], the p that sums to one and minimises pQp, by coordinate descent."""

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, inputs[0].shape[:2]

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        (matrices,) = arrays
        class_count = matrices.shape[1]
        result = np.full(matrices.shape[:2], 1 / class_count, matrices.dtype)
        for q, p in zip(matrices, result, strict=True):
            for _ in range(MAX_ITERATIONS):
                if not abs(q @ p - p @ q @ p).max() >= TOLERANCE / class_count:
                    break
                for i in range(class_count):
                    p[i] += (p @ q @ p - q[i] @ p) / q[i, i]
                    p /= p.sum()
        return result
