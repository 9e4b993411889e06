"""The ONNX project's own node tests, through the Backend interface."""

import importlib.util
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import kernelrt
from kernelrt import backend
from kernelrt.graph.operators.registry import NEWEST_OPSETS

IRREPRODUCIBLE_CASES = re.compile(
    r"test_(bernoulli|random|multinomial|training_dropout(?!_zero_ratio)"  # These expect the output of NumPy's RNG.
    r"|logsoftmax_small.*float16.*expanded)"  # These graphs lose the expected output to rounding.
)

UNSUPPORTED_CASES = {} if importlib.util.find_spec("PIL") else {"test_image_decoder": "needs Pillow"}
"""Maps the name prefix of each case that must be rejected to the expected error message."""

FOUR_ULP_TOLERANCES = {"float16": 2**-8, "bfloat16": 2**-5}
"""Relative tolerances of 4 ULPs, since the suite's tolerance is finer than the precision of these types."""


def load_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in load_model_tests(kind="node") if not IRREPRODUCIBLE_CASES.match(case.name)]


def to_numpy(content):
    if isinstance(content, onnx.TensorProto):
        return onnx.numpy_helper.to_array(content)
    return content if content is None or isinstance(content, list | tuple | dict) else np.asarray(content)


def assert_conforms(actual, expected, case):
    expected = to_numpy(expected)
    if expected is None:
        assert actual is None
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_conforms(*pair, case)
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if "float" in expected.dtype.name:
            rtol = max(case.rtol, FOUR_ULP_TOLERANCES.get(expected.dtype.name, 0))
            atol = max(case.atol, 1e-3 if re.search("dft|stft", case.name) else 1e-6)  # Large sums cancel to zero.
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, atol)
        else:
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("case", load_cases(), ids=lambda case: case.name.removeprefix("test_"))
def test_onnx_node_case_gives_expected_outputs(case):
    if any(entry.version > NEWEST_OPSETS.get(entry.domain, entry.version) for entry in case.model.opset_import):
        pytest.skip("an opset newer than kernelrt")
    if message := next(
        (message for prefix, message in UNSUPPORTED_CASES.items() if case.name.startswith(prefix)), None
    ):
        with pytest.raises(kernelrt.UnsupportedError, match=message):
            backend.prepare(case.model)
        return
    prepared, names = backend.prepare(case.model), [spec.name for spec in case.model.graph.input]
    for inputs, expected in case.data_sets:
        assert_conforms(prepared.run(dict(zip(names, map(to_numpy, inputs), strict=False))), expected, case)
