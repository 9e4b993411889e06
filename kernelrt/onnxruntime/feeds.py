"""Converts the feeds that ONNX Runtime accepts and a `kernelrt.Session` rejects."""

import contextlib
from typing import Any

import numpy as np

from kernelrt.dtypes import FLOAT32, OBJECT
from kernelrt.graph import KernelGraph, TensorSpec
from kernelrt.onnxruntime import errors
from kernelrt.onnxruntime.ort_value import OrtValue
from kernelrt.runtime.execution.runner import Feeds


def convert_feeds(graph: KernelGraph, feeds: Feeds) -> dict[str, Any]:
    """Return `feeds` in a form that a session of `graph` accepts.

    As in ONNX Runtime, a feed of None is omitted, whether or not the model has an input of that name.
    """
    specs, converted = {spec.name: spec for spec in graph.inputs}, {}
    for name, feed in feeds.items():
        spec = specs.get(name)
        if feed is not None:
            converted[name] = feed if spec is None else _convert_feed(feed, spec)
        elif spec is not None and name not in graph.weights:
            converted[name] = _create_placeholder(graph, spec)
    return converted


def _convert_feed(feed: Any, spec: TensorSpec) -> Any:
    """Unwrap an OrtValue, or cast a nested list to the dtype of `spec` as ONNX Runtime does, even if that is lossy."""
    if isinstance(feed, OrtValue):
        return feed.content
    if isinstance(feed, list) and spec.container is None and spec.dtype is not None:
        with contextlib.suppress(ValueError, TypeError, OverflowError):  # The session reports an invalid feed itself.
            return np.array(feed, str if spec.dtype == OBJECT else spec.dtype)
    return feed


def _create_placeholder(graph: KernelGraph, spec: TensorSpec) -> Any:
    """Return the feed for an input that was fed None, which must be optional or unused."""
    if spec.container is not None and spec.container.HasField("optional_type"):
        return None
    if any(spec.name in node.reads for node in graph.nodes) or any(spec.name == x.name for x in graph.outputs):
        raise errors.Fail(f"input {spec.name!r} is None, but the model reads it") from None
    if spec.container is not None:
        return {} if spec.container.HasField("map_type") else []
    shape = [size if isinstance(size, int) else 1 for size in spec.shape or ()]
    return np.zeros(shape, FLOAT32 if spec.dtype is None else spec.dtype)
