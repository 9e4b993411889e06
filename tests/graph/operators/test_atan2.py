"""The atan2 that PyTorch's exporters write with Div, Atan and Where."""

import io

import numpy as np
import onnx
import pytest

import kernelrt
from kernelrt.device.npu import NpuOptions
from tests.kernel.maths.test_elementary_functions import (
    WIDER,
    compute_max_ulps,
    create_special_values,
    sample_arguments,
)
from tests.model_builders import assert_same, model, node, normal, run_kernelrt, run_onnxruntime, to_symbolic_types

COORDINATES = np.array([0.0, -0.0, 1, -1, 2.5, -0.125])


def build_atan2_model(inputs, constants=(), dtype="f4", outputs="angle", pi=np.pi, upper_test="y zero"):
    nodes = [
        node("Div", "y x", "slope"),
        node("Atan", "slope", "atan"),
        node("Greater", upper_test, "is_upper"),
        node("Add", "atan pi", "upper"),
        node("Sub", "atan pi", "lower"),
        node("Where", "is_upper upper lower", "left"),
        node("Less", "x zero", "is_left"),
        node("Where", "is_left left atan", "angle"),
    ]
    return model(nodes, inputs, outputs, {"zero": np.array(0, dtype), "pi": np.array(pi, dtype), **dict(constants)})


def create_grid(dtype="f4"):
    y, x = np.meshgrid(COORDINATES.astype(dtype), COORDINATES.astype(dtype))
    return {"y": y, "x": x}


@pytest.mark.parametrize("dtype", WIDER)
def test_atan2_is_within_four_ulps(rng, dtype):
    special_y, special_x = (
        grid.ravel() for grid in np.meshgrid(create_special_values(dtype), create_special_values(dtype))
    )
    y = np.r_[special_y, sample_arguments(rng, dtype)]
    x = np.r_[special_x, rng.permutation(sample_arguments(rng, dtype))]
    feeds = {"y": y, "x": x}
    with np.errstate(all="ignore"):
        expected = np.arctan2(y.astype(WIDER[dtype]), x.astype(WIDER[dtype]))
    assert (
        compute_max_ulps(run_kernelrt(build_atan2_model(to_symbolic_types(feeds), dtype=dtype), feeds)[0], expected)
        <= 4
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_exported_atan2_matches_torch(dynamo, dtype):
    torch = pytest.importorskip("torch")

    class Phase(torch.nn.Module):
        def forward(self, pairs):
            return torch.atan2(pairs[..., 1], pairs[..., 0])

    pairs, file = torch.from_numpy(np.stack(list(create_grid(dtype).values()), -1)), io.BytesIO()
    program = torch.onnx.export(Phase().eval(), (pairs,), None if dynamo else file, input_names=["x"], dynamo=dynamo)
    proto = program.model_proto if dynamo else onnx.load_from_string(file.getvalue())
    assert_same(
        run_kernelrt(proto, {"x": pairs.numpy()}), [Phase()(pairs).numpy()], rtol=4 * np.finfo(dtype).eps, atol=0
    )


@pytest.mark.parametrize("constant_name", [None, "x", "y"])
def test_atan2_with_broadcast_and_constant_operands_matches_numpy(constant_name):
    feeds = {"y": COORDINATES.astype("f4")[:, None], "x": COORDINATES.astype("f4")}
    expected = np.arctan2(*feeds.values())
    constants = {constant_name: feeds.pop(constant_name)} if constant_name else {}
    for inputs in feeds, to_symbolic_types(feeds):
        assert_same(run_kernelrt(build_atan2_model(inputs, constants), feeds), [expected])


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("ipu-gc200", None),
        ("npu-910", None),
        ("npu-910", NpuOptions(precision="force_fp16")),
        ("npu-910", NpuOptions(precision="force_fp16", on_overflow="saturate")),
    ],
)
def test_atan2_is_recognised_on_devices(device, options, dtype):
    feeds = create_grid(dtype)
    session = kernelrt.load(build_atan2_model(feeds, dtype=dtype), device=device, options=options)
    assert_same([session.run(feeds)["angle"]], [np.arctan2(*feeds.values())], rtol=2**-10)


def test_atan_of_quotient_preserves_nan_beside_atan2():
    feeds = create_grid()
    with np.errstate(all="ignore"):
        expected = [np.arctan2(*feeds.values()), np.arctan(feeds["y"] / feeds["x"])]
    assert_same(run_kernelrt(build_atan2_model(feeds, outputs="angle atan"), feeds), expected)


@pytest.mark.parametrize("change", [{"pi": 3.14}, {"upper_test": "x zero"}, {"upper_test": "zero y"}])
def test_similar_formulas_are_not_rewritten(change):
    feeds = create_grid()
    proto = build_atan2_model(feeds, **change)
    assert_same(run_kernelrt(proto, feeds), run_onnxruntime(proto, feeds))


def test_phase_of_stft_matches_numpy(rng):
    signal = np.stack([normal(rng, 8, 1) - 3, np.zeros((8, 1), "f4")])
    constants = {"step": 4, "length": 8, "real": 0, "imaginary": 1}
    proto = build_atan2_model({"signal": signal}, constants)
    nodes = [node("STFT", "signal step _ length", "pairs")]
    nodes += [node("Gather", "pairs real", "x", axis=3), node("Gather", "pairs imaginary", "y", axis=3)]
    for index, entry in enumerate(nodes):
        proto.graph.node.insert(index, entry)
    assert_same(run_kernelrt(proto, {"signal": signal}), [np.angle(np.fft.rfft(signal.mT) + 0.0)])
