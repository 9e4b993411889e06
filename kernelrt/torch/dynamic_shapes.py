"""Makes Dynamo trace with symbolic sizes from the first call.

By default Dynamo waits for a second size, and the kernels compiled for the first would all be compiled again.
"""

from collections.abc import Iterable

import torch
from torch import fx
from torch._dynamo import pgo
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator


def is_static() -> bool:
    """Return whether the caller of torch.compile passed `dynamic=False`."""
    config = torch._dynamo.config
    return config.assume_static_by_default and not config.automatic_dynamic_shapes


def restart_with_symbolic_sizes(inputs: Iterable[fx.Node]) -> None:
    """Mark the sizes of `inputs` as dynamic, as a second call would, and restart tracing if any was static."""
    if is_static() or not torch._dynamo.config.assume_static_by_default:
        return
    frame = InstructionTranslator.current_tx()
    size_entries = pgo.get_code_state()[pgo.CodeId.make(frame.f_code, frame.closure)].automatic_dynamic
    needs_restart = False
    for node in inputs:
        entry = size_entries.get(node._dynamo_source.name)
        if entry and isinstance(entry.size, tuple) and any(isinstance(size, int) for size in entry.size):
            needs_restart = needs_restart or any(isinstance(size, int) and size > 1 for size in entry.size)
            entry.size = (pgo.auto_dynamic,) * len(entry.size)
    if needs_restart:
        # Reading a size now adds a node to the graph, so the logged trace no longer applies.
        frame.speculation_log.clear()
        # This is the only kind of restart that Dynamo accepts from a backend.
        raise TensorifyScalarRestartAnalysis(restart_reason="symbolic sizes")
