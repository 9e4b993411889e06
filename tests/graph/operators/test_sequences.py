import numpy as np
import pytest
from onnx import TensorProto, helper

import kernelrt
from tests.model_builders import (
    assert_same,
    graph,
    ints,
    model,
    node,
    normal,
    run_kernelrt,
    run_onnxruntime,
    to_symbolic_types,
)

F32 = np.float32
SEQUENCE = helper.make_sequence_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, None))


def add_input(proto, name, declared):
    proto.graph.input.append(helper.make_value_info(name, declared))
    return proto


def test_static_sequence_is_eliminated_by_lowering(rng):
    nodes = [node("SplitToSequence", "x", "s", axis=1, keepdims=0), node("SequenceAt", "s last", "a")]
    nodes += [node("Neg", "a", "b"), node("SequenceInsert", "s b one", "t"), node("SequenceErase", "t", "u")]
    nodes += [node("ConcatFromSequence", "u", "y", axis=-1, new_axis=1), node("SequenceLength", "t", "n")]
    feeds = {"x": normal(rng, 4, 3, 2)}
    proto = model(nodes, to_symbolic_types(feeds, x=[0]), "y n", {"last": -1, "one": 1})
    session = kernelrt.load(proto, host_fallback=False)
    assert_same(list(session.run(feeds).values()), run_onnxruntime(proto, feeds))
    assert len(session.program.list_variants()) == 1


@pytest.mark.parametrize(("length", "keepdims"), [(1, 1), (1, 0), (3, 1)])
def test_split_to_sequence_length_varies_without_recompiling(length, keepdims, rng):
    nodes = [
        node("SplitToSequence", "x length", "s", keepdims=keepdims),
        node("SequenceAt", "s position", "y"),
        node("SequenceLength", "s", "n"),
    ]
    proto = model(nodes, {"x": (F32, ["n", 2])}, "s y n", {"length": length, "position": -1})
    session = kernelrt.load(proto, host_fallback=False)
    for rows in 1, 6, 7:
        feeds = {"x": normal(rng, rows, 2)}
        (slices, *rest), (expected, *expected_rest) = session.run(feeds).values(), run_onnxruntime(proto, feeds)
        assert_same(slices + rest, expected + expected_rest)
        assert not any(np.shares_memory(item, feeds["x"]) for item in slices)
    assert len(session.program.list_variants()) == 1


def test_split_to_sequence_accepts_any_count_of_uneven_lengths(rng):
    inputs = {"x": (F32, [2, "n"]), "lengths": (np.int64, ["count"])}
    session = kernelrt.load(model([node("SplitToSequence", "x lengths", "s", axis=-1)], inputs, "s"))
    x = normal(rng, 2, 2000)
    assert_same(session.run({"x": x, "lengths": ints(3, 0, 1997)})["s"], [x[:, :3], x[:, :0], x[:, 3:]])
    assert_same(session.run({"x": x, "lengths": [1] * 2000})["s"][-2:], [x[:, -2:-1], x[:, -1:]])
    with pytest.raises(kernelrt.InputError, match="add up"):
        session.run({"x": x, "lengths": ints(3)})


def test_single_item_sequence_is_a_list_on_every_run(rng):
    feeds = {"x": normal(rng, 3)}
    session = kernelrt.load(model([node("SequenceConstruct", "x", "s")], feeds, "s"))
    for _ in range(2):
        assert_same(session.run(feeds)["s"], [feeds["x"]])


def test_loop_accumulates_sequence(rng):
    steps = [node("SequenceAt", "rows i", "row"), node("SequenceInsert", "items row zero", "more")]
    body = graph(steps, {"i": np.array(0), "go": np.array(True), "items": (F32, None)}, "go more")
    nodes = [node("SplitToSequence", "x", "rows"), node("SequenceLength", "rows", "n"), node("SequenceEmpty", "", "e")]
    nodes += [node("Loop", "n _ e", "s", body=body), node("ConcatFromSequence", "s", "y", axis=0)]
    feeds = {"x": normal(rng, 40, 2)}
    session = kernelrt.load(model(nodes, to_symbolic_types(feeds), "y", {"zero": 0}))
    assert_same([session.run(feeds)["y"]], [feeds["x"][::-1]])
    assert len(session.program.list_variants()) < 10


def test_sequence_input_is_validated_and_not_aliased(rng):
    nodes = [node("SequenceErase", "s position", "t")]
    proto = add_input(model(nodes, {"position": np.array(0)}, "t s"), "s", SEQUENCE)
    items = [normal(rng, 2), normal(rng, 3)]
    session = kernelrt.load(proto)
    shorter, same = session.run({"s": items, "position": -2}).values()
    assert_same(shorter + same, items[1:] + items)
    assert not any(np.shares_memory(a, b) for a in shorter + same for b in items)
    assert session.placement[0].device == "host"
    for invalid_sequence, message in [
        (items[:1], "position -2 outside"),
        ([ints(1)], r"'s\[0\]' should be float32"),
        (3, "a list"),
    ]:
        with pytest.raises(kernelrt.InputError, match=message):
            session.run({"s": invalid_sequence, "position": -2})
    with pytest.raises(kernelrt.UnsupportedError, match="only the host can run SequenceErase"):
        run_kernelrt(proto, {"s": items, "position": 0}, host_fallback=False)


def test_tensor_operator_rejects_sequence(rng):
    feeds = {"x": normal(rng, 3)}
    with pytest.raises(kernelrt.ModelError, match="takes tensors"):
        kernelrt.load(model([node("SequenceConstruct", "x", "s"), node("Neg", "s", "y")], feeds, "y"))


def test_optional_input_may_be_omitted(rng):
    present, absent = graph([node("OptionalGetElement", "o", "a")], {}, "a"), graph([node("Neg", "x", "b")], {}, "b")
    nodes = [node("OptionalHasElement", "o", "c"), node("If", "c", "y", then_branch=present, else_branch=absent)]
    x, declared = normal(rng, 3), helper.make_optional_type_proto(SEQUENCE.sequence_type.elem_type)
    session = kernelrt.load(add_input(model(nodes, {"x": x}, "y"), "o", declared), host_fallback=False)
    for optional_feeds, expected in [({}, -x), ({"o": x[:2]}, x[:2]), ({"o": None}, -x)]:
        assert_same([session.run({"x": x} | optional_feeds)["y"]], [expected])
    with pytest.raises(kernelrt.InputError, match="optional that is empty"):
        run_kernelrt(add_input(model([node("OptionalGetElement", "o", "y")], {}, "y"), "o", declared), {})
