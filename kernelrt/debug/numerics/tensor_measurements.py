"""Runs a session against a reference, and measures each tensor as its task completes it."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from kernelrt.debug.numerics.error_metrics import Difference, clip_to_range, compute_difference, get_epsilon
from kernelrt.debug.numerics.references import Reference
from kernelrt.errors import Error
from kernelrt.runtime import Session
from kernelrt.runtime.dump.tensor_observer import ObservedTensor, TensorKey, TensorObserver
from kernelrt.runtime.execution.rng_state import replay_rng_states


@attrs.frozen
class Measurement:
    difference: Difference
    device: str
    task: str
    """The summary of the task that completed the tensor, or "" if no task did."""
    origins: tuple[str, ...]
    """The model nodes that the task computes."""
    epsilon: float
    """The machine epsilon of the least precise dtype that the task reads or writes."""
    is_computed: bool


@attrs.frozen(eq=False)
class RunMeasurements:
    """The measurements of one run."""

    tensors: Mapping[TensorKey, Measurement]
    error: Error | None
    """The error that ended the run early, if any."""


def measure_tensors(
    session: Session, feeds: Mapping[str, Any], reference: Reference, unfused: bool, corrected: bool
) -> RunMeasurements:
    """Run `session` on `feeds`, and measure each tensor against `reference`.

    If `corrected`, each tensor is overwritten with the reference's once it is measured. Every task then reads exact
    inputs, so one run gives the local error of every node, and data-dependent sizes match the reference.
    """
    measurements: dict[TensorKey, Measurement] = {}

    def measure_tensor(observed: ObservedTensor) -> None:
        if (expected := reference.tensors.get(observed.key)) is None:
            return
        if observed.raw is not None:  # an overflow of the stored dtype is attributed to the node that reads it
            expected = clip_to_range(observed.raw.dtype, expected)
        actual, task = observed.read(), observed.task
        dtypes = [actual.dtype, *([buffer.value.dtype for buffer, _ in task.step.addresses] if task else [])]
        summary, origins = (task.summary, task.step.origins) if task else ("", ())
        epsilon = max(map(get_epsilon, dtypes))
        measurements[observed.key] = Measurement(
            compute_difference(actual, expected), observed.device, summary, origins, epsilon, observed.is_computed
        )
        if corrected and actual.shape == expected.shape:
            observed.overwrite(expected)

    copies = {name: feed.copy() if isinstance(feed, np.ndarray) else feed for name, feed in feeds.items()}
    try:
        with TensorObserver(session.graph, measure_tensor, unfused).activate(), replay_rng_states(reference.rng_states):
            session.run(copies)
    except Error as error:
        return RunMeasurements(measurements, error.with_traceback(None))
    return RunMeasurements(measurements, None)
