"""The backend that torch.compile calls with each graph that Dynamo captures."""

import contextlib
import functools
import inspect
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch.utils._pytree import tree_leaves

from kernelrt.errors import UnsupportedError
from kernelrt.graph import KernelGraph
from kernelrt.runtime import Session, load
from kernelrt.runtime.device_api.device_selection import resolve_devices
from kernelrt.torch.aten import build_decomposition_table
from kernelrt.torch.dynamic_shapes import restart_with_symbolic_sizes
from kernelrt.torch.graph_runner import GraphRunner
from kernelrt.torch.session_cache import SessionCache

logger = logging.getLogger("kernelrt.torch")

LOAD_OPTIONS = ("device", "threads", "host_fallback", "options", "cache_dir")

_session_caches: weakref.WeakValueDictionary[tuple[Any, ...], SessionCache] = weakref.WeakValueDictionary()
"""The session cache of each graph. Dynamo often recaptures a graph under other guards, and it then reuses this one."""

_recordings: list[list[CapturedGraph]] = []


@attrs.define(eq=False)
class CapturedGraph:
    """The outcome of compiling one graph that Dynamo captured."""

    source: str
    """The function that the graph was captured from, with its file and line."""
    fallback: str | None = None
    """The reason that the graph fell back to PyTorch, or None if kernelrt runs it."""
    _session_cache: SessionCache | None = attrs.field(default=None, repr=False)

    @property
    def sessions(self) -> list[Session]:
        """The loaded sessions: one after the first call or, with `freeze`, one for each live module instance.

        A session's `program` lists its tasks.
        """
        return list(self._session_cache.sessions.values()) if self._session_cache else []

    def __str__(self) -> str:
        return f"{self.source} runs in " + (f"PyTorch: {self.fallback}" if self.fallback else "kernelrt")


@contextlib.contextmanager
def record() -> Iterator[list[CapturedGraph]]:
    """Collect the graphs that are compiled inside the block, to see which fell back to PyTorch and why."""
    graphs: list[CapturedGraph] = []
    _recordings.append(graphs)
    try:
        yield graphs
    finally:
        _recordings[:] = [other for other in _recordings if other is not graphs]


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile the FX graph `module`, traced with `example_inputs`, and return a callable that runs it.

    This is the backend of `torch.compile(model, backend="kernelrt")`. `options` are arguments of `kernelrt.load`, such
    as `device` and `threads`; an unknown option raises ValueError. With `"fallback": False`, a graph that kernelrt
    cannot run raises UnsupportedError. With `"freeze": True`, parameters and buffers are packed once instead of read on
    each call. Inductor's `mode` is ignored.
    """
    settings = dict(options or {})
    may_fall_back, freeze = settings.pop("fallback", True), settings.pop("freeze", False)
    if unknown := sorted(set(settings) - set(LOAD_OPTIONS)):
        raise ValueError(
            f"kernelrt has no option {unknown[0]!r}; it has {', '.join(LOAD_OPTIONS)}, fallback and freeze"
        )
    settings["device"] = resolve_devices(settings.get("device"))
    settings.setdefault("threads", torch.get_num_threads())
    captured = CapturedGraph("a graph")

    def report_fallback(error: Exception) -> None:
        if not may_fall_back:
            raise UnsupportedError(f"{captured.source}: {error}") from error
        if captured.fallback is None:
            captured.fallback = str(error).strip().partition("\n")[0] or type(error).__name__
            logger.warning("%s", captured)

    def get_session_cache(graph: KernelGraph, strides: Mapping[str, tuple[int, ...]]) -> SessionCache:
        """Return the session cache of `graph`.

        The key includes the `strides` of the frozen inputs, since a square matrix and its transpose share an address.
        """
        constants = tuple(weight.read().tobytes() for weight in graph.weights.values())
        key = str(graph), constants, tuple(strides.items()), repr(settings)
        captured._session_cache = _session_caches.setdefault(
            key, SessionCache(graph, [*strides], functools.partial(load, **settings))
        )
        return captured._session_cache

    try:
        captured.source = _describe_source()
        create_runner = functools.partial(
            GraphRunner, freeze=freeze, get_session_cache=get_session_cache, report_fallback=report_fallback
        )
        compiled = _compile_with_aot_autograd(module, example_inputs, create_runner)
    except RestartAnalysis:
        raise
    except Exception as error:  # Tracing can raise any exception, and PyTorch can always run the original graph.
        report_fallback(error)
        compiled = module.forward
    for graphs in _recordings:
        graphs.append(captured)
    return compiled


# `torch.compiler.reset` calls this hook, so that graphs compiled afterwards pack their frozen weights again.
compile_graph.reset = _session_caches.clear  # type: ignore[attr-defined]


def _describe_source() -> str:
    """Return the name, file and line of the function that Dynamo is tracing, skipping decorator wrappers."""
    code, *inlined = torch._guards.TracingContext.get().traced_code  # Each callee comes before its caller.
    if code.co_flags & inspect.CO_VARARGS:
        code = next((inner for inner in reversed(inlined) if inner.co_name == "forward"), code)
    return f"{code.co_qualname} ({code.co_filename}:{code.co_firstlineno})"


def _compile_with_aot_autograd(
    module: fx.GraphModule, examples: Sequence[Any], create_runner: Callable[..., GraphRunner]
) -> Callable[..., Any]:
    inputs = module.graph.find_nodes(op="placeholder")
    results = tree_leaves([node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes])
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in results):
        _reject_gradients()
    is_weight = [_is_weight(node, example) for node, example in zip(inputs, examples, strict=True)]
    restart_with_symbolic_sizes(node for node, flag in zip(inputs, is_weight, strict=True) if not flag)

    def compile_inference(functional: fx.GraphModule, _: Sequence[Any]) -> GraphRunner:
        # AOTAutograd drops repeated arguments and adds others. Each placeholder's descriptor has its original index.
        placeholders = functional.graph.find_nodes(op="placeholder")
        origins = [getattr(node.meta["desc"], "idx", None) for node in placeholders]
        labels = [
            node.name if index is None else inputs[index].name
            for node, index in zip(placeholders, origins, strict=True)
        ]
        outputs = functional.graph.output_node().meta["desc"]
        mutated = {getattr(d.mutated_input, "idx", None) for d in outputs if isinstance(d, InputMutationAOTOutput)}
        return create_runner(
            functional, labels, [index is not None and index not in mutated and is_weight[index] for index in origins]
        )

    backend = aot_autograd(
        fw_compiler=_reject_gradients, inference_compiler=compile_inference, decompositions=build_decomposition_table()
    )
    return backend(module, examples)


def _reject_gradients(*_: object) -> None:
    raise UnsupportedError("it needs gradients; for inference, call it under torch.no_grad() or torch.inference_mode()")


def _is_weight(node: fx.Node, example: Any) -> bool:
    """Return whether the placeholder `node` is a parameter or a buffer, and has a static shape."""
    if not isinstance(example, torch.Tensor) or not all(isinstance(n, int) for n in node.meta["example_value"].shape):
        return False
    is_buffer = bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))
    return is_buffer or isinstance(example, torch.nn.Parameter)
