"""The IPU device: tile memory checks, out-of-memory errors and supersteps."""

import re

import numpy as np
import pytest

import kernelrt
from kernelrt.device.ipu import IpuGc200, IpuOptions, chips
from kernelrt.device.ipu.footprint import TileMapper
from kernelrt.graph import KernelGraph
from kernelrt.graph.lowering.driver import Lowering
from tests.device.networks import build_matmul_chain, build_perceptron, build_resnet
from tests.model_builders import normal

FP16 = IpuOptions(enable_fp16=True)


@pytest.fixture
def chip():
    device = IpuGc200("ipu-gc200")
    device.init()
    return device


def map_to_tiles(graph, *symbols, fp16=False):
    segment = Lowering.from_graph(graph, graph.inputs, ("y",)).lower_next_segment(None)
    return TileMapper(segment).map_sizes(symbols or [size for spec in graph.inputs for size in spec.shape], fp16)


def get_out_of_memory_message(chip, graph, options=None):
    with pytest.raises(kernelrt.OutOfMemoryError) as caught:
        chip.gen_task(graph, options)
    return str(caught.value)


def build_outer_product_graph(rows="batch"):
    """Build a graph with an intermediate tensor of 16 MiB for each row."""
    graph = KernelGraph()
    x = graph.input("x", "float32", (rows, 2048, 1))
    graph.output("y", graph.op("Tanh", x @ x.transpose(0, 2, 1)) @ x)
    return graph


def test_devices_lists_ipu_name_and_memory():
    assert kernelrt.get_device("IPU").name == "ipu-gc200:0"
    assert {each.memory for each in kernelrt.devices() if each.kind.startswith("ipu")} == {1472 * 624 * 1024}


def test_run_matches_cpu_bitwise_at_every_size():
    graph, rng = build_perceptron(np.random.default_rng(0), 7, 33, 5), np.random.default_rng(1)
    cpu, ipu = kernelrt.load(graph), kernelrt.load(graph, "ipu")
    for rows in 3, 0, 1, 300, 3:
        feeds = {"x": normal(rng, rows, 7)}
        np.testing.assert_array_equal(ipu.run(feeds)["y"], cpu.run(feeds)["y"], strict=True)


def test_tile_mapping_counts_every_weight_byte():
    weights = map_to_tiles(build_matmul_chain(3, 1000, 2)).peak.tile_bytes["weights"]
    assert weights.shape == (1472,)
    assert 3 * 4e6 <= weights.sum() <= 3 * 4e6 * 1.001


@pytest.mark.parametrize("seed", range(5))
def test_upper_bound_is_at_least_peak(seed):
    rng = np.random.default_rng(seed)
    graph = build_perceptron(rng, *(widths := rng.integers(1, 300, 5).tolist()))
    mapping = map_to_tiles(graph, int(rng.integers(1, 9000)), widths[0], fp16=bool(seed % 2))
    assert mapping.peak.nbytes == sum(mapping.peak.tile_bytes.values()).max() <= mapping.upper_bound


def test_gen_task_rejects_tile_overflow_although_total_fits(chip):
    graph = build_matmul_chain(13, 4096, 1)
    assert 0.95 * chips.CHIP_BYTES > 13 * 4096 * 4096 * 4
    assert map_to_tiles(graph).can_fit(chips.TILE_BYTES)
    assert "tile" in get_out_of_memory_message(chip, build_matmul_chain(13, 4096, 1024))


def test_out_of_memory_error_lists_peak_tile_and_sufficient_fixes(chip):
    text = get_out_of_memory_message(chip, build_matmul_chain(20, 4096, 4))
    assert re.search(r"tile \d+, the fullest, needs 9\d\d\.?\d* KiB of its 624 KiB", text)
    assert "weights: float32[4096, 4096] of node 'MatMul_" in text
    assert "fp16" in text and "2 chips" in text and "micro-batch" not in text
    assert map_to_tiles(build_matmul_chain(20, 4096, 4), fp16=True).can_fit(chips.TILE_BYTES)
    text = get_out_of_memory_message(chip, build_matmul_chain(36, 4096, 4))
    assert "fp16" not in text and "3 chips" in text
    assert "2 chips" in get_out_of_memory_message(chip, build_matmul_chain(26, 4096, 4))
    assert "Neither" in get_out_of_memory_message(chip, build_matmul_chain(1, 30000, 1))


def test_tile_mapping_counts_two_bytes_per_float16_weight():
    mapping = map_to_tiles(build_matmul_chain(20, 4096, 4, "float16"))
    assert mapping.peak.tile_bytes["weights"].sum() == pytest.approx(20 * 4096 * 4096 * 2, rel=1e-3)


def test_tile_mapping_counts_tied_weight_once():
    graph = KernelGraph()
    table = graph.constant(normal(np.random.default_rng(0), 2000, 64))
    graph.output("y", graph.op("Gather", table, graph.input("x", "int64", (5,))) @ table.transpose())
    assert map_to_tiles(graph).peak.tile_bytes["weights"].sum() == pytest.approx(2000 * 64 * 4, rel=0.01)


def test_run_checks_each_size_and_suggests_max_batch_size(chip):
    session = kernelrt.load(build_outer_product_graph(), chip)
    small = {"x": np.full((1, 2048, 1), 3, np.float32)}
    for _ in range(2):
        np.testing.assert_allclose(session.run(small)["y"], 3 * 2048, rtol=1e-5)
        with pytest.raises(kernelrt.OutOfMemoryError, match="activations") as caught:
            session.run({"x": np.zeros((100, 2048, 1), np.float32)})
    rows = int(re.search(r"(\d+) of these 100 rows would fit", str(caught.value))[1])
    assert [
        map_to_tiles(build_outer_product_graph(), n, 2048, 1).can_fit(chips.TILE_BYTES) for n in (rows, rows + 1)
    ] == [True, False]
    assert (
        abs(
            int(re.search(r"about (\d+) rows", get_out_of_memory_message(chip, build_outer_product_graph(100)))[1])
            - rows
        )
        <= 1
    )


def test_gen_task_counts_other_allocations_until_freed(chip):
    allocation = chip.pinned([800 << 20], "uint8")
    assert "other programs and tensors" in (text := get_out_of_memory_message(chip, build_matmul_chain(2, 4096, 1)))
    assert "alone, the model fits" in text
    del allocation
    assert "product" in str(chip.gen_task(build_matmul_chain(2, 4096, 1)))


def test_host_results_use_no_tile_memory(chip):
    session = kernelrt.load(build_perceptron(np.random.default_rng(0), 8, 512), chip)
    free = chip.memory_info()[0]
    results = [session.run({"x": np.ones((64, 8), np.float32)}) for _ in range(3)]
    assert results and chip.memory_info()[0] == free < chips.CHIP_BYTES
    session.close()
    assert chip.memory_info()[0] == chips.CHIP_BYTES


def test_resnet50_fits_in_fp16():
    peak = map_to_tiles(build_resnet([3, 4, 6, 3], bottleneck=True), 16, 3, 224, 224, fp16=True).peak
    assert peak.nbytes < chips.TILE_BYTES
    assert peak.tile_bytes["weights"].sum() == pytest.approx(25.5e6 * 2, rel=0.02)


def test_fp16_rounds_the_operands_and_the_result_of_a_product():
    graph, rng = KernelGraph(), np.random.default_rng(0)
    w, x = normal(rng, 1, 70), normal(rng, 9, 1)
    graph.output("y", graph.input("x", "float32", ("n", 1)) @ w)
    session = kernelrt.load(graph, "ipu", options=FP16)
    expected = (x.astype("float16") * w.astype("float16")).astype("float32")
    np.testing.assert_array_equal(session.run({"x": x})["y"], expected, strict=True)
    with pytest.raises(kernelrt.DeviceError, match="'MatMul_0' overflows float16"):
        session.run({"x": x * 1e5})


def test_estimate_and_listing_match_peak_rate():
    graph, x = build_matmul_chain(1, 1024, "batch"), np.zeros((2048, 1024), np.float32)
    seconds = {}
    for device, options in ("ipu", None), ("ipu-bow", None), ("ipu", FP16):
        session = kernelrt.load(graph, device, options=options)
        seconds[device, options] = kernelrt.debug.profile(session, {"x": x}).device_seconds
    ideal_seconds = 2048 * 1024 * 1024 / (1472 * 16 * 1.325e9)
    assert ideal_seconds < seconds["ipu", None] < 2.5 * ideal_seconds
    assert ideal_seconds / 4 < seconds["ipu", FP16] < seconds["ipu", None]
    assert seconds["ipu-bow", None] == pytest.approx(seconds["ipu", None] * 1.325 / 1.85)
    cycles = re.findall(r"(exchange|compute) +(\d+) cycles", str(session.program))
    assert [kind for kind, _ in cycles] == ["exchange", "compute"]
    assert sum(int(count) for _, count in cycles) == round(seconds["ipu", FP16] * 1.325e9)


def test_load_rejects_data_dependent_shapes():
    graph = KernelGraph()
    graph.output("y", graph.op("NonZero", graph.input("x", "float32", (4,)) - 1))
    with pytest.raises(kernelrt.UnsupportedError, match="depends on the data"):
        kernelrt.load(graph, "ipu")
    result = kernelrt.load(graph, ["ipu", "cpu"]).run({"x": np.float32([1, 2, 1, 0])})
    assert result["y"].tolist() == [[1, 3]]
