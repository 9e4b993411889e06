"""Models of one node."""

from tests.model_builders import model, node, to_symbolic_types


def build_node_model(op_type, feeds, constants=(), opset=21, outputs="y", **attributes):
    """Return a model of one node whose inputs are `feeds` and then `constants`, with every input size symbolic."""
    nodes = [node(op_type, " ".join([*feeds, *dict(constants)]), outputs, **attributes)]
    return model(nodes, to_symbolic_types(feeds), outputs, constants, opset)
