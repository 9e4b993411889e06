"""The NPU's layouts and float16, against NumPy's own float16."""

import numpy as np
import pytest

import kernelrt
from kernelrt.device.npu import Npu910, NpuOptions
from kernelrt.runtime import KernelRuntimeManager
from tests.kernel.library.test_convolution import convolve
from tests.model_builders import assert_same, model, node, normal, run_kernelrt, run_onnxruntime, to_symbolic_types


def round_to_float16(x):
    return np.asarray(x).astype("f2").astype("f4")


def run_on_npu(proto, feeds, **options):
    return run_kernelrt(proto, feeds, device="npu", options=NpuOptions(**options))


def assert_within_one_ulp(actual, expected):
    """Allow one float16 ULP, since a sum near a rounding tie may round either way."""
    assert_same(actual, expected, rtol=2**-10, atol=1e-4)
    assert all((a == e).mean() > 0.97 for a, e in zip(actual, expected, strict=True) if a.size > 99)


def store_in_layout(name, x):
    address = KernelRuntimeManager.instance().get("npu").to_device(x, layout=name)
    assert (address.shape, address.layout) == (x.shape, name)
    np.testing.assert_array_equal(address.to_host(), x)
    return address.to_host(raw=True)


def test_to_device_layouts_match_index_formulas(rng):
    x = normal(rng, 19, 21, 3, 5)
    n, c, h, w = np.indices(x.shape)
    np.testing.assert_array_equal(store_in_layout("NC1HWC0", x)[n, c // 16, h, w, c % 16], x)
    fractals = store_in_layout("FRACTAL_Z", x)
    np.testing.assert_array_equal(fractals[((c // 16) * 3 + h) * 5 + w, n // 16, n % 16, c % 16], x)
    matrices = x.transpose(2, 3, 0, 1)
    np.testing.assert_array_equal(store_in_layout("FRACTAL_NZ", matrices)[h, w, c // 16, n // 16, n % 16, c % 16], x)
    assert all(np.count_nonzero(store_in_layout(name, x)) == x.size for name in Npu910.layouts)


@pytest.mark.parametrize(("rows", "reduction_size", "columns"), [(1, 5, 3), (16, 32, 48), (37, 50, 21)])
def test_matmul_rounds_only_operands_and_results(rng, rows, reduction_size, columns):
    x = normal(rng, rows, reduction_size)
    w = normal(rng, reduction_size, columns)
    v = normal(rng, columns, 16)
    bias = normal(rng, columns)
    nodes = [node("MatMul", "x w", "m"), node("Add", "m bias", "a"), node("MatMul", "a v", "y")]
    first = round_to_float16(round_to_float16(x) @ round_to_float16(w))
    for types in {"x": x}, to_symbolic_types({"x": x}, x=[0]):
        m, a, y = run_on_npu(model(nodes, types, "m a y", {"w": w, "v": v, "bias": bias}), {"x": x})
        assert_within_one_ulp([m, a, y], [first, m + bias, round_to_float16(round_to_float16(a) @ round_to_float16(v))])


@pytest.mark.parametrize(("channels", "filters", "group"), [(3, 32, 1), (32, 20, 1), (24, 24, 24)])
def test_conv_matches_float16_reference(rng, channels, filters, group):
    x, w = normal(rng, 2, channels, 7, 9), normal(rng, filters, channels // group, 3, 2)
    geometry = {"strides": [1, 2], "dilations": [1, 1], "pads": [1, 0, 1, 1], "group": group}
    actual = run_on_npu(
        model([node("Conv", "x w", "y", **geometry)], to_symbolic_types({"x": x}, x=[0, 2]), "y", {"w": w}), {"x": x}
    )
    assert_within_one_ulp(actual, [round_to_float16(convolve(round_to_float16(x), round_to_float16(w), **geometry))])


def test_conv_stores_weights_and_activations_in_chip_layouts(rng):
    nodes = [node("Conv", "x w", "a"), node("Relu", "a", "r"), node("Conv", "r v", "y")]
    weights = {"w": normal(rng, 48, 32, 3, 3), "v": normal(rng, 16, 48, 1, 1)}
    (variant,) = kernelrt.load(model(nodes, {"x": ("f4", [1, 32, 8, 8])}, "y", weights), "npu").program.list_variants()
    buffers = {buffer for task in variant.tasks.tasks for buffer, _ in task.step.addresses}
    fp16_shapes = {buffer.value.shape for buffer in buffers if buffer.value.dtype == np.float16}
    assert fp16_shapes == {(1, 2, 8, 8, 16), (2, 3, 3, 3, 16, 16), (1, 3, 6, 6, 16), (3, 1, 1, 1, 16, 16)}
    assert {buffer.value.dtype for buffer in variant.tasks.constants} == {np.dtype("f2")}


def test_padding_causes_no_overflow_error(rng):
    x, w = np.abs(normal(rng, 3, 5)) + 1, np.abs(normal(rng, 5, 5)) + 1
    nodes = [node("MatMul", "x w", "m"), node("Log", "m", "l"), node("MatMul", "l w", "y")]
    for precision in "allow_fp32_to_fp16", "force_fp16":
        assert_same(
            run_on_npu(model(nodes, {"x": x}, "y", {"w": w}), {"x": x}, precision=precision), [np.log(x @ w) @ w], 3e-3
        )


@pytest.mark.parametrize(
    ("precision", "rounds_sum", "rounds_exp"),
    [("allow_fp32_to_fp16", False, False), ("allow_mix_precision", True, False), ("force_fp16", True, True)],
)
def test_precision_mode_selects_rounded_nodes(rng, precision, rounds_sum, rounds_exp):
    feeds, constants = {"x": normal(rng, 20, 16)}, {"w": normal(rng, 16, 16) / 4, "bias": normal(rng, 16)}
    nodes = [node("MatMul", "x w", "m"), node("Add", "m bias", "sum"), node("Exp", "sum", "exp")]
    results = run_on_npu(model(nodes, feeds, "sum exp", constants), feeds, precision=precision)
    assert [np.array_equal(y, round_to_float16(y)) for y in results] == [rounds_sum, rounds_exp]


def test_overflow_names_node_unless_keep_fp32_or_saturate():
    x = np.float32([1, 12, -1])
    proto = model([node("Exp", "x", "big"), node("Sqrt", "x", "root")], {"x": x}, "big")
    session = kernelrt.load(proto, "npu", options=NpuOptions(precision="force_fp16"))
    with pytest.raises(kernelrt.DeviceError, match="the result of node 'Exp_big' overflows float16"):
        session.run({"x": x})
    assert_same([session.run({"x": 0 * x})["big"]], [np.ones(3, "f4")])
    assert_same(run_on_npu(proto, {"x": x}, precision="force_fp16", keep_fp32=["Exp_big"]), [np.exp(x)])
    chip = kernelrt.load(proto, "npu", options=NpuOptions(precision="force_fp16", on_overflow="saturate"))
    big, root = chip.run({"x": x}, fetch=["big", "root"]).values()
    assert (big[1], root[2]) == (65504, 0)


def test_matmul_overflow_names_input_or_result(rng):
    x, w = np.full((2, 100), 300, "f4"), np.full((100, 2), 10, "f4")
    proto = model([node("MatMul", "x w", "y")], {"x": x}, "y", {"w": w})
    with pytest.raises(kernelrt.DeviceError, match="the result of node 'MatMul_y'"):
        run_on_npu(proto, {"x": x})
    with pytest.raises(kernelrt.DeviceError, match="an input of node 'MatMul_y'"):
        run_on_npu(proto, {"x": x * 1000})
    with pytest.raises(kernelrt.DeviceError, match="an input of node 'MatMul_y'"):
        kernelrt.load(model([node("MatMul", "x w", "y")], {"x": x}, "y", {"w": w * 1e4}), "npu")
    assert_same(run_on_npu(proto, {"x": x}, keep_fp32=["MatMul_y"]), [x @ w])


def test_float16_model_saturates_with_must_keep_origin_dtype():
    x = np.float16([60000, 1])
    proto = model([node("Add", "x x", "y")], {"x": x}, "y")
    assert_same(
        run_on_npu(proto, {"x": x}, precision="must_keep_origin_dtype", on_overflow="saturate"),
        [np.float16([65504, 2])],
    )


def test_npu_options_rejects_unknown_precision():
    with pytest.raises(kernelrt.InputError, match="precision is 'fp16', but must be one of allow_fp32_to_fp16"):
        NpuOptions(precision="fp16")


def test_masks_cause_no_overflow_error(rng):
    feeds = {name: normal(rng, 2, 2, 5, 8) for name in "qkv"}
    feeds["mask"] = np.tri(5, k=-1, dtype=bool)  # The first query has no keys.
    attention = model([node("Attention", "q k v mask", "y")], feeds, "y", opset=23)
    assert_same(run_on_npu(attention, feeds), run_kernelrt(attention, feeds), 5e-3, 5e-3)
    mask, x = np.float32([0, np.finfo("f4").min, 0]), normal(rng, 3)
    softmax = model([node("Add", "x mask", "m"), node("Softmax", "m", "y")], {"x": x}, "y", {"mask": mask})
    assert_same(run_on_npu(softmax, {"x": abs(x)}, precision="force_fp16"), run_kernelrt(softmax, {"x": abs(x)}), 5e-3)


def test_matmul_nbits_matches_float16_reference(rng):
    x, quantised, scales = normal(rng, 3, 32), rng.integers(0, 256, (20, 1, 16), "u1"), normal(rng, 20)
    product = node("MatMulNBits", "x quantised scales", "y", domain="com.microsoft", K=32, N=20, bits=4, block_size=32)
    proto = model([product], {"x": x}, "y", {"quantised": quantised, "scales": scales}, domains={"com.microsoft": 1})
    weights = (np.stack([quantised & 15, quantised >> 4], -1).reshape(20, 32) - np.float32(8)) * scales[:, None]
    assert_within_one_ulp(
        run_on_npu(proto, {"x": x}), [round_to_float16(round_to_float16(x) @ round_to_float16(weights).T)]
    )


def test_affine_grid_stays_float32_with_must_keep_origin_dtype(rng):
    feeds = {"theta": normal(rng, 2, 2, 3)}
    proto = model([node("AffineGrid", "theta size", "y")], feeds, "y", {"size": np.int64([2, 1, 7, 9])})
    assert_same(run_on_npu(proto, feeds, precision="must_keep_origin_dtype"), run_kernelrt(proto, feeds), 1e-6, 1e-6)


def test_float16_matmul_uses_cube_with_must_keep_origin_dtype(rng):
    x, w = normal(rng, 20, 32, dtype="f2"), normal(rng, 32, 48, dtype="f2")
    options = NpuOptions(precision="must_keep_origin_dtype")
    session = kernelrt.load(model([node("MatMul", "x w", "y")], {"x": x}, "y", {"w": w}), "npu", options=options)
    assert "float16[2, 2, 16, 16]" in str(session.program)
    assert_within_one_ulp([session.run({"x": x})["y"]], [(round_to_float16(x) @ round_to_float16(w)).astype("f2")])


@pytest.mark.parametrize("group", [1, 8])
def test_integer_convolutions_stay_exact(rng, group):
    x, w = rng.integers(0, 256, (1, 8, 6, 7), "u1"), rng.integers(0, 256, (8, 8 // group, 3, 3), "u1")
    proto = model([node("ConvInteger", "x w", "y", group=group)], {"x": x}, "y", {"w": w})
    for precision in "allow_fp32_to_fp16", "force_fp16":
        assert_same(run_on_npu(proto, {"x": x}, precision=precision), run_onnxruntime(proto, {"x": x}))
