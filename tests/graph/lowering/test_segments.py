"""Successive segments share the lowering state, and no variant observes another's changes to it."""

import itertools

import numpy as np
import pytest

import kernelrt
from kernelrt.graph.lowering import driver
from tests.model_builders import assert_same, graph, model, node, run_onnxruntime


def build_if_chain(if_count):
    """Return a chain of `if_count` If nodes, each of which ends a segment.

    The branches of each produce different sizes, and one of them ends another segment.
    """
    nodes = []
    for i in range(if_count):
        unique = graph([node("Unique", f"v{i}", "u"), node("Neg", "u", "z")], {}, "z")
        doubled = graph([node("Concat", f"v{i} v{i}", "z", axis=0)], {}, "z")
        nodes += [node("ReduceMax", f"v{i}", f"top{i}", keepdims=0), node("Less", f"top{i} bound{i}", f"c{i}")]
        nodes.append(node("If", f"c{i}", f"v{i + 1}", then_branch=unique, else_branch=doubled))
    return model(nodes, {"v0": ("f4", ["n"])} | {f"bound{i}": ("f4", []) for i in range(if_count)}, f"v{if_count}")


def create_feeds(bounds, rng):
    x = rng.integers(0, 4, rng.integers(2, 9)).astype("f4")
    return {"v0": x} | {f"bound{i}": np.array(bound, "f4") for i, bound in enumerate(bounds)}


def test_run_matches_onnxruntime_for_all_branch_paths_in_any_order(rng):
    proto, paths = build_if_chain(3), [*itertools.product([-9, 9], repeat=3)] * 2
    session = kernelrt.load(proto)
    for bounds in rng.permutation(paths):
        feeds = create_feeds(bounds, rng)
        assert_same(list(session.run(feeds).values()), run_onnxruntime(proto, feeds))


def test_interrupted_segment_is_lowered_again_by_next_run(rng, monkeypatch):
    proto, feeds = build_if_chain(3), create_feeds([9, -9, 9], rng)
    session, calls, apply = kernelrt.load(proto), itertools.count(1), driver.apply_operator

    def interrupt_third_call(*arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return apply(*arguments)

    monkeypatch.setattr(driver, "apply_operator", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        session.run(feeds)
    assert_same(list(session.run(feeds).values()), run_onnxruntime(proto, feeds))


def test_run_rejects_path_with_too_many_segments(rng, monkeypatch):
    monkeypatch.setattr(driver, "MAX_SEGMENTS", 4)
    session = kernelrt.load(build_if_chain(3))
    assert len(session.run(feeds := create_feeds([-9] * 3, rng))["v3"]) == 8 * len(feeds["v0"])
    with pytest.raises(kernelrt.UnsupportedError, match="over 4 segments"):
        session.run(create_feeds([9] * 3, rng))
