"""The streams within a task list: their events, their memory plan, and the checker of both."""

import itertools

import attrs
import numpy as np
import pytest

import kernelrt
from kernelrt.compiler import task_list
from kernelrt.compiler.arena_planning import plan_arena
from kernelrt.compiler.schedule_verifier import check_schedule
from kernelrt.compiler.stream_assignment import schedule_on_streams, schedule_sequentially
from kernelrt.device.npu import NpuOptions
from kernelrt.graph import KernelGraph
from kernelrt.memory.planner import MemoryPlan
from kernelrt.runtime import KernelRuntimeManager
from tests.model_builders import assert_same, ints, normal

SIDE = 8


def get_task_list(session):
    (variant,) = session.program.list_variants()
    return variant.tasks, [task.step for task in variant.tasks.tasks]


def build_inception(rng):
    graph = KernelGraph()

    def add_conv(x, channels, filters, size):
        weight = normal(rng, filters, channels, size, size) / np.float32(size * channels**0.5)
        return graph.op("Relu", graph.op("Conv", x, weight, pads=[size // 2] * 4))

    x = add_conv(graph.input("x", "f4", ("n", 3, 6, 6)), 3, 16, 1)
    for _ in range(2):
        pooled = graph.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
        towers = [
            add_conv(add_conv(x, 16, 4, 1), 4, 4, 3),
            add_conv(add_conv(x, 16, 4, 1), 4, 4, 5),
            add_conv(pooled, 16, 4, 1),
        ]
        x = graph.op("Concat", add_conv(x, 16, 4, 1), *towers, axis=1)
    graph.output("y", x)
    return graph


def build_random_dag(rng):
    """Return a random graph, an input, and the outputs that NumPy computes for it."""
    graph, x = KernelGraph(), normal(rng, 3, SIDE)
    pairs = [(graph.input("x", "f4", ("n", SIDE)), x)]
    for _ in range(24):
        (a, a_array), (b, b_array) = (pairs[i] for i in rng.integers(max(len(pairs) - 7, 0), len(pairs), 2))
        weight = normal(rng, 2 * SIDE, SIDE) / 4
        pairs.append(
            [
                (a @ weight[:SIDE], a_array @ weight[:SIDE]),
                (a - b * 0.5, a_array - b_array * 0.5),
                (graph.op("Tanh", a), np.tanh(a_array)),
                (graph.op("Concat", a, b, axis=1) @ weight, np.hstack([a_array, b_array]) @ weight),
            ][rng.integers(4)]
        )
    for index, (tensor, _) in enumerate(pairs[-5:]):
        graph.output(f"y{index}", tensor)
    return graph, x, [array for _, array in pairs[-5:]]


def find_ancestors(schedule):
    """Return the tasks that precede each task in `schedule`, by brute force and without vector clocks."""
    before = []
    for task, stream in enumerate(schedule.streams):
        direct = {other for other in range(task) if schedule.streams[other] == stream}
        direct |= {recorder for recorder, waiter in schedule.events if waiter == task}
        before.append(direct.union(*(before[other] for other in direct)))
    return before


def has_race(steps, schedule, arena, sizes):
    offsets, before = arena.plan.compute_offsets(sizes, max, 0)[0], find_ancestors(schedule)

    def is_overlapping(a, b):
        if a not in arena.blocks or b not in arena.blocks:
            return a is b
        i, j = arena.blocks[a], arena.blocks[b]
        return offsets[i] < offsets[j] + sizes[j] and offsets[j] < offsets[i] + sizes[i]

    return any(
        is_overlapping(steps[writer].addresses[0][0], buffer)
        for pair in itertools.combinations(range(len(steps)), 2)
        if pair[0] not in before[pair[1]]
        for writer, other in (pair, pair[::-1])
        for buffer, _ in steps[other].addresses
    )


def assert_race_free_and_minimal(steps, schedule, arena, rng):
    check_schedule(steps, schedule, arena)
    for _ in range(3):
        assert not has_race(steps, schedule, arena, rng.integers(1, 1000, len(arena.sizes)).tolist())
    for event in schedule.events:
        reduced = attrs.evolve(schedule, events=tuple(other for other in schedule.events if other != event))
        with pytest.raises(kernelrt.RaceError, match=rf"task {event[1]} \(.* on stream .* task \d+ \(.* on stream"):
            check_schedule(steps, reduced, arena)


def test_check_schedule_requires_every_event_of_inception(rng):
    graph, feeds = build_inception(rng), {"x": normal(rng, 2, 3, 6, 6)}
    session = kernelrt.load(graph, device="npu-310")
    tasks, steps = get_task_list(session)
    assert {"compute", "copy", "branch1", "branch2"} <= set(tasks.schedule.streams)
    assert_race_free_and_minimal(steps, tasks.schedule, tasks.arena, rng)
    assert_same([session.run(feeds)["y"]], [kernelrt.load(graph).run(feeds)["y"]], rtol=5e-3, atol=5e-3)

    lines = [line.split() for line in str(session.program).splitlines()]
    for index, (recorder, waiter) in enumerate(tasks.schedule.events):
        assert [tasks.schedule.streams[recorder], "record", f"e{index}"] in lines
        assert [tasks.schedule.streams[waiter], "wait", f"e{index}"] in lines


@pytest.mark.parametrize("seed", range(8))
def test_check_schedule_requires_every_event_of_random_graph(seed):
    graph, x, expected = build_random_dag(rng := np.random.default_rng(seed))
    session = kernelrt.load(graph, device="npu-310")
    tasks, steps = get_task_list(session)
    assert tasks.schedule.events
    assert_race_free_and_minimal(steps, tasks.schedule, tasks.arena, rng)
    assert_same(list(session.run({"x": x}).values()), expected, rtol=1e-2, atol=1e-2)


def test_check_schedule_matches_brute_force(rng):
    _, steps = get_task_list(kernelrt.load(build_random_dag(rng)[0]))
    arena, race_results = plan_arena(steps, schedule_sequentially(steps)), []
    for _ in range(150):
        streams = tuple(rng.choice(["a", "b", "c"], len(steps)).tolist())
        links = [(task - 1, task) for task in range(1, len(steps)) if streams[task - 1] != streams[task]]
        events = tuple(link for link in links if rng.random() > 0.1)
        schedule = attrs.evolve(schedule_sequentially(steps), streams=streams, events=events)
        try:
            check_schedule(steps, schedule, arena)
            race_results.append(False)
        except kernelrt.RaceError:
            race_results.append(True)
        assert race_results[-1] == has_race(steps, schedule, arena, [lifetime.nbytes for lifetime in arena.lifetimes])
    assert set(race_results) == {False, True}


def test_load_rejects_memory_plan_that_ignores_streams(rng, monkeypatch):
    monkeypatch.setattr(task_list, "plan_arena", lambda steps, _: plan_arena(steps, schedule_sequentially(steps)))
    with pytest.raises(kernelrt.RaceError, match=r"writes bytes that task \d+"):
        kernelrt.load(build_inception(rng), device="npu-310")


def test_check_schedule_rejects_overwriting_live_buffer(rng):
    tasks, steps = get_task_list(kernelrt.load(build_inception(rng)))
    overlapping = attrs.evolve(tasks.arena, plan=MemoryPlan(tasks.arena.plan.order, [[] for _ in tasks.arena.sizes]))
    with pytest.raises(kernelrt.RaceError, match="still needs bytes"):
        check_schedule(steps, tasks.schedule, overlapping)


def test_memory_plan_reuses_bytes_across_streams(rng):
    tasks, _ = get_task_list(kernelrt.load(build_inception(rng), device="npu-310"))
    sizes = [lifetime.nbytes for lifetime in tasks.arena.lifetimes]
    assert tasks.arena.plan.compute_offsets(sizes, max, 0)[1] < 0.6 * sum(sizes)


def test_collective_has_private_stream_and_buffers(rng, monkeypatch):
    graph = KernelGraph()
    x = graph.input("x", "f4", ("n", SIDE))
    for layer in range(6):
        x = graph.op("CumSum", x, ints(1)) if layer == 3 else x @ normal(rng, SIDE, SIDE)
    graph.output("y", x)
    _, steps = get_task_list(kernelrt.load(graph))
    (index,) = [i for i, step in enumerate(steps) if step.work.anchor and "CumSum" in step.origins[0]]
    monkeypatch.setattr(type(steps[index].work.anchor), "stream", "collective", raising=False)
    arena = plan_arena(steps, schedule := schedule_on_streams(steps))
    assert [task for task, stream in enumerate(schedule.streams) if stream == "collective"] == [index]
    assert_race_free_and_minimal(steps, schedule, arena, rng)
    offsets = arena.plan.compute_offsets([1] * len(arena.sizes), max, 0)[0]
    block_offsets = [offsets[block] for block in arena.blocks.values()]
    assert [block_offsets.count(offsets[arena.blocks[buffer]]) for buffer, _ in steps[index].addresses] == [1, 1]
    assert len(set(block_offsets)) < len(block_offsets)


def test_cpu_schedule_has_one_stream(rng):
    session = kernelrt.load(build_inception(rng))
    schedule = get_task_list(session)[0].schedule
    assert (set(schedule.streams), schedule.events) == ({"compute"}, ())
    assert "compute" not in str(session.program)


def test_task_by_task_uses_one_stream_and_matches_bitwise(rng):
    graph, feeds = build_inception(rng), {"x": normal(rng, 2, 3, 6, 6)}
    session = kernelrt.load(graph, device="npu-310", options=NpuOptions(task_by_task=True))
    schedule = get_task_list(session)[0].schedule
    assert (set(schedule.streams), schedule.events) == ({"compute"}, ())
    expected = kernelrt.load(graph, device="npu-310").run(feeds)["y"]
    for _ in range(3):
        np.testing.assert_array_equal(session.run(feeds)["y"], expected)


def test_task_by_task_raises_at_launch_and_names_task(rng):
    graph, table = KernelGraph(), rng.integers(-3, 4, (SIDE, SIDE)).astype("f4")
    product = graph.input("x", "f4", (SIDE, SIDE)) @ table
    graph.output("y", graph.op("Gather", product, graph.input("rows", "i8", ("n",))))
    runtime = KernelRuntimeManager.instance().get("npu-310")
    runtime.load_task(program := runtime.gen_task(graph, NpuOptions(task_by_task=True)))
    (index,) = [i for i, task in enumerate(program.list_variants()[0].tasks.tasks) if "gather" in task.summary]
    with pytest.raises(kernelrt.InputError, match=rf"index outside its tensor\nin task {index} .*gather"):
        runtime.run_task(program, {"x": table, "rows": ints(SIDE)})
    y = runtime.run_task(program, {"x": table, "rows": ints(2)})["y"]
    np.testing.assert_array_equal(y.storage, (table @ table)[[2]])  # No synchronisation is needed.
