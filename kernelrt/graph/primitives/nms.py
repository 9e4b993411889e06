"""Greedy non-maximum suppression of overlapping boxes."""

from typing import Any

import attrs
import numpy as np

from kernelrt.dtypes import INT64
from kernelrt.graph.core.value import Primitive, Type, Value, to_literal_shape
from kernelrt.graph.sizes import Size


def is_overlapping(a: Any, b: Any, threshold: Any, arithmetic: Any) -> Any:
    """Return whether the intersection over union of the boxes `a` and `b` exceeds `threshold`.

    `arithmetic` supplies `minimum` and `maximum`, and is either NumPy or a kernel builder.
    """
    height, width = (arithmetic.minimum(a[i + 2], b[i + 2]) - arithmetic.maximum(a[i], b[i]) for i in range(2))
    a_area, b_area = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    intersection = height * width
    return (height > 0) & (width > 0) & (intersection / (a_area + b_area - intersection) > threshold)


@attrs.frozen
class Suppress(Primitive):
    """Selects up to `count` boxes for each image and class, by descending score, none overlapping an earlier one.

    The result holds the boxes' indices, padded with -1. The inputs are the boxes [image, box, two low and then two high
    bounds], the scores and a candidate mask [image, class, box], and a threshold for `is_overlapping`.
    """

    count: Size

    def infer(self, *inputs: Value) -> Type:
        return INT64, (*inputs[1].shape[:2], self.count)

    def evaluate(self, *arrays: np.ndarray) -> np.ndarray:
        boxes, scores, candidates, threshold = arrays
        result = np.full(to_literal_shape((*scores.shape[:2], self.count)), -1)
        for image, label in np.ndindex(scores.shape[:2]):
            remaining = np.flatnonzero(candidates[image, label])[::-1]
            remaining = remaining[np.argsort(scores[image, label, remaining], kind="stable")][::-1]
            for position in range(result.shape[2]):
                if remaining.size:
                    result[image, label, position], rest = remaining[0], remaining[1:]
                    remaining = rest[~is_overlapping(boxes[image, remaining[0]], boxes[image, rest].T, threshold, np)]
        return result
