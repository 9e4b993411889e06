"""Data movement operators support complex tensors, although arithmetic does not."""

import numpy as np
import pytest

from tests.model_builders import ints, model, node, normal, run_kernelrt, to_symbolic_types

INDICES = np.arange(40) * 7 % 19


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize(
    ("onnx_node", "reference"),
    [
        (node("Gather", "x indices", "y", axis=1), lambda x: x[:, INDICES]),
        (node("Transpose", "x", "y"), lambda x: x.T),
        (node("Concat", "x x", "y", axis=1), lambda x: np.hstack([x, x])),
        (node("Where", "mask x fill", "y"), lambda x: np.where(np.arange(19) % 3, x, 1 - 2j)),
        (node("Pad", "x pads", "y"), lambda x: np.pad(x, [(1, 0), (2, 3)])),
    ],
)
def test_data_movement_operators_preserve_complex_values(rng, dtype, onnx_node, reference):
    feeds = {"x": (normal(rng, 5, 19) + 1j * normal(rng, 5, 19)).astype(dtype)}
    constants = {
        "indices": INDICES,
        "mask": np.arange(19) % 3 > 0,
        "fill": np.array(1 - 2j, dtype),
        "pads": ints(1, 2, 0, 3),
    }
    (y,) = run_kernelrt(model([onnx_node], to_symbolic_types(feeds), "y", constants), feeds)
    np.testing.assert_array_equal(y, reference(feeds["x"]), strict=True)
