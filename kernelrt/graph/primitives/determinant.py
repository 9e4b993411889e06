"""Determinants."""

import attrs
import numpy as np

from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Gradients, Primitive, Type, Value


@attrs.frozen
class Determinant(Primitive):
    """The determinant of each square matrix in [matrix, row, column]."""

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, inputs[0].shape[:1]

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        return np.linalg.det(arrays[0])

    def compute_gradients(self, upstream: Value, result: Value, *inputs: Value) -> Gradients:
        """Return `upstream` times the cofactors, which also exist for a singular matrix.

        Each cofactor is the determinant of the matrix with one row replaced by a unit vector.
        """
        matrix_count, n, _ = inputs[0].shape
        is_diagonal = F.equal(F.arange(n)[:, None], F.arange(n))
        replaced = F.where(
            is_diagonal[:, None, :, None], is_diagonal[:, None].astype(result.dtype), inputs[0][:, None, None]
        )
        cofactors = self(replaced.reshape(matrix_count * n * n, n, n)).reshape(matrix_count, n, n)
        return [upstream[:, None, None] * cofactors]
