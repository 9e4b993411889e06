"""Determines which nodes are faulty from the measurements of four runs."""

import functools
from collections.abc import Collection, Iterator
from typing import Literal

import attrs
import numpy as np

from kernelrt.debug.numerics.dependency_analysis import DependencyAnalysis, is_discrete
from kernelrt.debug.numerics.error_metrics import find_max_unmasked_magnitude
from kernelrt.debug.numerics.references import Reference, is_random
from kernelrt.debug.numerics.tensor_measurements import Measurement, RunMeasurements
from kernelrt.dtypes import FLOAT16, get_finite_range, is_float
from kernelrt.errors import Error, OutOfMemoryError
from kernelrt.graph import Node
from kernelrt.graph.core.rewrite_log import NodeOutput
from kernelrt.runtime.dump.tensor_observer import TensorKey, map_results_to_nodes

ACCUMULATION_FACTOR = 10
"""The error of a model output may be this multiple of the tolerance of one node."""

ROUNDING_FACTOR = 4
"""A node's error may be this multiple of its dtype's epsilon, or of its sensitivity to input noise."""

NOISE_FRACTION = 1 / 25
"""The input noise as a fraction of the tolerance: about one rounding on an NPU, or a few dozen in a float32 sum."""

FLOAT32_NOISE = 1e-6

Cause = Literal["node", "overflow", "fusion", "alarm", "drift", "model"]


@attrs.frozen
class Fault:
    """A node that is out of tolerance or not finite."""

    node: str
    op_type: str
    tensor: str
    turn: int
    cause: Cause
    """"node" if the node is wrong in isolation, or "overflow" if that is due to a float16 overflow; "fusion" if it is
    wrong only when fused; "alarm" if it raises a device error; "drift" if only its inherited error is too large;
    "model" if it is not finite in the reference either.
    """
    problem: str
    task: str = ""
    """The summary of the task that wrote the tensor."""
    fused_with: tuple[str, ...] = ()

    @property
    def key(self) -> TensorKey:
        """The key of the faulty tensor among the tensors of a run."""
        return TensorKey(self.node, self.tensor, self.turn)

    def __str__(self) -> str:
        return f"{self.node!r} ({self.op_type}){f', in iteration {self.turn},' if self.turn else ''} {self.problem}"


@attrs.frozen(eq=False, slots=False)
class FaultAnalysis:
    dependencies: DependencyAnalysis
    reference: Reference
    tolerance: float
    float16_devices: Collection[str]
    """The names of the devices that round to float16."""
    fused: RunMeasurements
    """The measurements of the normal run."""
    unfused: RunMeasurements
    unfused_corrected: RunMeasurements
    """The measurements of the unfused run in which every node reads the reference's inputs."""
    fused_corrected: RunMeasurements
    device_error: Error | None
    """The error that ended the normal run, if any."""

    @functools.cached_property
    def nodes(self) -> dict[NodeOutput, Node]:
        return map_results_to_nodes(self.dependencies.graph)

    def get_accumulated(self, key: TensorKey) -> Measurement | None:
        """Return the measurement of `key` in the normal run, or in the unfused run if fusion eliminated the tensor."""
        return self.fused.tensors.get(key) or self.unfused.tensors.get(key)

    @functools.cached_property
    def faults(self) -> list[Fault]:
        """The faults, in model order."""
        faults = [fault for key in self.reference.tensors if (fault := self._find_local_fault(key))]
        locally_faulty = {fault.node for fault in faults if fault.cause != "fusion"}
        faults = [fault for fault in faults if fault.cause != "fusion" or locally_faulty.isdisjoint(fault.fused_with)]
        faults += [*self._find_device_error_faults(), *self._find_model_faults()]
        positions = {key: position for position, key in enumerate(self.reference.tensors)}
        return sorted(faults, key=lambda fault: positions.get(fault.key, len(positions))) or self._drift[0]

    @property
    def notes(self) -> list[str]:
        runs = {"The unfused run": self.unfused, "The corrected run": self.unfused_corrected}
        ended = [
            f"{name} ended early: {run.error}" for name, run in runs.items() if run.error and not self.device_error
        ]
        return ended + ([] if self.faults else self._drift[1])

    @property
    def output_error(self) -> float | None:
        return max((x.difference.error for x in map(self.get_accumulated, self._outputs) if x), default=None)

    @property
    def has_fault_in_fused_run(self) -> bool:
        return self.device_error is not None or any(map(self._has_drifted, self._outputs))

    def _compute_error_limit(self, measurement: Measurement, is_strict: bool = False) -> float:
        return max(self.tolerance, ROUNDING_FACTOR * measurement.epsilon) * (1 if is_strict else ACCUMULATION_FACTOR)

    def _create_fault(
        self, key: TensorKey, cause: Cause, problem: str, measurement: Measurement | None = None
    ) -> Fault:
        task, others = (
            (measurement.task, [x for x in measurement.origins if x != key.node]) if measurement else ("", [])
        )
        return Fault(key.node, self.nodes[key.result].op_type, key.tensor, key.turn, cause, problem, task, (*others,))

    def _find_local_fault(self, key: TensorKey) -> Fault | None:
        is_exact = all(source in self.reference.tensors for source in self.dependencies.get_sources(key))
        if (unfused := self.unfused_corrected.tensors.get(key)) and (
            problem := self._describe_problem(key, unfused, self.unfused_corrected, is_exact)
        ):
            overflow = self._describe_overflow(key, unfused)
            return self._create_fault(
                key, "overflow" if overflow else "node", f"{problem} on exact inputs{overflow}", unfused
            )
        # A fused group gets the tolerance of one node, unless its sensitivity to rounding cannot be estimated.
        is_strict = key in self.dependencies.nodes and not self.reference.devices
        if (fused := self.fused_corrected.tensors.get(key)) and (
            problem := self._describe_problem(key, fused, self.fused_corrected, is_strict)
        ):
            return self._create_fault(
                key, "fusion", f"{problem} when fused{', but is right alone' * bool(unfused)}", fused
            )
        return None

    def _describe_overflow(self, key: TensorKey, measurement: Measurement) -> str:
        """Describe the float16 overflow that probably caused the fault at `key`, or return "" if there is none."""
        if measurement.device not in self.float16_devices:
            return ""
        for role, arrays in ("result", [self.reference.tensors[key]]), ("input", self.dependencies.read_operands(key)):
            if (peak := max(map(find_max_unmasked_magnitude, arrays), default=0)) > get_finite_range(FLOAT16)[1]:
                return f": its {role} reaches {peak:.1e}, which overflows float16"
        return ""

    def _describe_problem(
        self, key: TensorKey, measurement: Measurement, run: RunMeasurements, is_strict: bool = False
    ) -> str | None:
        if (error := measurement.difference.error) <= (limit := self._compute_error_limit(measurement, is_strict)):
            return None
        uncorrected = self.dependencies.find_ancestors(key, lambda source: source not in run.tensors)
        if any(map(self._is_unseeded_random, uncorrected)):
            return None
        if measurement.difference.mismatch:
            return measurement.difference.mismatch
        is_noise = error <= ROUNDING_FACTOR * self.dependencies.estimate_sensitivity(
            key, uncorrected, self.tolerance * NOISE_FRACTION
        )
        return None if is_noise else f"is off by {error:.1e} (tolerance {limit:.0e})"

    def _is_unseeded_random(self, key: TensorKey) -> bool:
        """Return whether `key` comes from a random node without a seed, whose values depend on the partitioning.

        Such nodes occur when the reference is a dump.
        """
        return is_random(node := self.nodes[key.result]) and "seed" not in node.attributes

    def _find_device_error_faults(self) -> Iterator[Fault]:
        """Yield a fault for the node that `device_error` names, or for the least accurate one if it names several."""
        if self.device_error is None:
            return
        message = str(self.device_error)
        keys = [*self.reference.tensors, *self.dependencies.nodes]
        named = [key for key in keys if repr(key.node) in message]
        if not named or isinstance(self.device_error, OutOfMemoryError):
            raise self.device_error
        key = max(
            named,
            key=lambda key: (
                self.unfused_corrected.tensors[key].difference.error if key in self.unfused_corrected.tensors else 0
            ),
        )
        yield self._create_fault(key, "alarm", f"ends the run: {message.partition(': ')[0]}")

    @property
    def _outputs(self) -> list[TensorKey]:
        keys = (self.dependencies.keys.get(spec.name) for spec in self.dependencies.graph.outputs)
        return [key for key in keys if key and key in self.reference.tensors]

    def _find_model_faults(self) -> Iterator[Fault]:
        """Yield the origin of each output that is non-finite in the reference.

        Masks are infinite on purpose, so a non-finite tensor is a fault only if it reaches an output.
        """

        def is_not_finite(key: TensorKey) -> bool:
            array, measurement = self.reference.tensors.get(key), self.get_accumulated(key)
            is_known = measurement is not None and not measurement.is_computed
            return array is None or (is_float(array.dtype) and not is_known and not np.isfinite(array).all())

        for output in filter(is_not_finite, self._outputs):
            chain = [
                key for key in self.dependencies.find_ancestors(output, is_not_finite) if key in self.reference.tensors
            ]
            first = self.dependencies.sort_topologically(chain)[0]
            is_inherited = not all(
                np.isfinite(x).all() for x in self.dependencies.read_operands(first) if is_float(x.dtype)
            )
            cause = "because an operand is not" if is_inherited else "in the reference too"
            yield self._create_fault(
                first, "model", f"is not finite, {cause}, and that reaches the output {output.tensor!r}"
            )

    def _has_drifted(self, key: TensorKey) -> bool:
        return (
            measurement := self.get_accumulated(key)
        ) is not None and measurement.difference.error > self._compute_error_limit(measurement)

    def _has_discrete_change(self, key: TensorKey) -> bool:
        """Return whether a small error changed a rounding, comparison or count at `key`, or random values differ."""
        differences = [run.tensors[key].difference for run in (self.fused, self.unfused) if key in run.tensors]
        differs = any(difference.error for difference in differences)
        if self._is_unseeded_random(key):
            return differs or not differences
        return differs and (is_discrete(self.reference.tensors[key]) or any("shape" in x.mismatch for x in differences))

    @functools.cached_property
    def _drift(self) -> tuple[list[Fault], list[str]]:
        """The faults and notes for outputs that are out of tolerance although no node is wrong in isolation.

        A fault marks where the drift begins. A note gives a benign explanation instead.
        """
        notes = []
        for output in filter(self._has_drifted, self._outputs):
            chain = self.dependencies.find_ancestors(
                output, lambda key: self._has_drifted(key) or not self.get_accumulated(key)
            )
            start = self.dependencies.sort_topologically([*filter(self._has_drifted, chain)])[0]
            start_measurement, output_measurement = self.get_accumulated(start), self.get_accumulated(output)
            assert start_measurement and output_measurement
            description = (
                output_measurement.difference.mismatch or f"is off by {output_measurement.difference.error:.1e}"
            )
            description, error = f"output {output.tensor!r} {description}", output_measurement.difference.error
            if discrete_changes := self.dependencies.sort_topologically(
                [*filter(self._has_discrete_change, self.dependencies.find_ancestors(start))]
            ):
                cause = (
                    "different random numbers change"
                    if self._is_unseeded_random(discrete_changes[0])
                    else "small errors change"
                )
                notes.append(f"The {description}, since {cause} the values of {discrete_changes[0].node!r}.")
            elif error <= ROUNDING_FACTOR * self.dependencies.estimate_sensitivity(
                output, self.dependencies.find_ancestors(output), FLOAT32_NOISE
            ):
                notes.append(f"The {description}, but rounding alone moves the reference as far.")
            else:
                problem = start_measurement.difference.mismatch or f"is off by {start_measurement.difference.error:.1e}"
                return [
                    self._create_fault(start, "drift", f"{problem} by errors that it inherits; the {description}")
                ], []
        return [], notes
