"""Tests of FLOP and byte counts against the standard formulas."""

import numpy as np
import pytest

import kernelrt
from kernelrt.debug import model_workload
from tests.model_builders import model, node, normal, to_symbolic_types

RNG = np.random.default_rng(0)


def count_workload(nodes, feeds, constants=(), **settings):
    return model_workload(
        kernelrt.load(model(nodes, to_symbolic_types(feeds, x=[0]), "y", constants, **settings)), feeds
    )


def test_matmul_workload_matches_formula_for_any_row_count():
    proto = model([node("MatMul", "x w", "y")], {"x": ("float32", ["rows", 40])}, "y", {"w": normal(RNG, 40, 64)})
    session = kernelrt.load(proto)
    for rows in 0, 1, *RNG.integers(2, 300, 4):
        work = model_workload(session, {"x": normal(RNG, rows, 40)})
        assert work.flops == 2 * rows * 40 * 64
        assert work.bytes == (4 * (rows * 40 + 40 * 64 + rows * 64) if rows else 0)


@pytest.mark.parametrize(("op_type", "dtypes"), [("MatMul", ("f", "f")), ("MatMulInteger", ("uint8", "int8"))])
def test_large_matmul_flops_match_definition(op_type, dtypes):
    x, w = (
        RNG.integers(1, 9, shape).astype(dtype) for shape, dtype in zip([(99, 768), (768, 768)], dtypes, strict=True)
    )
    assert count_workload([node(op_type, "x w", "y")], {"x": x}, {"w": w}).flops == pytest.approx(
        2 * 99 * 768**2, rel=0.005
    )


@pytest.mark.parametrize(
    ("channels", "groups", "window", "stride"),
    [(64, 1, 3, 1), (16, 1, 3, 2), (32, 1, 1, 1), (32, 32, 3, 1), (32, 2, 5, 1)],
)
def test_convolution_flops_are_independent_of_algorithm(channels, groups, window, stride):
    x, w = normal(RNG, 2, channels, 28, 28), normal(RNG, channels, channels // groups, window, window)
    conv = node("Conv", "x w", "y", group=groups, strides=[stride] * 2, pads=[window // 2] * 4)
    assert count_workload([conv], {"x": x}, {"w": w}).flops == 2 * (2 * (28 // stride) ** 2) * w.size


def test_attention_flops_cover_two_products_and_softmax():
    feeds = {"x": normal(RNG, 2, 3, 20, 16), "k": normal(RNG, 2, 3, 16, 30), "v": normal(RNG, 2, 3, 30, 32)}
    nodes = [node("MatMul", "x k", "s"), node("Softmax", "s", "p"), node("MatMul", "p v", "y")]
    assert count_workload(nodes, feeds).flops == pytest.approx(2 * 3 * 20 * 30 * (2 * 16 + 5 + 2 * 32), rel=0.001)


def test_lstm_flops_match_its_matrix_products():
    constants = {"w": normal(RNG, 1, 4 * 64, 32), "r": normal(RNG, 1, 4 * 64, 64)}
    work = count_workload([node("LSTM", "x w r", "y", hidden_size=64)], {"x": normal(RNG, 11, 3, 32)}, constants)
    assert work.flops == pytest.approx(2 * 11 * 3 * 4 * 64 * (32 + 64), rel=0.01)


def test_broadcast_operand_is_counted_once_and_copy_has_no_flops():
    x, row = normal(RNG, 50, 20), normal(RNG, 20)
    work = count_workload([node("Add", "x row", "s"), node("Relu", "s", "y")], {"x": x}, {"row": row})
    assert (work.flops, work.bytes) == (2 * x.size, 2 * x.nbytes + row.nbytes)
    work = count_workload([node("Transpose", "x", "t"), node("Cast", "t", "y", to=11)], {"x": x})
    assert (work.flops, work.bytes) == (0, 3 * x.nbytes)


def test_gather_bytes_cover_only_selected_rows():
    work = count_workload([node("Gather", "table x", "y")], {"x": np.arange(5)}, {"table": normal(RNG, 1000, 64)})
    assert 2 * 5 * 64 * 4 <= work.bytes < 3 * 5 * 64 * 4
