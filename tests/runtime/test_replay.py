"""A replayed run gives the same results and errors as the first one."""

import numpy as np
import pytest

import kernelrt
from kernelrt.graph import KernelGraph
from kernelrt.runtime.execution import runner


def build_graph(**outputs):
    graph = KernelGraph()
    x = graph.input("x", "float32", ("rows", 4))
    for name, build_output in outputs.items():
        graph.output(name, build_output(graph, x))
    return graph


def load_flip_and_double():
    """Flipping reads other rows than it writes, so that an undetected overlap changes the result."""
    flip = lambda graph, x: graph.op("Slice", x, np.array([-1]), np.array([-99]), np.array([0]), np.array([-1])) + 1  # noqa: E731
    return kernelrt.load(build_graph(y=flip, z=lambda graph, x: x * 2))


@pytest.fixture
def forbid_slow_path(monkeypatch):
    return lambda: monkeypatch.setattr(runner.Runner, "_run_validated", None)


def test_run_with_out_is_replayed_for_new_arrays_and_sizes(rng, forbid_slow_path):
    session = load_flip_and_double()
    session.run({"x": np.ones((3, 4), "f")})
    forbid_slow_path()
    for rows in 3, 3, 7, 2:
        x, y = rng.normal(size=(rows, 4)).astype("f"), np.empty((rows, 4), "f")
        results = session.run({"x": x}, out={"y": y})
        assert results["y"] is y
        assert list(results) == ["y", "z"]
        np.testing.assert_array_equal(y, x[::-1] + 1)
        np.testing.assert_array_equal(results["z"], x * 2)


def test_in_place_update_is_replayed(forbid_slow_path):
    session, x = kernelrt.load(build_graph(y=lambda graph, x: x + 1)), np.zeros((2, 4), "f")
    session.run({"x": x}, out={"y": x})
    forbid_slow_path()
    session.run({"x": x}, out={"y": x})
    np.testing.assert_array_equal(x, 2)


def test_any_overlap_of_feed_and_out_gives_result_of_separate_arrays(rng):
    session = load_flip_and_double()
    for _ in range(200):
        memory = rng.normal(size=(12, 4)).astype("f")
        x, y = (memory[start : start + 5] for start in rng.integers(0, 8, 2))
        y = x if rng.random() < 0.2 else y
        original = x.copy()
        results = session.run({"x": x}, out={"y": y} if rng.random() < 0.9 else None)
        np.testing.assert_array_equal(results["y"], original[::-1] + 1)
        np.testing.assert_array_equal(results["z"], original * 2)


def create_read_only():
    array = np.zeros((3, 4), "f")
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"y": create_read_only()}, "read-only"),
        ({"y": np.zeros((2, 4), "f")}, r"should be float32\[3, 4\]"),
        ({"y": np.zeros((3, 4), "i")}, r"should be float32\[3, 4\]"),
        ({"y": None}, "but is a NoneType"),
        ({"w": np.zeros((3, 4), "f")}, "does not return"),
        (np.zeros((3, 4), "f"), "out must map"),
    ],
)
def test_replay_rejects_invalid_out(out, message):
    session, feeds = load_flip_and_double(), {"x": np.ones((3, 4), "f")}
    session.run(feeds)
    with pytest.raises(kernelrt.InputError, match=message):
        session.run(feeds, out=out)
    np.testing.assert_array_equal(session.run(feeds)["y"], 2)


def test_replayed_random_numbers_equal_those_of_unreplayed_runs(monkeypatch):
    graph = build_graph(y=lambda graph, x: graph.op("RandomUniformLike", x))
    replayed, feeds = kernelrt.load(graph, seed=3), {"x": np.ones((2, 4), "f")}
    monkeypatch.setenv("KERNELRT_GUARD", "1")
    guarded = kernelrt.load(graph, seed=3)
    actual, expected = ([session.run(feeds)["y"] for _ in range(4)] for session in (replayed, guarded))
    np.testing.assert_array_equal(actual, expected)
    assert len({y.tobytes() for y in actual}) == 4


def test_run_of_two_segments_is_replayed_when_data_changes_sizes(rng, forbid_slow_path):
    session = kernelrt.load(build_graph(y=lambda graph, x: graph.op("NonZero", x)))
    session.run({"x": np.ones((3, 4), "f")})
    forbid_slow_path()
    for rows in rng.integers(1, 9, 20):
        x = rng.integers(0, 2, (rows, 4)).astype("f")
        np.testing.assert_array_equal(session.run({"x": x})["y"], np.nonzero(x))
