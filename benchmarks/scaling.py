"""Checks that loading is linear, from the CPU time and memory of a load and a first run at 2,000 and 20,000 nodes.

    python benchmarks/scaling.py [--nodes 2000] [SHAPE ...]

Each measurement comes from a new process, after a small model of the same shape has compiled the kernels. For a
single wide node, the count is that of its inputs or outputs.
"""

import argparse
import functools
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import kernelrt

MAX_TIME_RATIO = 20
"""The limit on the time ratio for ten times the nodes. Linear work gives about 10, and quadratic work 100."""
WIDTH = 8


def make_node(op_type, inputs, output, **attributes):
    return helper.make_node(op_type, inputs.split(), [output], **attributes)


def chain(count):
    """Return a chain of elementwise nodes, which fuse."""
    return [
        make_node("Abs", f"v{i}", f"v{i + 1}") if i % 2 else make_node("Add", f"v{i} v0", f"v{i + 1}")
        for i in range(count)
    ]


def layers(count):
    """Return a chain of MatMul nodes, each of which has its own weight and becomes a task."""
    return [make_node("MatMul", f"v{i} w{i}", f"v{i + 1}") for i in range(count)]


def transposes(count):
    return [make_node("Transpose" if i % 2 else "Tanh", f"v{i}", f"v{i + 1}") for i in range(count)]


def backwards(count):
    """Return a chain whose nodes are not in topological order."""
    return chain(count)[-2::-1] + chain(count)[-1:]


def skips(count):
    """Return nodes with skip connections, so that half of the tensors are live at once, as in a U-Net or training."""
    half = count // 2
    return layers(half) + [make_node("Add", f"v{half + i} v{half - 1 - i}", f"v{half + i + 1}") for i in range(half)]


def branches(count):
    return [make_node("MatMul", f"v0 w{i}", f"y{i}") for i in range(count)]


def summed(count):
    return [*branches(count), make_node("Sum", " ".join(f"y{i}" for i in range(count)), "total")]


def joined(count):
    return [*branches(count), make_node("Concat", " ".join(f"y{i}" for i in range(count)), "all", axis=1)]


def inputs(count):
    return [make_node("Add", f"v{i} x{i}", f"v{i + 1}") for i in range(count)]


def calls(count):
    return [make_node("Block", f"v{i}", f"v{i + 1}", domain="local") for i in range(count // 2)]


def conditions(count):
    def build_branch(i):
        return helper.make_graph([make_node("Neg", f"v{i}", "z")], "", [], [helper.make_empty_tensor_value_info("z")])

    return [
        make_node("If", "yes", f"v{i + 1}", then_branch=build_branch(i), else_branch=build_branch(i))
        for i in range(count // 3)
    ]


def segments(count):
    """Return a chain in which every twentieth node has a data-dependent size, and so ends a segment."""
    nodes = []
    for i in range(count):
        if i % 20:
            nodes.append(make_node("Abs" if i % 2 else "Neg", f"v{i}", f"v{i + 1}"))
        else:
            nodes.append(make_node("Unique", f"v{i}", f"v{i + 1}", axis=0))
    return nodes


def format_names(prefix, count):
    return " ".join(f"{prefix}{i}" for i in range(count))


def build_concat(count):
    """Concatenate inputs with distinct symbolic row counts, so that the offset of input i is a sum of i symbols."""
    return [make_node("Concat", format_names("x", count), "all", axis=0), make_node("Relu", "all", "y")]


def build_concat_chain(count):
    return [make_node("Concat", f"v{i} x{i}", f"v{i + 1}", axis=0) for i in range(count)]


def build_prepend_chain(count):
    return [make_node("Concat", f"x{i} v{i}", f"v{i + 1}", axis=0) for i in range(count)]


def build_reversed_inputs(count):
    """Add the inputs in reverse order, so that each one's row count is replaced by that of the input before it."""
    copies = [make_node("Neg", f"x{i}", f"n{i}") for i in range(count // 2)]
    return copies + [make_node("Add", f"v{i} n{count // 2 - 1 - i}", f"v{i + 1}") for i in range(count // 2)]


def build_sequence_round_trips(count):
    """Build a sequence in which each item is computed from the item before it, as in an unrolled loop."""
    nodes = [make_node("Constant", "", "last", value_int=-1), make_node("SequenceConstruct", "v0", "s0")]
    for i in range(count // 3):
        nodes += [make_node("SequenceAt", f"s{i} last", f"a{i}"), make_node("Tanh", f"a{i}", f"b{i}")]
        nodes.append(make_node("SequenceInsert", f"s{i} b{i}", f"s{i + 1}"))
    return nodes


def build_sum(count):
    """Sum the inputs, each of which adds the guard that its row count equals that of the first."""
    return [make_node("Sum", format_names("x", count), "y")]


def build_max(count):
    return [make_node("Max", format_names("x", count), "y")]


def build_split(count):
    return [helper.make_node("Split", ["v0"], format_names("y", count).split(), num_outputs=count)]


def build_outputs(count):
    return [make_node("Neg", f"x{i}", f"y{i}") for i in range(count)]


def build_sequence_construct(count):
    return [
        make_node("SequenceConstruct", format_names("x", count), "s"),
        make_node("ConcatFromSequence", "s", "y", axis=0),
    ]


def build_sequence_insert(count):
    inserts = [make_node("SequenceInsert", f"s{i} x{i}", f"s{i + 1}") for i in range(count)]
    return [make_node("SequenceEmpty", "", "s0"), *inserts, make_node("ConcatFromSequence", f"s{count}", "y", axis=1)]


def build_sequence_at(count):
    indices = [make_node("Constant", "", f"i{i}", value_int=i) for i in range(count // 2)]
    reads = [make_node("SequenceAt", f"s i{i}", f"y{i}") for i in range(count // 2)]
    return [make_node("SequenceConstruct", format_names("x", count // 2), "s"), *indices, *reads]


def build_sequence_erase(count):
    erases = [make_node("SequenceErase", f"s{i}", f"s{i + 1}") for i in range(count - 1)]
    construct = make_node("SequenceConstruct", format_names("x", count), "s0")
    return [construct, *erases, make_node("ConcatFromSequence", f"s{count - 1}", "y", axis=0)]


def build_slices(count):
    """Build a chain of Slice nodes, each of which drops the first row of a symbolic axis."""
    bounds = [
        make_node("Constant", "", name, value_ints=[bound]) for name, bound in (("start", 1), ("stop", 2**63 - 1))
    ]
    return [*bounds, *(make_node("Slice", f"v{i} start stop", f"v{i + 1}") for i in range(count))]


def build_pads(count):
    pads = make_node("Constant", "", "pads", value_ints=[1, 0, 0, 0])
    return [pads, *(make_node("Pad", f"v{i} pads", f"v{i + 1}") for i in range(count))]


def build_pools(count, **attributes):
    """Build a chain of strided MaxPool nodes over a symbolic axis."""
    shape = make_node("Constant", "", "shape", value_ints=[1, 1, -1])
    pools = [
        make_node("MaxPool", f"p{i}", f"p{i + 1}", kernel_shape=[3], strides=[2], **attributes) for i in range(count)
    ]
    return [shape, make_node("Reshape", "v0 shape", "p0"), *pools]


SHAPES = {f.__name__: f for f in (chain, layers, transposes, backwards, skips, calls, conditions, segments)}
SHAPES |= {f.__name__: f for f in (branches, summed, joined, inputs)}
SYMBOLIC_SHAPES = {
    "concat": build_concat,
    "concat_chain": build_concat_chain,
    "prepend_chain": build_prepend_chain,
    "reversed_inputs": build_reversed_inputs,
    "sum": build_sum,
    "max": build_max,
    "split": build_split,
    "outputs": build_outputs,
    "sequence_construct": build_sequence_construct,
    "sequence_insert": build_sequence_insert,
    "sequence_at": build_sequence_at,
    "sequence_erase": build_sequence_erase,
    "sequence_round_trips": build_sequence_round_trips,
    "slices": build_slices,
    "pads": build_pads,
    "pools": functools.partial(build_pools, pads=[1, 1]),
    "same_pools": functools.partial(build_pools, auto_pad="SAME_UPPER"),
}
"""The shapes that stress symbolic sizes and sequences."""
SHAPES |= SYMBOLIC_SHAPES


def build_model(shape, count):
    """Return the model's bytes and its feeds. The outputs are the last tensor and every unread one named y*."""
    nodes = SHAPES[shape](count)
    read = dict.fromkeys(name for n in nodes for name in n.input)
    outputs = [name for n in nodes for name in n.output if name[0] == "y" and name not in read] or nodes[-1].output
    input_names = ["v0", *(name for name in read if name[0] == "x")]
    weights = {name: np.eye(WIDTH, dtype="f4") * (1 + i / 2**20) for i, name in enumerate(read) if name[0] == "w"}
    graph = helper.make_graph(
        nodes,
        shape,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", WIDTH]) for name in input_names],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in (weights | {"yes": np.array(True)}).items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    block = helper.make_function(
        "local", "Block", ["a"], ["c"], [make_node("Neg", "a", "b"), make_node("Abs", "b", "c")], opsets
    )
    model = helper.make_model(graph, opset_imports=opsets, functions=[block])
    return model.SerializeToString(), dict.fromkeys(input_names, np.ones((WIDTH, WIDTH), "f4"))


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure_load(shape, count):
    """Return the CPU seconds to load and run a `shape` model of `count` nodes, and the process's peak megabytes."""
    for node_count in 400, count:
        model, feeds = build_model(shape, node_count)
        start = time.process_time()
        kernelrt.load(model, threads=1).run(feeds)
    return time.process_time() - start, get_peak_megabytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help="default: all of " + ", ".join(SHAPES))
    parser.add_argument("--nodes", type=int, default=2000)
    options, ratios = parser.parse_args(), []
    print(f"| Shape | {options.nodes:,} nodes | {10 * options.nodes:,} nodes | Ratio of times |\n|---|---|---|---|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for shape in options.shapes or SHAPES:
            small, large = (pool.submit(measure_load, shape, options.nodes * factor).result() for factor in (1, 10))
            ratios.append(large[0] / small[0])
            cells = (f"{seconds:.2f} s, {megabytes:.0f} MB" for seconds, megabytes in (small, large))
            print(f"| {shape} | {' | '.join(cells)} | {ratios[-1]:.1f} |", flush=True)
    return max(ratios) > MAX_TIME_RATIO


if __name__ == "__main__":
    sys.exit(main())
