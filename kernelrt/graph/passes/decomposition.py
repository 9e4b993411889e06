"""The pass that replaces composites with their decompositions."""

from kernelrt.graph.core.value import Value
from kernelrt.graph.passes.engine import Pass, rule
from kernelrt.graph.primitives import Composite


def create_decomposition_pass(*kinds: type[Composite]) -> Pass:
    @rule(*kinds)
    def expand(value: Value) -> Value:
        assert isinstance(value.op, Composite)
        return value.op.decompose(*value.inputs)

    return Pass(f"decomposing {', '.join(kind.__name__ for kind in kinds)}", [expand])
