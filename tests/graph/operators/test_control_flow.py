import signal
import time

import numpy as np
import pytest
from onnx import helper

import kernelrt
from tests.model_builders import (
    assert_agrees_with_onnxruntime,
    assert_same,
    graph,
    ints,
    model,
    node,
    normal,
    run_kernelrt,
    run_onnxruntime,
)

F32, TRUE, FALSE = np.float32, np.array(True), np.array(False)
LOOP_INPUTS = {"i": np.array(0), "go": TRUE}


def set_output_types(body, *dtypes):
    """Declare `dtypes` on the outputs of `body`, as onnxruntime requires, and return `body`."""
    for output, dtype in zip(body.output, dtypes, strict=True):
        output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return body


def test_if_runs_branches_with_different_weights_and_shapes(rng):
    x, w, v = normal(rng, 3, 20), normal(rng, 20, 8), normal(rng, 20, 5)
    then, other = graph([node("MatMul", "h w", "a")], {}, "a", {"w": w}), graph([node("MatMul", "h v", "b")], {}, "b")
    nodes = [node("Relu", "x", "h"), node("If", "c", "y", then_branch=then, else_branch=other)]
    session = kernelrt.load(model(nodes, {"c": TRUE, "x": (F32, ["n", 20])}, "y", {"v": v}), host_fallback=False)
    for condition, weights in (TRUE, w), (FALSE, v), (TRUE, w):
        assert_same([session.run({"c": condition, "x": x})["y"]], [np.maximum(x, 0) @ weights])


def build_recurrence_model(w, u):
    """Return a Loop that computes h = tanh(h w u + xs[i]), where `w` is captured and `u` is a body weight."""
    body_nodes = [node("MatMul", "h w", "p"), node("MatMul", "p u", "q"), node("Gather", "xs i", "x")]
    body_nodes += [node("Add", "q x", "s"), node("Tanh", "s", "new")]
    body = graph(body_nodes, LOOP_INPUTS | {"h": (F32, None)}, "go new h", {"u": u})
    inputs = {"n": np.array(0), "h0": (F32, ["b", len(w)]), "xs": (F32, ["t", "b", len(w)])}
    return model([node("Loop", "n _ h0", "last history", body=body)], inputs, "last history", {"w": w})


def test_loop_runs_natively_for_any_trip_count_and_batch(rng):
    w, u = normal(rng, 2, 16, 16) / 4
    session = kernelrt.load(build_recurrence_model(w, u), host_fallback=False)
    for count, batch in (3, 2), (0, 2), (1, 5), (6, 1), (2, 0):
        xs, states = normal(rng, 6, batch, 16), [normal(rng, batch, 16)]
        for x in xs[:count]:
            states.append(np.tanh(states[-1] @ w @ u + x))
        results = session.run({"n": count, "h0": states[0], "xs": xs})
        assert_same(list(results.values()), [states[-1], np.stack(states)[:-1]])
    assert {placement.device for placement in session.placement} == {"cpu:0"}
    assert {"MatMul_p", "Tanh_new"} <= {name for placement in session.placement for name in placement.nodes}


def test_loop_body_treats_captured_constants_as_weights(rng):
    session = kernelrt.load(build_recurrence_model(*normal(rng, 2, 16, 16)))
    session.run({"n": 2, "h0": normal(rng, 1, 16), "xs": normal(rng, 2, 1, 16)})
    assert "MatMul(slot2, weight)" in str(session.program)


def test_loop_carried_value_grows_until_condition_is_false():
    body_nodes = [node("Concat", "a a", "b", axis=0), node("Size", "b", "size"), node("Less", "size limit", "more")]
    body = graph(body_nodes, LOOP_INPUTS | {"a": (F32, [1])}, "more b size")
    feeds = {"start": TRUE, "x": np.ones(1, F32), "limit": np.array(20)}
    session = kernelrt.load(model([node("Loop", "_ start x", "y sizes", body=body)], feeds, "y sizes"))
    assert_same(list(session.run(feeds).values()), [np.ones(32, F32), ints(2, 4, 8, 16, 32)])
    assert_same(list(session.run(feeds | {"start": FALSE}).values()), [np.ones(1, F32), ints()])
    assert len(session.program.list_variants()) <= 5


def test_loop_carried_value_may_change_rank():
    body = graph([node("Unsqueeze", "a zero", "b")], LOOP_INPUTS | {"a": (F32, None)}, "go b", {"zero": ints(0)})
    feeds = {"n": np.array(3), "x": np.ones(2, F32)}
    assert_same(
        run_kernelrt(model([node("Loop", "n _ x", "y", body=body)], feeds, "y"), feeds), [np.ones((1, 1, 1, 2), F32)]
    )


@pytest.mark.parametrize(("inputs", "iteration_count"), [("n _", 1), ("n yes", 1), ("_ yes", 1), ("n no", 0)])
def test_loop_stops_on_body_condition_with_any_inputs(inputs, iteration_count):
    body, feeds = graph([], LOOP_INPUTS, "no i"), {"n": np.array(4)}
    proto = model([node("Loop", inputs, "y", body=body)], feeds, "y", {"yes": TRUE, "no": FALSE})
    assert_same(run_kernelrt(proto, feeds), [np.arange(iteration_count)])


def test_nested_loop_and_if_match_onnxruntime(rng):
    add, halve = graph([node("Add", "b x", "sum")], {}, "sum"), graph([node("Div", "b two", "half")], {}, "half")
    choice = node("If", "early", "c", then_branch=set_output_types(add, F32), else_branch=set_output_types(halve, F32))
    body_nodes = [node("Less", "j one", "early"), choice, node("Identity", "on", "on2")]
    inner = set_output_types(graph(body_nodes, {"j": np.array(0), "on": TRUE, "b": (F32, [3])}, "on2 c"), bool, F32)
    body_nodes = [node("Loop", "i _ a", "d", body=inner), node("Identity", "go", "go2"), node("Neg", "d", "row")]
    outer = set_output_types(graph(body_nodes, LOOP_INPUTS | {"a": (F32, [3])}, "go2 d row"), bool, F32, F32)
    feeds, constants = {"n": np.array(4), "x": normal(rng, 3)}, {"one": 1, "two": F32(2)}
    assert_agrees_with_onnxruntime(model([node("Loop", "n _ x", "y z", body=outer)], feeds, "y z", constants), feeds)


@pytest.mark.parametrize("stop", [1, 2, 3, 10, 11, 700, 5000])
def test_batched_loop_iterations_stop_on_body_condition(rng, stop):
    """The loop carries two values that are swapped, and a weight and a runtime input that are invariant."""
    body_nodes = [
        node("MatMul", "a w", "p"),
        node("Add", "p v", "s"),
        node("Tanh", "s", "new"),
        node("Neg", "a", "old"),
    ]
    body_nodes += [node("Less", "i last", "more"), node("Identity", "w", "w1"), node("Identity", "w1", "w2")]
    body_nodes += [node("Identity", "v", "v1"), node("Identity", "b", "b1"), node("Cast", "i", "row", to=1)]
    body = graph(body_nodes, LOOP_INPUTS | dict.fromkeys("awbv", (F32, None)), "more b1 w2 new v1 row old")
    loop = node("Loop", "n yes a0 w0 b0 v0", "a9 w9 b9 v9 rows olds", body=set_output_types(body, bool, *[F32] * 6))
    feeds = {name: normal(rng, 2, 20) for name in ("a0", "b0", "v0")} | {"n": np.array(3000), "last": np.array(stop)}
    proto = model([loop], feeds, "a9 w9 b9 v9 rows olds", {"yes": TRUE, "w0": normal(rng, 20, 20) / 9})
    feed_copies = {name: array.copy() for name, array in feeds.items()}
    session = kernelrt.load(proto)
    assert_same(list(session.run(feed_copies).values()), run_onnxruntime(proto, feeds))
    assert_same([*feed_copies.values()], [*feeds.values()], rtol=0, atol=0)
    assert "weight" in next(line for line in str(session.program).splitlines() if "MatMul_p" in line)


def test_loop_limits_preallocation_of_large_scan_outputs(monkeypatch):
    body_nodes = [node("Less", "i last", "more"), node("Cast", "i", "f", to=1), node("Expand", "f shape", "row")]
    feeds, constants = {"n": np.array(1000)}, {"last": np.array(4), "shape": ints(3 << 20)}
    session = kernelrt.load(
        model([node("Loop", "n", "y", body=graph(body_nodes, LOOP_INPUTS, "more row"))], feeds, "y", constants)
    )
    memory, shapes = session.program.device_context.memory, []
    allocate = memory.empty
    monkeypatch.setattr(
        memory, "empty", lambda shape, *rest, **options: shapes.append(shape) or allocate(shape, *rest, **options)
    )
    np.testing.assert_array_equal(session.run(feeds)["y"][:, -1], np.arange(5))
    *batches, _result = [shape[0] for shape in shapes if len(shape) == 2]
    assert max(batches) == 2


def test_loop_error_in_late_iteration_names_node(rng):
    session = kernelrt.load(build_recurrence_model(*normal(rng, 2, 16, 16) / 4))
    with pytest.raises(kernelrt.InputError, match="Gather_x"):
        session.run({"n": 50, "h0": normal(rng, 1, 16), "xs": normal(rng, 40, 1, 16)})


def test_reverse_scan_with_invariant_state_matches_numpy(rng):
    body_nodes = [node("Identity", "s", "same"), node("Sub", "s row", "difference")]
    feeds = {"x": normal(rng, 4, 3), "rows": normal(rng, 900, 3)}
    for count, expected in (2, [feeds["x"], feeds["x"] - feeds["rows"][::-1, None]]), (1, [feeds["x"]]):
        body = graph(body_nodes, {"s": feeds["x"], "row": (F32, [3])}, " ".join(["same", "difference"][:count]))
        outputs = " ".join("yz"[:count])
        scan = node("Scan", "x rows", outputs, body=body, num_scan_inputs=1, scan_input_directions=[1])
        assert_same(run_kernelrt(model([scan], feeds, outputs), feeds), expected)


def test_loop_rejects_scan_output_that_changes_shape():
    body, feeds = graph([node("Range", "zero i one", "r")], LOOP_INPUTS, "go r"), {"n": np.array(3)}
    with pytest.raises(kernelrt.InputError, match=r"Loop_y.*same shape"):
        run_kernelrt(model([node("Loop", "n", "y", body=body)], feeds, "y", {"zero": 0, "one": 1}), feeds)


def load_endless_loop():
    body = graph([node("Neg", "a", "b")], LOOP_INPUTS | {"a": (F32, [4])}, "go b")
    feeds = {"n": np.array(2**62), "x": np.ones(4, F32)}
    session = kernelrt.load(model([node("Loop", "n _ x", "y", body=body)], feeds, "y"))
    session.run(feeds | {"n": 1})
    return session, feeds


def test_loop_stops_on_timeout():
    session, feeds = load_endless_loop()
    start = time.monotonic()
    with pytest.raises(TimeoutError):
        session.run(feeds, timeout=0.05)
    assert time.monotonic() - start < 5
    assert_same([session.run(feeds | {"n": 3})["y"]], [-feeds["x"]])


def test_loop_stops_on_keyboard_interrupt():
    session, feeds = load_endless_loop()
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            session.run(feeds)
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
    assert_same([session.run(feeds | {"n": 3})["y"]], [-feeds["x"]])


def build_scan_body():
    body_nodes = [node("Mul", "a b", "p"), node("Sub", "p s", "new"), node("Identity", "s", "old")]
    return set_output_types(graph(body_nodes, dict.fromkeys("sab", (F32, [2, 3])), "new old p"), F32, F32, F32)


@pytest.mark.parametrize("seed", range(6))
def test_scan_with_random_axes_and_directions_matches_onnxruntime(seed):
    rng = np.random.default_rng(seed)
    axes, directions = rng.integers(-3, 3, (2, 2)).tolist(), rng.integers(0, 2, (2, 2)).tolist()
    settings = {"scan_input_axes": axes[0], "scan_input_directions": directions[0]}
    settings |= {"scan_output_axes": axes[1], "scan_output_directions": directions[1]}
    x, y = (np.moveaxis(normal(rng, 4, 2, 3), 0, axis).copy() for axis in axes[0])
    feeds = {"s0": normal(rng, 2, 3), "x": x, "y": y}
    scan = node("Scan", "s0 x y", "last olds products", body=build_scan_body(), num_scan_inputs=2, **settings)
    assert_agrees_with_onnxruntime(model([scan], feeds, "last olds products"), feeds)


def test_scan_of_empty_input_preserves_output_shapes(rng):
    feeds = {"s0": normal(rng, 2, 3), "x": normal(rng, 0, 2, 3)}
    scan = node(
        "Scan", "s0 x x", "last olds products", body=build_scan_body(), num_scan_inputs=2, scan_output_axes=[0, -1]
    )
    expected = [feeds["s0"], normal(rng, 0, 2, 3), normal(rng, 2, 3, 0)]
    assert_same(run_kernelrt(model([scan], feeds, "last olds products"), feeds), expected)


def test_scan_opset_8_applies_per_sequence_lengths(rng):
    feeds = {"n": ints(4, 2, 1), "s0": normal(rng, 3, 2, 3), "x": normal(rng, 3, 4, 2, 3), "y": normal(rng, 3, 4, 2, 3)}
    scan = node("Scan", "n s0 x y", "last olds products", body=build_scan_body(), num_scan_inputs=2, directions=[0, 1])
    proto = model([scan], feeds, "last olds products", opset=8)
    assert_agrees_with_onnxruntime(proto, feeds)
    with pytest.raises(kernelrt.InputError, match="sequence length outside 0 to 4"):
        run_kernelrt(proto, feeds | {"n": ints(5, 1, 1)})
    empty = {name: x[:0] for name, x in feeds.items()}
    assert_same(run_kernelrt(model([scan], empty, "last olds", opset=8), empty), [empty["s0"], empty["x"]])
