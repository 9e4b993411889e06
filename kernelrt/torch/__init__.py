"""kernelrt as a backend of torch.compile, which finds it by name.

>>> model = torch.compile(model.eval(), backend="kernelrt")
"""

try:
    from kernelrt.torch.backend import CapturedGraph, compile_graph, record
except (ImportError, AttributeError) as error:  # The backend imports private PyTorch APIs, which may move.
    raise ImportError(f"kernelrt.torch needs the extra `torch`, and is tested with PyTorch 2.16: {error}") from error

__all__ = ["CapturedGraph", "compile_graph", "record"]
