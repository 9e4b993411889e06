"""Random graphs: compares the optimised native result with the NumPy reference evaluation of the lowered graph.

The graphs consist of broadcasts, views, values with several readers, symbolic sizes, and the patterns that the fusions
match, often slightly perturbed. KERNELRT_TEST_GRAPHS sets the graph count.
"""

import os
import random

import numpy as np
import pytest

import kernelrt
from tests.model_builders import ints, model, node, run_numpy_reference

SIZES = [1, 2, 3, 4, 6, 8, 17, 32, 40]
MAX_ELEMENTS = 60_000


class RandomGraph:
    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.feeds, self.types, self.constants, self.shapes = [], {}, {}, {}, {}
        self.add_input(tuple(self.random.choices(SIZES, k=self.random.randint(1, 4))))
        for _ in range(self.random.randint(3, 12)):
            names = list(self.shapes)
            x = names[-1] if self.random.random() < 0.75 else self.random.choice(names)
            if np.prod(self.shapes[x]) <= MAX_ELEMENTS:
                self.random.choice(NODE_GENERATORS)(self, x, self.shapes[x])
        names = list(self.shapes)
        self.outputs = list(
            dict.fromkeys([names[-1], *self.random.sample(names, self.random.randint(0, min(2, len(names))))])
        )

    def sample_array(self, shape, scale=1):
        return np.asarray(self.rng.standard_normal(shape) * scale, np.float32)

    def add_input(self, shape):
        name = f"x{len(self.feeds)}"
        self.feeds[name], self.shapes[name] = self.sample_array(shape), shape
        self.types[name] = ("f4", [None if self.random.random() < 0.4 else size for size in shape])
        return name

    def add_constant(self, array):
        self.constants[name := f"k{len(self.constants)}"] = array
        return name

    def choose_operand(self, shape, scale=1):
        """Return the name of an earlier value, a new input or a new constant of `shape`."""
        earlier = [name for name, other_shape in self.shapes.items() if other_shape == shape]
        if earlier and scale == 1 and self.random.random() < 0.6:
            return self.random.choice(earlier)
        if scale == 1 and self.random.random() < 0.4:
            return self.add_input(shape)
        return self.add_constant(self.sample_array(shape, scale))

    def choose_broadcastable_operand(self, shape):
        trailing_shape = shape[self.random.choice([0, 0, self.random.randint(0, len(shape))]) :]
        return self.choose_operand(tuple(1 if self.random.random() < 0.25 else size for size in trailing_shape))

    def add_node(self, op_type, inputs, shape=None, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(node(op_type, " ".join(inputs), name, **attributes))
        if shape is not None:
            self.shapes[name] = tuple(map(int, shape))
        return name

    def add_unary(self, x, shape):
        return self.add_node(
            self.random.choice(["Relu", "Tanh", "Neg", "Sigmoid", "Abs", "Erf", "Identity"]), [x], shape
        )

    def add_binary(self, x, shape):
        operands = self.random.sample([x, self.choose_broadcastable_operand(shape)], 2)
        return self.add_node(self.random.choice(["Add", "Sub", "Mul", "Max"]), operands, shape)

    def add_where(self, x, shape):
        condition = self.add_node("Less", [self.add_input(shape[-1:]), self.add_constant(np.float32(0.3))])
        return self.add_node(
            "Where", [condition, *self.random.sample([x, self.choose_broadcastable_operand(shape)], 2)], shape
        )

    def add_expand(self, x, shape):
        target_shape = tuple(self.random.choice([1, 3]) if size == 1 else size for size in (1, *shape)[-5:])
        self.add_node("Expand", [x, self.add_constant(ints(*target_shape))], np.broadcast_shapes(shape, target_shape))

    def add_transpose(self, x, shape):
        order = self.random.sample(range(len(shape)), len(shape))
        if order:
            self.add_node("Transpose", [x], [shape[axis] for axis in order], perm=order)

    def add_reshape(self, x, shape):
        count, new = int(np.prod(shape)), []
        for _ in range(self.random.randint(0, 3)):
            new.append(self.random.choice([d for d in range(1, min(count, 64) + 1) if count % d == 0]))
            count //= new[-1]
        index = self.random.randint(0, len(new))
        self.add_node(
            "Reshape", [x, self.add_constant(ints(*new[:index], -1, *new[index:]))], (*new[:index], count, *new[index:])
        )

    def add_axis_operator(self, x, shape):
        if not shape:
            return
        axis = self.random.randrange(len(shape))

        def resize_axis(size):
            return (*shape[:axis], size, *shape[axis + 1 :])

        match self.random.randrange(4):
            case 0:
                start, step = self.random.randrange(shape[axis]), self.random.choice([1, 1, 2, -1])
                bounds = [self.add_constant(ints(n)) for n in (start, step * 2**60, axis, step)]
                self.add_node("Slice", [x, *bounds], resize_axis(len(range(shape[axis])[start::step])))
            case 1:
                extra = self.random.choice([shape[axis], 1, 5])
                parts = self.random.sample([x, self.choose_operand(resize_axis(extra))], 2)
                self.add_node("Concat", parts, resize_axis(shape[axis] + extra), axis=axis)
            case 2:
                indices = self.rng.integers(-shape[axis], shape[axis], self.random.choice([1, 3, 20]))
                self.add_node("Gather", [x, self.add_constant(indices)], resize_axis(len(indices)), axis=axis)
            case 3:
                self.add_node("Softmax", [x], shape, axis=axis)

    def add_reduction(self, x, shape):
        axes, keepdims = [axis for axis in range(len(shape)) if self.random.random() < 0.4], self.random.random() < 0.7
        if axes:
            kind = self.random.choice(["ReduceMean", "ReduceMax"])
            reduced = np.zeros(shape).sum(tuple(axes), keepdims=keepdims)
            y = self.add_node(kind, [x, self.add_constant(ints(*axes))], reduced.shape, keepdims=int(keepdims))
            if keepdims and self.random.random() < 0.6:
                self.add_node("Sub", [x, self.add_unary(y, reduced.shape)], shape)

    def add_matmul(self, x, shape):
        if shape:
            batch = shape[:-2] if self.random.random() < 0.3 else ()
            weights = (*batch, shape[-1], self.random.choice([*SIZES, 70]))
            self.add_node("MatMul", [x, self.choose_operand(weights, shape[-1] ** -0.5)], (*shape[:-1], weights[-1]))

    def add_conv_or_pool(self, x, shape):
        if len(shape) not in (3, 4):
            return
        size, stride, pad = self.random.choice([1, 3, 3]), self.random.choice([1, 1, 2]), self.random.choice([1, 1, 2])
        rank, groups = len(shape) - 2, self.random.choice([1, 1, shape[1]])
        window = {"kernel_shape": [size] * rank, "strides": [stride] * rank, "pads": [pad * (size > 1)] * 2 * rank}
        spatial_shape = [(n + 2 * window["pads"][0] - size) // stride + 1 for n in shape[2:]]
        if self.random.random() < 0.25:
            self.add_node(self.random.choice(["MaxPool", "AveragePool"]), [x], (*shape[:2], *spatial_shape), **window)
            return
        filters = groups if groups > 1 else self.random.choice(SIZES)
        weights = self.choose_operand((filters, shape[1] // groups, *[size] * rank), (shape[1] * size**rank) ** -0.5)
        y = self.add_node("Conv", [x, weights], (shape[0], filters, *spatial_shape), group=groups, **window)
        if self.random.random() < 0.4:
            statistics = [self.add_constant(np.abs(self.sample_array(filters)) + 0.5) for _ in range(4)]
            self.add_node("BatchNormalization", [y, *statistics], self.shapes[y])

    def add_attention(self, x, shape):
        if len(shape) < 3 or np.prod(shape[:-1]) > 1500:
            return
        keys, features = self.random.choice([*SIZES, 100]), self.random.choice(SIZES)
        score_shape = (*shape[:-1], keys)
        scores = self.add_node("MatMul", [x, self.choose_operand((*shape[:-2], shape[-1], keys))], score_shape)
        scores = self.add_node("Div", [scores, self.add_constant(np.float32(shape[-1]))], score_shape)
        for _ in range(self.random.randint(0, 2)):
            scores = self.random.choice([self.add_binary, self.add_where, self.add_unary])(scores, score_shape)
        weights = self.add_node("Softmax", [scores], score_shape, axis=self.random.choice([-1, -1, -1, -2]))
        if self.random.random() < 0.3:
            fill = self.add_constant(np.float32(self.random.choice([0, 0, 1])))
            weights = self.add_node("Where", [self.add_node("IsNaN", [weights]), fill, weights], score_shape)
        self.add_node("MatMul", [weights, self.choose_operand((*shape[:-2], keys, features))], (*shape[:-1], features))


GENERATOR_WEIGHTS = {
    "add_unary": 2,
    "add_binary": 2,
    "add_where": 1,
    "add_expand": 1,
    "add_transpose": 2,
    "add_reshape": 2,
    "add_axis_operator": 2,
    "add_reduction": 2,
    "add_matmul": 1,
    "add_conv_or_pool": 2,
    "add_attention": 1,
}
NODE_GENERATORS = [getattr(RandomGraph, name) for name, weight in GENERATOR_WEIGHTS.items() for _ in range(weight)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("KERNELRT_TEST_GRAPHS", "120"))))
def test_optimised_random_graph_matches_numpy_reference(seed):
    graph = RandomGraph(seed)
    proto = model(graph.nodes, graph.types, " ".join(graph.outputs), graph.constants)
    actual = kernelrt.load(proto, threads=2).run(graph.feeds)
    for (name, result), expected in zip(actual.items(), run_numpy_reference(proto, graph.feeds), strict=True):
        assert result.shape == expected.shape == graph.shapes[name]
        np.testing.assert_allclose(
            result, expected, atol=1e-4 * max(1, np.abs(expected[np.isfinite(expected)]).max(initial=0))
        )
