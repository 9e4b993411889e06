import itertools

import numpy as np

import kernelrt
from kernelrt.memory import Lifetime, plan_memory
from tests.model_builders import model, node, normal


def test_plan_memory_keeps_live_buffers_disjoint_at_any_sizes(rng):
    for _ in range(150):
        buffer_count = int(rng.integers(0, 30))
        task_ranges = np.sort(rng.integers(0, 25, (buffer_count, 2))).tolist()
        plan = plan_memory([Lifetime(first, last, int(rng.integers(0, 1000))) for first, last in task_ranges])
        for _ in range(3):
            sizes = rng.integers(0, 1000, buffer_count).tolist()
            offsets, total = plan.compute_offsets(sizes, max, 0)
            for task in range(25):
                live_buffers = [i for i, (first, last) in enumerate(task_ranges) if first <= task <= last and sizes[i]]
                ranges = [(0, 0), *sorted((offsets[i], offsets[i] + sizes[i]) for i in live_buffers), (total, total)]
                assert all(end <= start for (_, end), (start, _) in itertools.pairwise(ranges))


def build_resnet50(rng):
    """Return the ResNet-50 architecture with an eighth of the channels."""
    nodes, weights = [], {}

    def add_node(op_type, inputs, **attributes):
        nodes.append(node(op_type, inputs, f"v{len(nodes)}", **attributes))
        return nodes[-1].output[0]

    def add_conv(x, channels, filters, size, stride=1):
        weights[name := f"w{len(weights)}"] = normal(rng, filters, channels, size, size)
        return add_node("Conv", f"{x} {name}", strides=[stride] * 2, pads=[size // 2] * 4)

    x = add_node(
        "MaxPool", add_node("Relu", add_conv("x", 3, 8, 7, 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
    )
    channels = 8
    for width, blocks, first_stride in [(8, 3, 1), (16, 4, 2), (32, 6, 2), (64, 3, 2)]:
        for stride in [first_stride, *[1] * (blocks - 1)]:
            inner = add_node(
                "Relu", add_conv(add_node("Relu", add_conv(x, channels, width, 1)), width, width, 3, stride)
            )
            shortcut = x if channels == 4 * width else add_conv(x, channels, 4 * width, 1, stride)
            x = add_node("Relu", add_node("Add", f"{add_conv(inner, width, 4 * width, 1)} {shortcut}"))
            channels = 4 * width
    return model(nodes, {"x": ("f4", ["n", 3, 224, 224])}, add_node("GlobalAveragePool", x), weights)


def test_resnet_arena_is_within_ten_percent_of_peak_live_bytes(rng):
    (variant,) = kernelrt.load(build_resnet50(rng)).program.list_variants()
    arena = variant.tasks.arena
    total = arena.plan.compute_offsets([lifetime.nbytes for lifetime in arena.lifetimes], max, 0)[1]
    task_indices = range(len(variant.tasks.tasks))
    peak = max(
        sum(lifetime.nbytes for lifetime in arena.lifetimes if lifetime.first <= task <= lifetime.last)
        for task in task_indices
    )
    assert peak <= total <= 1.1 * peak
