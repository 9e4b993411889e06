"""The NPU's cost model, against published throughputs and against counts made by hand."""

import functools

import numpy as np
import pytest

import kernelrt
from kernelrt.compiler.stream_assignment import Schedule
from kernelrt.device.npu import NpuOptions
from kernelrt.device.npu.chips import ASCEND_310
from kernelrt.device.npu.cost_model import (
    LAUNCH_SECONDS,
    ROUND_TRIP_SECONDS,
    compute_task_end_times,
    estimate_busy_seconds,
)
from kernelrt.device.npu.operation_counts import Operation, count_operations
from kernelrt.device.npu.precision_modes import apply_precision_mode
from kernelrt.graph import KernelGraph
from kernelrt.graph.lowering.driver import Lowering
from tests.device.networks import build_mobilenet_v1, build_resnet

BATCH_SIZES = (1, 4, 8, 16, 32)

# Images per second on one Ascend 310, from Ascend/ModelZoo-PyTorch. The constants were fitted to these.
PUBLISHED = {
    "resnet18": (functools.partial(build_resnet, [2, 2, 2, 2]), (788, 1103, 1446, 1510, 1375)),
    "resnet34": (functools.partial(build_resnet, [3, 4, 6, 3]), (504, 672, 885, 939, 876)),
    "resnet152": (functools.partial(build_resnet, [3, 8, 36, 3], bottleneck=True), (180, 245, 271, 291, 270)),
    "mobilenet_v1": (build_mobilenet_v1, (954, 1579, 1696, 1680, 1510)),
}


def lower_graph(graph):
    return Lowering.from_graph(graph, graph.inputs, ("y",)).lower_next_segment(None)


def count_graph_operations(graph, *symbols, **options):
    options = NpuOptions(**options)
    return count_operations(lower_graph(apply_precision_mode(graph, options)), symbols, options)


def build_single_node_graph(op_type, shape, weights, **attributes):
    graph = KernelGraph()
    elements = np.random.default_rng(0).normal(size=weights).astype("float32")
    graph.output("y", graph.op(op_type, graph.input("x", "float32", shape), elements, **attributes))
    return graph


@pytest.mark.parametrize("precision", ["allow_fp32_to_fp16", "force_fp16"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_estimated_throughput_is_within_20_percent_of_published(name, precision):
    (build, published), options = PUBLISHED[name], NpuOptions(precision=precision)
    segment = lower_graph(apply_precision_mode(build(), options))
    for batch, expected in zip(BATCH_SIZES, published, strict=True):
        busy = [
            estimate_busy_seconds(each, ASCEND_310) for each in count_operations(segment, [batch, 3, 224, 224], options)
        ]
        seconds = ROUND_TRIP_SECONDS + max(compute_task_end_times([busy], Schedule(("compute",))))
        assert batch / seconds == pytest.approx(expected, rel=0.2)


def test_profile_of_resnet18_is_within_20_percent_of_published():
    build, published = PUBLISHED["resnet18"]
    with kernelrt.load(build(), "npu-310") as session:
        for batch, expected in zip(BATCH_SIZES[:2], published, strict=False):
            profile = kernelrt.debug.profile(session, {"x": np.zeros((batch, 3, 224, 224), "float32")})
            assert batch / profile.device_seconds == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("seed", range(8))
def test_matmul_block_count_includes_padding(seed):
    rows, reduction_size, columns = np.random.default_rng(seed).integers(2, 70, 3).tolist()
    operations = count_graph_operations(
        build_single_node_graph("MatMul", ("rows", reduction_size), (reduction_size, columns)), rows, reduction_size
    )
    assert (
        sum(each.cube_blocks for each in operations) == np.ceil(np.array([rows, reduction_size, columns]) / 16).prod()
    )


@pytest.mark.parametrize(
    ("weights", "group", "blocks_per_tap"),
    [((40, 32, 3, 3), 1, 3 * 2), ((32, 1, 3, 3), 32, 2), ((64, 16, 3, 3), 2, 2 * 2)],
)
def test_conv_block_count_matches_direct_convolution(weights, group, blocks_per_tap):
    operations = count_graph_operations(
        build_single_node_graph("Conv", (2, 32, 12, 12), weights, group=group), 2, 32, 12, 12
    )
    assert sum(each.cube_blocks for each in operations) == 2 * 7 * 9 * blocks_per_tap  # 100 pixels are 7 blocks


def test_matmul_traffic_is_float16_except_feeds_and_results():
    conversion, product = count_graph_operations(build_single_node_graph("MatMul", (20, 64), (64, 48)), 20, 64)
    assert (conversion.dram_bytes, conversion.intermediate_bytes) == (20 * 64 * 4, 32 * 64 * 2)
    assert (product.intermediate_bytes, product.dram_bytes) == (32 * 64 * 2, 64 * 48 * 2 + 20 * 48 * 4)


def test_keep_fp32_matmul_counts_as_vector_work():
    (product,) = count_graph_operations(
        build_single_node_graph("MatMul", (20, 64), (64, 48)), 20, 64, keep_fp32=["MatMul_0"]
    )
    assert product.cube_blocks == 0
    assert product.vector_bytes >= 20 * 64 * 48 * 4


@pytest.mark.parametrize("on_overflow", ["raise", "saturate"])
@pytest.mark.parametrize(("precision", "itemsize"), [("allow_fp32_to_fp16", 4), ("force_fp16", 2)])
def test_rounding_and_overflow_checks_cost_no_vector_bytes(precision, itemsize, on_overflow):
    graph = KernelGraph()
    x = graph.input("x", "float32", (1000,))
    graph.output("y", graph.op("Exp", graph.op("Neg", x)))
    (operation,) = count_graph_operations(graph, 1000, precision=precision, on_overflow=on_overflow)
    assert operation.vector_bytes == 2 * 1000 * itemsize


def test_intermediate_bytes_cost_time_only_above_l2_size():
    fitting, larger = (Operation((), 0, False, 0, size, 0) for size in (8 << 20, 46_000_000))
    assert estimate_busy_seconds(fitting, ASCEND_310) == 0
    assert estimate_busy_seconds(larger, ASCEND_310) == pytest.approx(1e-3)


@pytest.mark.parametrize("seed", range(20))
def test_streams_overlap_only_launch_time(seed):
    rng = np.random.default_rng(seed)
    busy = rng.exponential(LAUNCH_SECONDS, (12, 1))
    events = tuple(tuple(sorted(rng.choice(12, 2, replace=False).tolist())) for _ in range(4))
    seconds = max(compute_task_end_times(busy.tolist(), Schedule(tuple(rng.choice(["a", "b", "c"], 12)), events)))
    assert busy.sum() < seconds < busy.sum() + 12 * LAUNCH_SECONDS


def test_event_delays_launch_of_waiting_task():
    kernels, streams = [[1.0], [2.0]], ("a", "b")
    assert max(compute_task_end_times(kernels, Schedule(streams))) == pytest.approx(3 + LAUNCH_SECONDS, abs=1e-9)
    assert max(compute_task_end_times(kernels, Schedule(streams, ((0, 1),)))) == pytest.approx(
        3 + 2 * LAUNCH_SECONDS, abs=1e-9
    )


def test_integer_depthwise_conv_counts_as_vector_work():
    graph, weights = KernelGraph(), np.arange(8 * 9, dtype="uint8").reshape(8, 1, 3, 3)
    graph.output("y", graph.op("ConvInteger", graph.input("x", "uint8", (1, 8, 6, 6)), weights, group=8))
    operations = count_graph_operations(graph, 1, 8, 6, 6)
    assert not any(each.cube_blocks for each in operations)
    assert sum(each.vector_bytes for each in operations) >= 8 * 16 * 9 * 4
