import numpy as np
import pytest

import kernelrt
from kernelrt import backend
from tests.model_builders import assert_same, model, node, normal


def test_run_accepts_inputs_and_indexes_outputs_by_position_or_name(rng):
    a, b = normal(rng, 2, 3)
    proto = model([node("Sub", "a b", "y"), node("Neg", "a", "z")], {"a": a, "b": b}, "y z")
    prepared = backend.prepare(proto, threads=1)
    for outputs in prepared.run([a, b]), prepared.run({"b": b, "a": a}), backend.run_model(proto, [a, b]):
        assert_same([*outputs, outputs["z"]], [a - b, -a, -a])
    with pytest.raises(kernelrt.InputError, match="takes 2 inputs"):
        prepared.run([a, b, b])


def test_run_node_matches_numpy(rng):
    x = normal(rng, 2, 2, 2)
    assert_same(backend.run_node(node("Clip", "x _ high", "y"), [x, np.float32(0)]), [np.minimum(x, 0)])
    (y,) = backend.run_node(node("Softmax", "x", "y"), x, opset_version=11)
    assert_same([y], [np.exp(x) / np.exp(x).sum((1, 2), keepdims=True)])


def test_backend_reports_supported_operators_and_devices(rng):
    known, unknown = (model([node(op, "x", "y")], {"x": normal(rng, 2)}, "y") for op in ("Relu", "Absent"))
    assert backend.is_compatible(known) and not backend.is_compatible(unknown)
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    with pytest.raises(kernelrt.DeviceError, match="CUDA"):
        backend.prepare(known, "CUDA")
