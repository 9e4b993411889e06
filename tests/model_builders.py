"""Builds small ONNX models, and computes reference outputs for them without kernelrt's kernels."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import kernelrt
from kernelrt.graph import KernelGraph
from kernelrt.graph import primitives as P
from kernelrt.graph.core import constant_folding
from kernelrt.graph.core.value import sort_topologically
from kernelrt.graph.lowering.driver import Lowering
from kernelrt.graph.sizes import Interpreter


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def node(op_type, inputs, outputs, **attributes):
    """Return a node. `inputs` and `outputs` are space-separated names, and "_" is an omitted input."""
    names = ["" if name == "_" else name for name in inputs.split()]
    return helper.make_node(op_type, names, outputs.split(), name=f"{op_type}_{outputs.split()[0]}", **attributes)


def graph(nodes, inputs, outputs, constants=(), name="main"):
    """Return a graph with untyped `outputs`.

    `inputs` maps each name to an example array, or to (dtype, shape) where a size may be a symbol's name.
    """

    def declare_input(name, example):
        dtype, shape = example if isinstance(example, tuple) else (example.dtype, example.shape)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    weights = [numpy_helper.from_array(np.asarray(array), name) for name, array in dict(constants).items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs.split()]
    return helper.make_graph(nodes, name, [declare_input(*item) for item in inputs.items()], results, weights)


def model(nodes, inputs, outputs, constants=(), opset=21, domains=()):
    opsets = [helper.make_opsetid(*entry) for entry in {"": opset, **dict(domains)}.items()]
    return helper.make_model(graph(nodes, inputs, outputs, constants), ir_version=10, opset_imports=opsets)


def to_symbolic_types(feeds, **axes):
    """Return the (dtype, shape) of each of `feeds`, with all sizes symbolic or only the `axes` listed for it."""
    return {
        name: (x.dtype, [f"{name}{i}" if i in axes.get(name, range(x.ndim)) else n for i, n in enumerate(x.shape)])
        for name, x in feeds.items()
    }


def run_kernelrt(proto, feeds, **settings):
    return list(kernelrt.load(proto, **settings).run(feeds).values())


def run_onnxruntime(proto, feeds):
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def run_numpy_reference(source, feeds):
    """Evaluate the single-segment model `source` with each primitive's NumPy implementation, before any pass."""
    user_graph = source if isinstance(source, KernelGraph) else KernelGraph.from_onnx(source)
    input_specs = [spec for spec in user_graph.inputs if spec.name in feeds]
    arrays = [feeds[spec.name] for spec in input_specs]
    segment = Lowering.from_graph(
        user_graph, input_specs, tuple(spec.name for spec in user_graph.outputs)
    ).lower_next_segment(dict(enumerate(arrays)))
    roots = [segment.outputs[slot] for slot in segment.results.values()]
    input_values = {
        value: arrays[value.op.slot] for value in sort_topologically(roots) if isinstance(value.op, P.Input)
    }
    hints = segment.scope.assumptions.hints
    return constant_folding.evaluate(roots, input_values, Interpreter(lambda symbol: hints[symbol.index]))


def assert_same(actual, expected, rtol=1e-4, atol=1e-5):
    """Compare two lists of arrays: shapes, dtypes and integers exactly, and floats within `rtol` and `atol`."""
    assert [(a.dtype, a.shape) for a in actual] == [(e.dtype, e.shape) for e in map(np.asarray, expected)]
    for a, e in zip(actual, expected, strict=True):
        if "float" in a.dtype.name:
            np.testing.assert_allclose(a.astype(float), np.asarray(e).astype(float), rtol, atol)
        else:
            np.testing.assert_array_equal(a, e)


def assert_agrees_with_onnxruntime(proto, feeds, **tolerances):
    assert_same(run_kernelrt(proto, feeds), run_onnxruntime(proto, feeds), **tolerances)


def list_task_summaries(session):
    """Return the summary of each task of `session`, such as "PanelMatMul add max"."""
    return [task.summary for variant in session.program.list_variants() for task in variant.tasks.tasks]
