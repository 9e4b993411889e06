"""Loads a model with a set of options, and performs the runs that a comparison analyses."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from kernelrt.debug.numerics.dependency_analysis import DependencyAnalysis
from kernelrt.debug.numerics.error_metrics import get_epsilon
from kernelrt.debug.numerics.fault_analysis import FaultAnalysis
from kernelrt.debug.numerics.references import Reference
from kernelrt.debug.numerics.tensor_measurements import RunMeasurements, measure_tensors
from kernelrt.dtypes import FLOAT16
from kernelrt.errors import DeviceError, Error, OutOfMemoryError
from kernelrt.runtime import KernelRuntime, Session
from kernelrt.runtime.dump.tensor_observer import TensorObserver


def find_options_owner(options: Any, devices: Sequence[KernelRuntime]) -> tuple[KernelRuntime, Any]:
    """Return the first of `devices` that accepts `options`, and its resolved options.

    If `options` is None, return the first device that has an options type, and its defaults.
    """
    kinds = [(device, device.options_type) for device in devices if device.options_type]
    owner = next((device for device, kind in kinds if options is None or isinstance(options, kind)), devices[0])
    return owner, owner.resolve_options(options)


def get_device_tolerances(options: Any, devices: Sequence[KernelRuntime]) -> dict[str, float]:
    """Return the tolerance that each of `devices` states under `options`, by device name."""
    owner, device_options = find_options_owner(options, devices)
    return {device.name: device.tolerance for device in devices} | {owner.name: owner.tolerance_with(device_options)}


@attrs.frozen(eq=False)
class ComparisonRunner:
    dependencies: DependencyAnalysis
    reference: Reference
    devices: Sequence[KernelRuntime]
    threads: int | None
    tolerance: float
    on_run_finished: Callable[[], None]
    """The callback invoked after each run."""

    def load_session(self, options: Any) -> Session:
        """Load a session under an observer, so that the variant compiled at load time is the one that the runs use."""
        with TensorObserver(self.dependencies.graph, lambda _: None).activate():
            return Session(self.dependencies.graph, self.devices, self.threads, options=options)

    def disable_device_errors(self, options: Any) -> Any:
        device, device_options = find_options_owner(options, self.devices)
        return attrs.evolve(device_options, **device.without_alarms) if device.without_alarms else device_options

    def analyse_all_runs(self, options: Any) -> FaultAnalysis:
        """Analyse the four runs: fused and unfused, each with and without correction.

        After a device error, the runs are repeated with such errors disabled, so that they reach every node.
        """
        unchecked_options = self.disable_device_errors(options)
        can_disable_errors = unchecked_options != find_options_owner(options, self.devices)[1]
        try:
            runs = self._measure_runs(options, stop_on_device_error=can_disable_errors)
            device_error = runs[0].error
        except DeviceError as error:  # a weight that overflows
            if not _is_device_error(error):
                raise
            runs, device_error = [RunMeasurements({}, error)] * 4, error
        if can_disable_errors and _is_device_error(runs[-1].error):
            runs = self._measure_runs(unchecked_options, stop_on_device_error=False)
        fused, fused_corrected, unfused, unfused_corrected = runs
        return self._create_analysis(options, fused, unfused, unfused_corrected, fused_corrected, device_error)

    def analyse_fused_run(self, options: Any) -> FaultAnalysis:
        """Analyse only the normal fused run, which suffices to detect a device error or an inaccurate output."""
        try:
            with self.load_session(options) as session:
                fused = self._measure_run(session, unfused=False, corrected=False)
        except DeviceError as error:
            fused = RunMeasurements({}, error)
        empty = RunMeasurements({}, None)
        return self._create_analysis(options, fused, empty, empty, empty, fused.error)

    def _create_analysis(self, options: Any, *run_results: Any) -> FaultAnalysis:
        float16_devices = [
            name for name, error in get_device_tolerances(options, self.devices).items() if error > get_epsilon(FLOAT16)
        ]
        return FaultAnalysis(self.dependencies, self.reference, self.tolerance, float16_devices, *run_results)

    def _measure_runs(self, options: Any, stop_on_device_error: bool) -> list[RunMeasurements]:
        runs = []
        with self.load_session(options) as session:
            for unfused, corrected in (False, False), (False, True), (True, False), (True, True):
                runs.append(self._measure_run(session, unfused, corrected))
                if stop_on_device_error and _is_device_error(runs[-1].error):
                    break
        return runs

    def _measure_run(self, session: Session, unfused: bool, corrected: bool) -> RunMeasurements:
        measurements = measure_tensors(session, self.dependencies.feeds, self.reference, unfused, corrected)
        self.on_run_finished()
        return measurements


def _is_device_error(error: Error | None) -> bool:
    return isinstance(error, DeviceError) and not isinstance(error, OutOfMemoryError)
