"""Runs a model once and summarises its outputs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kernelrt.debug.inputs.input_generator import make_inputs
from kernelrt.debug.inputs.model_files import check_not_overwritten
from kernelrt.debug.inputs.tensor_io import flatten_tensors, write_tensors
from kernelrt.dtypes import BOOL, FLOAT64, get_compute_dtype, is_float, is_integer
from kernelrt.runtime.execution.runner import Feeds
from kernelrt.runtime.session import Session


@attrs.frozen
class TensorSummary:
    """Statistics of one tensor. `min`, `mean` and `max` cover its finite numeric elements, and are None without any."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    min: float | None = None
    mean: float | None = None
    max: float | None = None
    nans: int = 0
    infinities: int = 0


def run(
    session: Session,
    feeds: Feeds | None = None,
    out: str | os.PathLike[str] | None = None,
    fetch: Sequence[str] | None = None,
    timeout: float | None = None,
) -> list[TensorSummary]:
    """Run `session` once on `feeds`, or on generated inputs, and return a summary of each result.

    `fetch` and `timeout` are passed to `Session.run`, whose errors propagate. If `out` is a path, the results are also
    written to it. Raises InputError if `out` is one of the model's files or cannot hold the results.
    """
    if out is not None:
        check_not_overwritten(session.graph.files, out)
    results = session.run(make_inputs(session.graph) if feeds is None else feeds, fetch, timeout=timeout)
    if out is not None:
        write_tensors(out, results)
    return summarise_tensors(results)


def summarise_tensors(tensors: Mapping[str, Any]) -> list[TensorSummary]:
    return [_summarise_tensor(name, array) for name, array in flatten_tensors(tensors)]


def _summarise_tensor(name: str, array: np.ndarray) -> TensorSummary:
    summary = TensorSummary(name, "string" if array.dtype.kind in "OU" else str(array.dtype), array.shape)
    if not (is_float(array.dtype) or is_integer(array.dtype) or array.dtype == BOOL):
        return summary
    elements = array.astype(get_compute_dtype(array.dtype), copy=False)
    if not (is_finite := np.isfinite(elements)).all():
        summary = attrs.evolve(summary, nans=int(np.isnan(elements).sum()), infinities=int(np.isinf(elements).sum()))
        elements = elements[is_finite]
    if not elements.size:
        return summary
    with np.errstate(over="ignore"):
        mean = float(elements.mean(dtype=FLOAT64))
    return attrs.evolve(summary, min=elements.min().item() + 0, mean=mean, max=elements.max().item() + 0)
