"""Results written in place over inputs equal those written to separate buffers."""

import numpy as np
import pytest

import kernelrt
from kernelrt.graph import KernelGraph
from tests.model_builders import assert_same, ints, model, node, normal, run_numpy_reference, to_symbolic_types

OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a.transpose(),
    lambda a, b: a @ b * 0.1,
    lambda a, b: a - b.mean(0, keepdims=True),
    lambda a, b: a.graph.op("Softmax", a),
    lambda a, b: a.graph.op("Concat", *a.graph.op("Split", b, outputs=2, num_outputs=2)[::-1], axis=0),
    lambda a, b: a.graph.op("ScatterND", a, np.arange(20)[::-1, None] // 2, b, reduction="add"),
    lambda a, b: a,
]


@pytest.mark.parametrize("seed", range(32))
def test_run_with_out_aliasing_feeds_matches_numpy_on_random_graphs(seed):
    rng, graph = np.random.default_rng(seed), KernelGraph()
    feeds = {name: normal(rng, 20, 20) for name in "abc"}
    tensors = [graph.input(name, x.dtype, x.shape) for name, x in feeds.items()]
    for _ in range(6):
        tensors.append(rng.choice(OPERATIONS)(*(tensors[index] for index in rng.integers(len(tensors), size=2))))
    for name in ["separate", *map(str.upper, feeds)]:
        graph.output(name, tensors[rng.integers(len(tensors))])
    expected = [x.copy() for x in run_numpy_reference(graph, feeds)]
    results = kernelrt.load(graph).run(feeds, out={name.upper(): array for name, array in feeds.items()})
    assert_same([results["separate"], *feeds.values()], expected)


def test_elementwise_update_compiles_without_copy_task():
    graph = KernelGraph()
    w, x = (graph.input(name, "float32", (40, 40)) for name in "wx")
    graph.output("next", w - 0.1 * x)
    graph.output("y", (x + w).sum(0))
    graph.updates = {"next": "w"}
    (variant,) = kernelrt.load(graph).program.list_variants()
    assert [task.summary for task in variant.tasks.tasks] == ["add reduce-add", "mul sub"]


def test_tensor_scatter_updates_fixed_capacity_cache_in_place():
    rng = np.random.default_rng(0)
    feeds = {"cache": normal(rng, 1, 2, 50, 8), "new": normal(rng, 1, 2, 1, 8), "at": ints(7)}
    nodes = [node("TensorScatter", "cache new at", "present"), node("Attention", "new present present", "y")]
    session = kernelrt.load(model(nodes, to_symbolic_types(feeds, cache=[2], new=[2], at=[]), "y present", opset=24))
    expected = list(session.run(feeds).values())
    assert_same(list(session.run(feeds, out={"present": feeds["cache"]}).values()), expected, 0, 0)
    np.testing.assert_array_equal(feeds["cache"], expected[1])
    out_of_place, in_place = (variant.tasks for variant in session.program.list_variants())
    assert (
        in_place.overwrites_inputs and len(in_place.tasks) == len(out_of_place.tasks) + 1
    )  # The extra task checks the index.


@pytest.mark.parametrize(
    "nodes",
    [
        [node("ScatterElements", "state indices updates", "y", reduction="add")],
        [node("Gather", "updates indices", "picked"), node("Add", "state picked", "y")],
        [node("Neg", "state", "y"), node("Gather", "y indices", "z")],
    ],
)
def test_run_rejected_for_bad_index_leaves_its_state_unchanged(nodes):
    feeds = {"state": np.ones(5000, "f4"), "indices": np.arange(5000), "updates": np.ones(5000, "f4")}
    proto = model(nodes, to_symbolic_types(feeds), " ".join(each.output[0] for each in nodes if each.output[0] in "yz"))
    session, expected = kernelrt.load(proto), run_numpy_reference(proto, feeds)
    with pytest.raises(kernelrt.InputError, match=r"(Gather|Scatter).*index outside"):
        session.run(feeds | {"indices": feeds["indices"] + 1}, out={"y": feeds["state"]})
    assert (feeds["state"] == 1).all()
    assert_same(list(session.run(feeds, out={"y": feeds["state"]}).values()), expected)
