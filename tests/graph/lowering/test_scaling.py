"""Wide and deep graphs give the right results, and loading them takes a number of calls linear in their size."""

import cProfile
import itertools
import pickle

import numpy as np
import pytest

import kernelrt
from benchmarks import scaling
from kernelrt import limits
from kernelrt.graph import KernelGraph, sizes
from kernelrt.graph.lowering import driver
from tests.model_builders import (
    assert_same,
    ints,
    model,
    node,
    normal,
    run_kernelrt,
    run_onnxruntime,
    to_symbolic_types,
)

MAX_CALL_RATIO = 5.5
"""The limit for four times as many nodes. Linear work gives 4, n log n about 5, and quadratic work 16."""


def count_calls(function, *arguments):
    with cProfile.Profile() as profile:
        function(*arguments)
    return sum(entry.callcount for entry in profile.getstats())


def count_load_calls(shape, node_count):
    """Return the call count of a load and a run, with the kernels compiled but the size arithmetic caches empty."""
    proto, feeds = scaling.build_model(shape, node_count)
    run_kernelrt(proto, feeds)
    for function in vars(sizes).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()
    return count_calls(run_kernelrt, proto, feeds)


@pytest.mark.parametrize("shape", scaling.SYMBOLIC_SHAPES)
def test_call_count_of_load_is_linear(shape):
    assert count_load_calls(shape, 480) < MAX_CALL_RATIO * count_load_calls(shape, 120)


def create_parts(rng, part_count, axis=0):
    shapes = ([int(rng.integers(0, 4)) if i == axis else 3 for i in range(2)] for _ in range(part_count))
    return {f"x{index}": normal(rng, *shape) for index, shape in enumerate(shapes)}


def declare_parts(feeds, axis=0):
    return to_symbolic_types(feeds, **dict.fromkeys(feeds, (axis,)))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("part_count", [31, 33, 64, 300])
def test_wide_concat_serves_all_sizes_with_one_variant(rng, part_count, axis):
    feeds = create_parts(rng, part_count, axis)
    nodes = [node("Concat", " ".join(feeds), "all", axis=axis), node("Relu", "all", "y"), node("Shape", "y", "shape")]
    session = kernelrt.load(model(nodes, declare_parts(feeds, axis), "y shape"))
    for _ in range(3):
        feeds = create_parts(rng, part_count, axis)
        expected = np.maximum(np.concatenate([*feeds.values()], axis), 0)
        assert_same([*session.run(feeds).values()], [expected, ints(*expected.shape)])
    assert len(session.program.list_variants()) == 1
    assert_same([pickle.loads(pickle.dumps(session)).run(feeds)["y"]], [expected])


def test_wide_concat_stays_correct_under_assumed_equalities(rng):
    """Later nodes equate the total with an input's size and with the reversed sum, and some parts with each other."""
    names = [f"x{index}" for index in range(80)]
    nodes = [node("Concat", " ".join(names), "forward", axis=0), node("Concat", " ".join(names[::-1]), "back", axis=0)]
    nodes += [node("Sum", "forward back other", "total"), node("Transpose", "total", "y")]
    nodes.append(node("Sum", " ".join(names[:50]), "z"))
    session = None
    for row_count in 2, 3:
        feeds = create_parts(rng, 80) | {name: normal(rng, row_count, 3) for name in names[:50]}
        feeds["other"] = normal(rng, sum(map(len, feeds.values())), 3)
        proto = model(nodes, declare_parts(feeds), "y z")
        session = session or kernelrt.load(proto)
        assert_same([*session.run(feeds).values()], run_onnxruntime(proto, feeds))
    with pytest.raises(kernelrt.InputError, match="needs them equal"):
        session.run(feeds | {"other": feeds["other"][1:]})


def test_wide_split_undoes_wide_concat(rng):
    feeds, outputs = create_parts(rng, 100), " ".join(f"y{index}" for index in range(100))
    nodes = [node("Concat", " ".join(feeds), "all", axis=0), node("Neg", "all", "negated")]
    nodes.append(node("Split", "negated lengths", outputs))
    session = kernelrt.load(model(nodes, declare_parts(feeds) | {"lengths": ("i8", [100])}, outputs))
    for _ in range(2):
        feeds = create_parts(rng, 100)
        lengths = ints(*map(len, feeds.values()))
        assert_same([*session.run(feeds | {"lengths": lengths}).values()], [-x for x in feeds.values()])
    with pytest.raises(kernelrt.InputError, match=r"split sizes.* add up to"):
        session.run(feeds | {"lengths": lengths + 1})


@pytest.mark.parametrize("order", [1, -1])
def test_concat_chain_matches_numpy(rng, order):
    feeds = create_parts(rng, 300)
    pairs = ([f"v{i - 1}" if i > 1 else "x0", f"x{i}"][::order] for i in range(1, 300))
    nodes = [node("Concat", " ".join(pair), f"v{i}", axis=0) for i, pair in enumerate(pairs, 1)]
    assert_same(
        run_kernelrt(model(nodes, declare_parts(feeds), "v299"), feeds), [np.concatenate([*feeds.values()][::order])]
    )


def test_long_chain_of_size_equalities_does_not_recurse():
    proto, feeds = scaling.build_model("reversed_inputs", 1200)
    assert_same(run_kernelrt(proto, feeds), [np.full_like(feeds["v0"], 1 - 600)])


def test_sequence_edits_match_a_list(rng):
    """The sequence grows to a tree of three levels, and an earlier version of it is unaffected by later edits."""
    feeds = {f"x{index}": np.array([index], "f4") for index in range(7)}
    expected = [f"x{index % 7}" for index in range(1020)]
    nodes, constants, original, picked = [node("SequenceConstruct", " ".join(expected), "s0")], {}, expected[:], []
    for step in range(300):
        constants[f"p{step}"] = position = rng.integers(-len(expected), len(expected))
        nodes.append(node("SequenceAt", f"s{step} p{step}", f"item{step}"))
        picked.append(expected[position])
        if step % 3 < 2:
            nodes.append(node("SequenceInsert", f"s{step} x{step % 7} p{step}", f"s{step + 1}"))
            expected.insert(position, f"x{step % 7}")
        else:
            nodes.append(node("SequenceErase", f"s{step} p{step}", f"s{step + 1}"))
            del expected[position]
    nodes.append(node("Concat", " ".join(f"item{step}" for step in range(300)), "picked", axis=0))
    nodes += [node("ConcatFromSequence", "s0", "first", axis=0), node("SequenceLength", "s300", "length")]
    last, *others = run_kernelrt(model(nodes, feeds, "s300 picked first length", constants), feeds)
    assert_same(last, [feeds[name] for name in expected])
    joined = [np.concatenate([feeds[name] for name in names]) for names in (picked, original)]
    assert_same(others, [*joined, np.int64(len(expected))])


def test_sequence_erased_to_empty_accepts_an_insert():
    feeds = {"x": np.ones(1, "f4"), "z": np.zeros(2, "f4")}
    nodes = [node("SequenceConstruct", "x " * 70, "s0"), node("SequenceInsert", "s70 z", "y")]
    nodes += [node("SequenceErase", f"s{index}", f"s{index + 1}") for index in range(70)]
    assert_same(run_kernelrt(model(nodes, feeds, "y"), feeds)[0], [feeds["z"]])


def test_sequence_erase_handles_long_sequence_of_strings():
    feeds = {"x": np.array([*map(str, range(100))], object)}
    nodes = [node("SplitToSequence", "x lengths", "s"), node("SequenceErase", "s", "y")]
    (items,) = run_kernelrt(model(nodes, feeds, "y", {"lengths": np.ones(100, "i8")}), feeds)
    assert [item.tolist() for item in items] == [[str(index)] for index in range(99)]


@pytest.mark.parametrize(
    ("op_type", "constants", "attributes"),
    [
        ("Conv", {"w": np.full((1, 1, 3), 0.9, "f4")}, {"strides": [2], "pads": [1, 1]}),
        ("Conv", {"w": np.ones((1, 1, 1), "f4")}, {"strides": [7]}),
        ("MaxPool", {}, {"kernel_shape": [3], "strides": [3], "auto_pad": "SAME_UPPER"}),
        ("MaxPool", {}, {"kernel_shape": [1], "strides": [16]}),
        ("MaxPool", {}, {"kernel_shape": [3], "strides": [2], "pads": [1, 1], "ceil_mode": 1}),
        ("Slice", {"start": ints(0), "stop": ints(2**63 - 1), "axis": ints(2), "step": ints(5)}, {}),
        ("Slice", {"start": ints(-1), "stop": ints(-(2**63)), "axis": ints(2), "step": ints(-(2**40))}, {}),
    ],
)
def test_deep_stack_of_strided_layers_matches_onnxruntime(rng, op_type, constants, attributes):
    nodes = [node(op_type, " ".join([f"v{i}", *constants]), f"v{i + 1}", **attributes) for i in range(70)]
    proto = model(nodes, {"v0": ("f4", [1, 1, "n"])}, "v70", constants)
    session = kernelrt.load(proto)
    for length in 99, 1000:
        feeds = {"v0": normal(rng, 1, 1, length)}
        assert_same([*session.run(feeds).values()], run_onnxruntime(proto, feeds))


def test_strided_slices_between_fused_operators_match_onnxruntime(rng):
    pairs = (
        [node("Slice", f"v{i} start stop axis step", f"s{i}"), node("Sin", f"s{i}", f"v{i + 1}")] for i in range(70)
    )
    constants = {"start": ints(0), "stop": ints(2**63 - 1), "axis": ints(0), "step": ints(3)}
    feeds = {"v0": normal(rng, 100, 5)}
    proto = model([*itertools.chain(*pairs)], to_symbolic_types(feeds), "v70", constants)
    assert_same(run_kernelrt(proto, feeds), run_onnxruntime(proto, feeds))


def build_unique_chain(node_count):
    pairs = ([node("Unique", f"v{i}", f"u{i}"), node("Identity", f"u{i}", f"v{i + 1}")] for i in range(node_count))
    return model([*itertools.chain(*pairs)], {"v0": ("i8", ["n"])}, f"v{node_count}")


def test_chain_past_segment_limit_is_rejected_before_lowering(monkeypatch):
    monkeypatch.setattr(driver, "apply_operator", lambda node, *_: pytest.fail(f"lowered {node.name}"))
    with pytest.raises(kernelrt.UnsupportedError, match=r"over 2000 segments.*'Unique_u1999'"):
        kernelrt.load(build_unique_chain(limits.MAX_SEGMENTS + 100))


def test_segment_bound_rejects_only_what_exceeds_the_limit(monkeypatch):
    monkeypatch.setattr(driver, "MAX_SEGMENTS", 4)
    feeds = {"v0": ints(3, 1, 3)}
    assert_same(run_kernelrt(build_unique_chain(3), feeds), [ints(1, 3)])
    with pytest.raises(kernelrt.UnsupportedError, match="over 4 segments"):
        kernelrt.load(build_unique_chain(4))
    parallel = [node("Unique", "v0", f"u{index}") for index in range(9)]
    outputs = " ".join(each.output[0] for each in parallel)
    assert_same(run_kernelrt(model(parallel, feeds, outputs), feeds), [ints(1, 3)] * 9)


def test_call_count_of_builder_is_linear():
    def build_graph(input_count):
        graph = KernelGraph()
        for index in range(input_count):
            graph.output(f"y{index}", graph.input(f"x{index}", "float32", (2,)))

    assert count_calls(build_graph, 2000) < MAX_CALL_RATIO * count_calls(build_graph, 500)
