"""The device-independent rewrites of the lowered graph."""

from kernelrt.graph.passes.algebra import FOLD_INTO_WEIGHTS, SIMPLIFY
from kernelrt.graph.passes.decomposition import create_decomposition_pass
from kernelrt.graph.passes.engine import Pass, Rule, rule, run_passes
from kernelrt.graph.passes.transposes import SINK_TRANSPOSES

__all__ = [
    "FOLD_INTO_WEIGHTS",
    "SIMPLIFY",
    "SINK_TRANSPOSES",
    "Pass",
    "Rule",
    "create_decomposition_pass",
    "rule",
    "run_passes",
]
