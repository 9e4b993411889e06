"""Malformed models, mostly of kinds that the fuzzer found, and feeds that could cause a bad access or a trap."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import kernelrt
from kernelrt.kernel.jit import compiler
from tests.model_builders import assert_same, graph, ints, model, node, normal, run_kernelrt

X = {"x": np.array([[1, -2]], "f4")}


def build_sparse_model(values, indices, shape):
    proto = model([node("Add", "x w", "y")], X, "y")
    parts = numpy_helper.from_array(np.array(values, "f4"), "w"), numpy_helper.from_array(np.array(indices))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, shape))
    return proto


def build_truncated_weight_model():
    proto = model([node("Add", "x w", "y")], X, "y", {"w": np.ones((900, 2), "f4")})
    proto.graph.initializer[0].raw_data = bytes(64)
    return proto


def build_unnamed_output_model():
    branch = graph([helper.make_node("Neg", ["x"], [""])], {}, "z")
    branch.output[0].name = ""
    return model([node("If", "yes", "y", then_branch=branch, else_branch=branch)], X, "y", {"yes": True})


def build_list_attribute_model():
    proto = model([node("SoftmaxCrossEntropyLoss", "x labels", "y")], X, "y", {"labels": ints(0)})
    proto.graph.node[0].attribute.add(name="ignore_index", type=onnx.AttributeProto.GRAPHS)
    return proto


def build_duplicate_input_model():
    proto = model([node("Neg", "x", "y")], {"x": ("f4", ["a"]), "twin": ("f4", ["b", "c"])}, "y")
    proto.graph.input[1].name = "x"
    return proto


def build_invalid_utf8_model(name):
    proto = model([node("Softmax", "x", "y", axis=1)], X | {"spare": ("f4", ["batch"])}, "y")
    return proto.SerializeToString().replace(name, b"\xff" * len(name))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (model([node("Softmax", "x", "y")], {"x": ("u1", [2])}, "y"), "'Softmax_y' cannot apply exp to uint8"),
        (model([node("Neg", "x", "y")], X, "y", opset=2**40), "cannot be the version"),
        (build_unnamed_output_model(), "without a name"),
        (build_list_attribute_model(), "list for the attribute 'ignore_index'"),
        (model([node("Pack", "x", "y")], {"x": ("u1", [8])}, "y", opset=29), "'Pack_y'.* is not valid"),
        (model([node("Mul", "x", "y")], X, "y"), "takes 2 inputs, not 1"),
        (model([node("Exp", "x x", "y")], X, "y"), "takes 1 inputs, not 2"),
        (build_duplicate_input_model(), "'x' is declared twice"),
        (model([node("ConvTranspose", "x x", "y", strides=[2**31])], {"x": ("f4", [1, 1, 3])}, "y"), "strides whose"),
        (build_truncated_weight_model(), r"weight 'w', of float32\[900, 2\], does not hold"),
        (build_sparse_model([1], [2], [2]), "'w' has indices that are not within"),
        (build_sparse_model([1], [[0, -1]], [1, 2]), "'w' has indices that are not within"),
        (build_sparse_model([1, 2], [0], [2]), "'w' has 2 values for 1 indices"),
        (build_sparse_model([1], [0], [2**40, 2**40]), "too large to address"),
        *((build_invalid_utf8_model(name), "not UTF-8") for name in (b"axis", b"spare", b"batch")),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_load_rejects_malformed_model_with_cause(source, message):
    with pytest.raises(kernelrt.ModelError, match=message):
        kernelrt.load(source)


@pytest.mark.parametrize("indices", [[3], [[1, 1]]])
def test_load_reads_valid_sparse_weight(indices):
    assert_same(run_kernelrt(build_sparse_model([5], indices, [2, 2]), X), [X["x"] + np.array([[0, 0], [0, 5]], "f4")])


def test_load_names_missing_external_data_file(tmp_path):
    proto = model([node("Add", "x w", "y")], X, "y", {"w": np.ones((900, 2), "f4")})
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="absent.bin")
    (tmp_path / "absent.bin").unlink()
    with pytest.raises(kernelrt.ModelError, match=r"absent\.bin does not exist"):
        kernelrt.load(tmp_path / "m.onnx")


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize(
    ("op_type", "good", "bad", "expected"),
    [
        ("Gather", [3, -4], [[0, 4], [0, -5], [0, 2**30], [0, 2**32], [0, -(2**63)]], lambda x: x[[3, -4]]),
        (
            "ScatterND",
            [[3]],
            [[[4]], [[-5]], [[2**30]], [[2**32]]],
            lambda x: np.vstack([x[:3], np.ones((1, 3), "f4")]),
        ),
        ("Reshape", [2, -1], [[5, 3], [5, -1], [-1, -1], [2**62 + 3, 4]], lambda x: x.reshape(2, -1)),
    ],
)
def test_run_rejects_invalid_elements_and_session_stays_usable(rng, op_type, good, bad, expected):
    feeds = {"x": normal(rng, 4, 3), "selector": np.array(good)}
    constants = {"row": np.ones((1, 3), "f4")} if op_type == "ScatterND" else {}
    session = kernelrt.load(model([node(op_type, " ".join(feeds | constants), "y")], feeds, "y", constants))
    for selector in bad:
        with pytest.raises(kernelrt.InputError, match=f"{op_type}_y"):
            session.run(feeds | {"selector": np.array(selector)})
        assert_same([session.run(feeds)["y"]], [expected(feeds["x"])])


@pytest.mark.parametrize("dtype", ["i1", "i4", "i8"])
def test_integer_division_by_zero_or_overflow_does_not_trap(dtype):
    feeds = {"a": np.arange(19, dtype=dtype) * 4, "b": np.full(19, 3, dtype)}
    feeds["a"][:2], feeds["b"][:2] = (7, np.iinfo(dtype).min), (0, -1)
    nodes = [node("Div", "a b", "quotient"), node("Mod", "a b", "rest")]
    results = run_kernelrt(model(nodes, dict.fromkeys(feeds, (dtype, ["n"])), "quotient rest"), feeds)
    assert_same([result[2:] for result in results], np.divmod(feeds["a"][2:], feeds["b"][2:]))


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_llvm_ir_contains_no_model_names(rng, device):
    def add_marker(text):
        return " ".join(f'PLANTED"{word}' for word in text.split())

    steps = [("Gather", "table ids", "rows"), ("MatMul", "rows w", "product"), ("Softmax", "product", "y")]
    nodes = [node(op_type, add_marker(inputs), add_marker(output)) for op_type, inputs, output in steps]
    constants = {add_marker("table"): normal(rng, 9, 20), add_marker("w"): normal(rng, 20, 20)}
    session = kernelrt.load(
        model(nodes, {add_marker("ids"): ("i8", [add_marker("n")])}, add_marker("y"), constants), device
    )
    session.run({add_marker("ids"): ints(1, 2)})
    tasks = [
        task for program in session.programs for variant in program.list_variants() for task in variant.tasks.tasks
    ]
    assert tasks and not any("PLANTED" in compiler.generate_llvm_ir(task.code.routine) for task in tasks)


def test_load_rejects_stride_that_overflows_addresses():
    pool = node("MaxPool", "x", "y at", kernel_shape=[2, 2], storage_order=1, strides=[2**63 - 1, 2])
    with pytest.raises(kernelrt.ModelError, match="too large"):
        kernelrt.load(model([pool], {"x": ("f4", [1, None, None, 5])}, "y at"))
