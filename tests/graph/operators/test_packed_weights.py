import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import kernelrt
from kernelrt.graph.operators.gguf import FORMATS
from tests.graph.operators.test_attention import build_microsoft_model
from tests.kernel.library.test_int8_matmul import create_quantised_values, every_target  # noqa: F401
from tests.model_builders import (
    assert_agrees_with_onnxruntime,
    assert_same,
    list_task_summaries,
    model,
    node,
    normal,
    run_kernelrt,
    run_numpy_reference,
    run_onnxruntime,
)


def build_packed_layer(rng, reduction_size, columns, bits, block, inputs, dtype="f4"):
    blocks = -(-reduction_size // block)
    weights = {
        "b": create_quantised_values(rng, "u1", columns, blocks, block * bits // 8),
        "bias": normal(rng, columns, dtype=dtype),
    }
    weights["s"] = normal(rng, columns, blocks, dtype=dtype) / 2 ** (bits + 3)
    weights["z"] = create_quantised_values(rng, "u1", columns, -(-blocks * bits // 8))
    weights["real_z"] = rng.uniform(0, 2**bits, (columns, blocks)).astype(dtype)
    weights["g"] = rng.permutation(np.arange(reduction_size) // block).astype("i4")
    attributes = {"K": reduction_size, "N": columns, "bits": bits, "block_size": block}
    return build_microsoft_model(
        "MatMulNBits", inputs, "y", {"a": normal(rng, 1, 1, reduction_size, dtype=dtype)}, weights, **attributes
    )


def check_row_counts(rng, proto, reduction_size, counts):
    session = kernelrt.load(proto)
    for rows in counts:
        feeds = {"a": normal(rng, 1, rows, reduction_size)}
        assert_same(list(session.run(feeds).values()), run_onnxruntime(proto, feeds), atol=5e-5)
    assert_same(run_numpy_reference(proto, feeds), run_onnxruntime(proto, feeds), atol=5e-5)
    return session


@pytest.mark.usefixtures("every_target")
def test_four_bit_matmul_is_one_task_at_every_row_count(rng):
    session = check_row_counts(rng, build_packed_layer(rng, 2080, 70, 4, 32, "a b s z _ bias"), 2080, [*range(9), 200])
    assert list_task_summaries(session) == ["PanelPackedMatMul add"]


@pytest.mark.parametrize(
    ("reduction_size", "columns", "bits", "block", "inputs"),
    [
        (100, 1, 4, 16, "a b s"),
        (128, 130, 4, 128, "a b s real_z"),
        (96, 33, 4, 32, "a b s real_z g"),
        (150, 64, 8, 64, "a b s z"),
        (80, 20, 2, 16, "a b s z"),
        (64, 20, 2, 32, "a b s"),
    ],
)
def test_matmul_nbits_widths_blocks_and_zero_points_match_onnxruntime(
    rng, reduction_size, columns, bits, block, inputs
):
    check_row_counts(
        rng, build_packed_layer(rng, reduction_size, columns, bits, block, inputs), reduction_size, [1, 3, 11]
    )


def test_matmul_nbits_applies_group_indices_to_packed_zero_points(rng):
    """The reference is NumPy, because onnxruntime ignores packed zero points when there are group indices."""
    proto = build_packed_layer(rng, 128, 9, 4, 32, "a b s z g")
    weights_by_name = {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    q, z = (
        np.stack([weights_by_name[name] & 15, weights_by_name[name] >> 4], -1).reshape(9, -1).astype("f4")
        for name in "bz"
    )
    a = normal(rng, 1, 3, 128)
    assert_same(
        run_kernelrt(proto, {"a": a}),
        [a @ ((q - z[:, weights_by_name["g"]]) * weights_by_name["s"][:, weights_by_name["g"]]).T],
    )


@pytest.mark.parametrize(("reduction_size", "columns", "quant_type"), [(64, 20, 0), (37, 11, 1)])
def test_matmul_bnb4_with_blocks_across_rows_matches_onnxruntime(rng, reduction_size, columns, quant_type):
    weights = {
        "b": create_quantised_values(rng, "u1", -(-reduction_size * columns // 2)),
        "s": normal(rng, -(-reduction_size * columns // 32)),
    }
    attributes = {"K": reduction_size, "N": columns, "block_size": 32, "quant_type": quant_type}
    proto = build_microsoft_model(
        "MatMulBnb4", "a b s", "y", {"a": normal(rng, 1, 1, reduction_size)}, weights, **attributes
    )
    assert len(list_task_summaries(check_row_counts(rng, proto, reduction_size, [1, 9]))) == 1


def test_float16_matmul_nbits_matches_onnxruntime(rng):
    proto = build_packed_layer(rng, 64, 20, 4, 32, "a b s z _ bias", "f2")
    assert_agrees_with_onnxruntime(proto, {"a": normal(rng, 2, 3, 64, dtype="f2")}, atol=4e-3)


def test_matmul_nbits_rejects_weights_of_wrong_size(rng):
    proto = build_packed_layer(rng, 64, 20, 4, 32, "a b s")
    next(attribute for attribute in proto.graph.node[0].attribute if attribute.name == "N").i = 21
    with pytest.raises(kernelrt.ModelError, match="element counts differ"):
        run_kernelrt(proto, {"a": normal(rng, 1, 1, 64)})


@pytest.mark.parametrize("inputs", ["t i s", "t i s z"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_block_quantized_of_packed_bytes_matches_onnxruntime(rng, bits, inputs):
    table = {
        "t": create_quantised_values(rng, "u1", 9, 6 * bits),
        "s": normal(rng, 9, 3),
        "z": create_quantised_values(rng, "u1", 9, -(-3 * bits // 8)),
    }
    feeds = {"i": rng.integers(-9, 9, (2, 5))}
    proto = build_microsoft_model("GatherBlockQuantized", inputs, "y", feeds, table, bits=bits, block_size=16)
    assert_agrees_with_onnxruntime(proto, feeds)
    assert not run_kernelrt(proto, {"i": np.array([[9, -10]])})[0].any()


@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 1), (1, 0), (1, 1)])
def test_gather_block_quantized_of_int4_matches_onnxruntime(rng, gather_axis, quantize_axis):
    shape = (3, 40) if quantize_axis == 0 else (40, 3)
    table = {name: rng.integers(-8, 8, size).astype(ml_dtypes.int4) for name, size in [("t", (40, 40)), ("z", shape)]}
    feeds, axes = {"i": rng.integers(-40, 40, (2, 5))}, {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    table["s"] = normal(rng, *shape)
    proto = build_microsoft_model("GatherBlockQuantized", "t i s z", "y", feeds, table, block_size=16, **axes)
    assert_agrees_with_onnxruntime(proto, feeds)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FORMATS)
def test_gguf_formats_match_reference(rng, name):
    elements, size, _ = FORMATS[name]
    feeds = {"x": create_quantised_values(rng, "u1", 120 * size)}
    layer = node("DequantizePacked", "x", "y", format=f"gguf:{name}", shape=[60, 2 * elements])
    proto = model([layer], feeds, "y", opset=29)
    assert_same(run_kernelrt(proto, feeds), ReferenceEvaluator(proto).run(None, feeds), rtol=0, atol=0)
