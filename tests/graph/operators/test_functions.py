"""Model-local functions, ONNX's standard function bodies, and the rejection of unsupported operators."""

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, helper

import kernelrt
from kernelrt.graph import KernelGraph
from kernelrt.graph.model import function_bodies
from kernelrt.graph.operators import registry
from tests.model_builders import (
    assert_agrees_with_onnxruntime,
    assert_same,
    graph,
    model,
    node,
    normal,
    run_kernelrt,
    to_symbolic_types,
)

X = np.array([-2, -1, 3], np.float32)


def create_function(name, inputs, outputs, nodes, **settings):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs.split(), outputs.split(), nodes, opsets, **settings)


def add_attribute_reference(message, name, to):
    message.attribute.append(AttributeProto(name=name, ref_attr_name=to, type=AttributeProto.FLOAT))
    return message


def build_model_with_functions(nodes, outputs, *functions, inputs=None):
    proto = model(nodes, inputs or {"x": X}, outputs, domains={"local": 1})
    proto.functions.extend(functions)
    return proto


def compute_leaky_relu(slope):
    return np.where(X < 0, slope * X, X)


def test_attributes_pass_through_nested_functions_or_take_defaults():
    inner = create_function(
        "Inner",
        "x",
        "y",
        [add_attribute_reference(node("LeakyRelu", "x", "y"), "alpha", "slope")],
        attributes=["slope"],
    )
    forward = add_attribute_reference(node("Inner", "x", "y", domain="local"), "slope", "amount")
    outer = create_function("Outer", "x", "y", [forward], attribute_protos=[helper.make_attribute("amount", 0.25)])
    calls = [("Outer", "a", {"amount": 0.5}), ("Outer", "b", {}), ("Inner", "c", {})]
    proto = build_model_with_functions(
        [node(f, "x", y, domain="local", **attributes) for f, y, attributes in calls], "a b c", outer, inner
    )
    for source in proto, KernelGraph.from_onnx(proto).to_onnx():
        assert_same(
            run_kernelrt(source, {"x": X}),
            [compute_leaky_relu(0.5), compute_leaky_relu(0.25), compute_leaky_relu(0.01)],
        )


def test_overloads_are_different_functions():
    functions = [create_function("F", "x", "y", [node(op, "x", "y")], overload=op) for op in ("Neg", "Abs")]
    calls = [node("F", "x", op, domain="local", overload=op) for op in ("Abs", "Neg")]
    assert_same(run_kernelrt(build_model_with_functions(calls, "Abs Neg", *functions), {"x": X}), [abs(X), -X])


def test_omitted_function_input_stays_omitted_inside_branch():
    branch = graph([node("Clip", "x low", "clipped")], {}, "clipped")
    clip = create_function("F", "c x low", "y", [node("If", "c", "y", then_branch=branch, else_branch=branch)])
    feeds = {"c": np.array(True), "x": X, "low": np.array(0, np.float32)}
    calls = [node("F", "c x", "a", domain="local"), node("F", "c x low", "b", domain="local")]
    assert_same(
        run_kernelrt(build_model_with_functions(calls, "a b", clip, inputs=feeds), feeds), [X, np.maximum(X, 0)]
    )


def test_loop_in_function_resolves_nested_call_and_attribute_reference():
    steps = [
        add_attribute_reference(node("LeakyRelu", "a", "t"), "alpha", "slope"),
        node("Twice", "t", "b", domain="local"),
    ]
    body = graph(steps, {"i": np.array(0), "go": np.array(True), "a": X}, "go b")
    looping = create_function("F", "n x", "y", [node("Loop", "n _ x", "y", body=body)], attributes=["slope"])
    twice, feeds = create_function("Twice", "x", "y", [node("Add", "x x", "y")]), {"n": np.array(2), "x": X}
    proto = build_model_with_functions(
        [node("F", "n x", "y", domain="local", slope=0.5)], "y", looping, twice, inputs=feeds
    )
    assert_same(run_kernelrt(proto, feeds), [4 * compute_leaky_relu(0.25)])


def test_load_rejects_recursive_functions():
    functions = [create_function(a, "x", "y", [node(b, "x", "y", domain="local")]) for a, b in ("FG", "GF")]
    with pytest.raises(kernelrt.ModelError, match="'F' calls itself"):
        kernelrt.load(build_model_with_functions([node("F", "x", "y", domain="local")], "y", *functions))


def test_load_error_names_every_unsupported_operator():
    inner = create_function("F", "x", "y", [node("Hidden", "x", "y", domain="other")])
    nodes = [node("F", "x", "a", domain="local"), node("Absent", "a", "b"), node("Relu", "b", "y", colour=1)]
    with pytest.raises(
        kernelrt.UnsupportedError, match=r"other\.Hidden-1.*Absent-21.*Relu-21 with the attribute 'colour'"
    ):
        kernelrt.load(build_model_with_functions(nodes, "y", inner))


def test_load_rejects_opset_newer_than_supported(monkeypatch):
    nodes = [node("Relu", "x", "y")]
    with pytest.raises(kernelrt.UnsupportedError, match="newer than the installed onnx"):
        kernelrt.load(model(nodes, {"x": X}, "y", opset=onnx.defs.onnx_opset_version() + 1))
    monkeypatch.setitem(registry.NEWEST_OPSETS, "", 13)
    with pytest.raises(kernelrt.UnsupportedError, match="changed in opset 14"):
        kernelrt.load(model(nodes, {"x": X}, "y"))


@pytest.mark.parametrize(("op_type", "opset"), [("HardSigmoid", 7), ("LeakyRelu", 16), ("Gelu", 20), ("Softmax", 13)])
def test_standard_body_applies_defaults_and_is_expanded_once(op_type, opset, rng, monkeypatch):
    monkeypatch.setitem(registry.load_operators(), ("", op_type), [])
    function_bodies._expand_schema_function.cache_clear()
    feeds = {"x": normal(rng, 3, 5)}
    proto = model([node(op_type, "x", "t"), node(op_type, "t", "y")], to_symbolic_types(feeds), "y", opset=opset)
    assert_agrees_with_onnxruntime(proto, feeds)
    assert function_bodies._expand_schema_function.cache_info().misses == 1
