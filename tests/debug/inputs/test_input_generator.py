"""Tests of `make_inputs`, with onnxruntime checking validity. Input names deliberately give no hint of their use."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import kernelrt
from kernelrt.debug import make_inputs
from tests.model_builders import ints, model, node, normal, run_onnxruntime

IDS = "int64", ["batch", "length"]


def generate_valid_inputs(proto, **settings):
    feeds = make_inputs(proto, **settings)
    for result in run_onnxruntime(proto, feeds):
        assert np.size(result) and np.isfinite(result).all()
    return feeds


@pytest.mark.parametrize("seed", range(25))
def test_generated_indices_are_in_range_of_every_table(seed):
    rng = np.random.default_rng(seed)
    nodes, constants, name, results = [], {"flat": ints(-1), "two": np.int64(2), "three": np.int64(3)}, "a", []
    for index in range(rng.integers(1, 6)):
        step = [
            node("Transpose", name, f"v{index}"),
            node("Reshape", f"{name} flat", f"v{index}"),
            node("Add", f"{name} three", f"v{index}"),
            node("Mul", f"{name} two", f"v{index}"),
            node("Sub", f"{name} two", f"v{index}"),
            node("Concat", f"{name} {name}", f"v{index}", axis=0),
        ][rng.integers(6)]
        name, constants[f"t{index}"] = f"v{index}", normal(rng, rng.integers(70, 200), 2)
        nodes += [step, node("Gather", f"t{index} {name}", f"y{index}")]
        results.append(f"y{index}")
    generate_valid_inputs(model(nodes, {"a": IDS}, " ".join(results), constants), dims={"length": 999}, seed=seed)


def test_generated_ids_span_table_and_mask_is_all_ones(rng):
    nodes = [
        node("Gather", "table a", "rows"),
        node("Cast", "b", "kept", to=TensorProto.FLOAT),
        node("Mul", "rows kept", "y"),
    ]
    feeds = generate_valid_inputs(model(nodes, {"a": IDS, "b": IDS}, "y", {"table": normal(rng, 7)}), dims={"len": 500})
    assert set(feeds["a"].flat) == set(range(7)) and feeds["b"].shape == (1, 500) and feeds["b"].all()


def test_generated_float_and_inverted_masks_exclude_nothing():
    nodes = [
        node("Sub", "one a", "inverse"),
        node("Mul", "inverse low", "bias"),
        node("Where", "b low bias", "biased"),
        node("Where", "c biased low", "y"),
    ]
    inputs = {"a": ("float32", [9]), "b": ("bool", [9]), "c": ("bool", [9])}
    proto = model(nodes, inputs, "y", {"one": np.float32(1), "low": np.float32(-1e9)})
    assert not run_onnxruntime(proto, make_inputs(proto))[0].any()


@pytest.mark.parametrize(("comparison", "expected"), [("Less", 11), ("GreaterOrEqual", 11), ("LessOrEqual", 10)])
def test_generated_length_covers_its_axis(comparison, expected):
    nodes = [
        node("Size", "a", "count"),
        node("Range", "zero count one", "positions"),
        node(comparison, "positions b", "y"),
    ]
    proto = model(nodes, {"a": ("float32", ["n"]), "b": ("int64", [1])}, "y", {"zero": 0, "one": 1})
    assert generate_valid_inputs(proto, dims={"n": 11})["b"] == [expected]


def test_generated_gru_lengths_equal_sequence_length(rng):
    weights = {"w": normal(rng, 1, 6, 4), "r": normal(rng, 1, 6, 2)}
    inputs = {"a": ("float32", [9, 2, 4]), "b": ("int32", [2])}
    assert generate_valid_inputs(model([node("GRU", "a w r _ b", "y", hidden_size=2)], inputs, "y", weights))[
        "b"
    ].tolist() == [
        9,
        9,
    ]


@pytest.mark.parametrize("op_type", ["Log", "Sqrt", "Asin", "Acosh", "Atanh"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_generated_floats_are_in_operator_domain(op_type, dtype):
    generate_valid_inputs(model([node("Transpose", "a", "t"), node(op_type, "t", "y")], {"a": (dtype, [9, 99])}, "y"))


@pytest.mark.parametrize(
    ("nodes", "inputs"),
    [
        ([node("GatherElements", "a b", "y", axis=1)], {"b": ("int64", [3, 40])}),
        ([node("GatherND", "a b", "y")], {"b": ("int64", [40, 2])}),
        ([node("ScatterElements", "a b c", "y")], {"b": ("int32", [2, 5]), "c": ("float32", [2, 5])}),
        ([node("TopK", "a b", "y at")], {"b": ("int64", [1])}),
        ([node("Reshape", "a b", "y")], {"b": ("int64", [3])}),
        ([node("ReduceSum", "a b", "y")], {"b": ("int64", [2])}),
        ([node("Tile", "a b", "y")], {"b": ("int64", [2])}),
        ([node("Div", "b c", "y")], {"b": ("int32", [99]), "c": ("int32", [99])}),
        ([node("Cast", "b", "at", to=TensorProto.INT64), node("Gather", "a at", "y")], {"b": ("float32", [99])}),
        ([node("SoftmaxCrossEntropyLoss", "a b", "y")], {"b": ("int64", [3])}),
    ],
    ids=lambda item: item[-1].op_type if isinstance(item, list) else "",
)
def test_generated_index_shape_and_divisor_inputs_are_valid(nodes, inputs):
    generate_valid_inputs(model(nodes, {"a": ("float32", [3, 5]), **inputs}, "y"))


def test_generated_indices_are_valid_in_later_segment(rng):
    nodes = [
        node("Gather", "large a", "rows"),
        node("NonZero", "rows", "found"),
        node("Transpose", "found", "points"),
        node("GatherND", "a points", "picked"),
        node("Gather", "small picked", "y"),
    ]
    generate_valid_inputs(model(nodes, {"a": IDS}, "y", {"large": normal(rng, 500), "small": normal(rng, 2)}))


def test_generated_sizes_satisfy_concat_constraint():
    nodes = [node("Concat", "a b", "both", axis=1), node("Mul", "both c", "y")]
    inputs = {name: ("float32", ["batch", size]) for name, size in zip("abc", ["past", "new", "all"], strict=True)}
    assert generate_valid_inputs(model(nodes, inputs, "y"), dims={"past": 100, "new": 3})["c"].shape == (1, 103)
    assert generate_valid_inputs(model(nodes, inputs, "y"), dims={"all": 5, "new": 3})["a"].shape == (1, 2)


def test_generated_sizes_fit_convolution_weights(rng):
    inputs = {"a": ("float32", ["?", "?", "?"])}
    feeds = generate_valid_inputs(model([node("Conv", "a w", "y")], inputs, "y", {"w": normal(rng, 2, 5, 700)}))
    assert feeds["a"].shape[:2] == (1, 5)


def test_generated_input_depends_only_on_seed_and_name():
    proto = model([node("Add", "a b", "y")], dict.fromkeys("ab", ("float32", ["n"])), "y")
    first, other = make_inputs(proto, seed=1), make_inputs(proto, seed=2)
    np.testing.assert_array_equal(make_inputs(proto, seed=1, provided={"a": other["a"]})["b"], first["b"])
    assert (first["a"] != first["b"]).all() and (first["a"] != other["a"]).all()


def test_make_inputs_supports_every_dtype_and_container():
    data_types = [data_type for data_type in TensorProto.DataType.values() if data_type]
    types = [helper.make_tensor_type_proto(data_type, shape) for data_type in data_types for shape in ([], ["n", 2, 3])]
    floats = helper.make_tensor_type_proto(TensorProto.FLOAT, [None])
    types += [helper.make_sequence_type_proto(floats), helper.make_optional_type_proto(floats)]
    proto = model([node("Shape", "i1", "y")], {}, "y")
    proto.graph.input.extend(onnx.ValueInfoProto(name=f"i{n}", type=kind) for n, kind in enumerate(types))
    assert kernelrt.load(proto).run(make_inputs(proto))["y"].tolist() == [1, 2, 3]
