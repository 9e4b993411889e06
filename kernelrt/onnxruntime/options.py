"""The options of a session and of a run. Most only tune ONNX Runtime's internals, and have no effect here."""

import enum
import math
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kernelrt.onnxruntime import errors
from kernelrt.onnxruntime.devices import OrtEpDevice
from kernelrt.onnxruntime.environment import check_providers
from kernelrt.onnxruntime.ort_value import OrtValue


class GraphOptimizationLevel(enum.IntEnum):
    """Accepted and ignored: kernelrt always applies all of its passes."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Accepted and ignored: all threads work on one task at a time."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """Accepted and ignored: kernelrt orders its own tasks."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtExecutionProviderDevicePolicy(enum.IntEnum):
    """Accepted and ignored: every policy selects the one provider."""

    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


@attrs.define(eq=False, kw_only=True)
class SessionOptions:
    """The options for loading a model. A session reads them once, when it is created."""

    intra_op_num_threads: int = attrs.field(default=0, converter=operator.index)
    """The thread count. Zero means one thread for each core that the process may use."""
    use_per_session_threads: bool = True
    optimized_model_filepath: str = ""
    """The path at which to save the model as unoptimised ONNX, with these options' sizes and initialisers."""
    enable_profiling: bool = False
    """Whether to time each run, for the file that `end_profiling` writes."""
    profile_file_prefix: str = "onnxruntime_profile_"

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False

    entries: dict[str, str] = attrs.field(factory=dict, init=False)
    sizes_by_name: dict[str, int] = attrs.field(factory=dict, init=False)
    sizes_by_denotation: dict[str, int] = attrs.field(factory=dict, init=False)
    initializers: dict[str, np.ndarray] = attrs.field(factory=dict, init=False, repr=False)
    external_initializers: dict[str, np.ndarray] = attrs.field(factory=dict, init=False, repr=False)
    external_files: dict[str, memoryview] = attrs.field(factory=dict, init=False, repr=False)
    is_load_cancelled: bool = attrs.field(default=False, init=False)
    _has_providers: bool = attrs.field(default=False, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Set the configuration entry `key` to `value`. docs/onnxruntime.md lists the few that have an effect."""
        self.entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """Return the configuration entry `key`. Raise RuntimeError if it was not set."""
        return _get_config_entry(self.entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix every input dimension called `name` to `size`, so that kernels are compiled for that size alone.

        Raise InvalidArgument if `size` is negative.
        """
        self.sizes_by_name[name] = _validate_size(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fix every input dimension with `denotation`, such as "DATA_BATCH" (case-insensitive), to `size`.

        Raise InvalidArgument if `size` is negative.
        """
        self.sizes_by_denotation[denotation.lower()] = _validate_size(size)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Use `value` in place of the model's initialiser `name`."""
        self.initializers[name] = value.numpy()

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Supply `values` for the initialisers `names`, which the model would otherwise read from external data."""
        self.external_initializers |= {name: value.numpy() for name, value in zip(names, values, strict=True)}

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str | os.PathLike[str]], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Supply the contents of the model's external data files `names`, as `buffers` of `lengths` bytes."""
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self.external_files[os.path.normpath(name)] = memoryview(buffer).cast("B")[:length]

    def has_providers(self) -> bool:
        """Return whether a provider or a selection policy has been added."""
        return self._has_providers

    def add_provider(self, name: str, options: Mapping[str, str], /) -> None:
        """Add the provider `name`, with a warning unless it is the CPU provider. Its `options` have no effect."""
        check_providers([name], [options])
        self._has_providers = True

    def add_provider_for_devices(self, devices: Sequence[OrtEpDevice], options: Mapping[str, str], /) -> None:
        """Add the provider of `devices`, which come from `get_ep_devices`."""
        for device in devices:
            self.add_provider(device.ep_name, options)

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy, /) -> None:
        """Record that a provider was selected. Every `policy` selects the CPU provider."""
        self._has_providers = True

    def set_provider_selection_policy_delegate(self, delegate: Callable[..., Sequence[OrtEpDevice]], /) -> None:
        """Record that a provider was selected. `delegate` is never called, since there is only one provider."""
        self._has_providers = True

    def set_load_cancellation_flag(self, is_cancelled: bool, /) -> None:
        """Make loads raise ModelLoadCanceled while `is_cancelled` is true. A running load raises after compiling."""
        self.is_load_cancelled = is_cancelled

    def set_ep_context_data_read_func(self, *arguments: object, **keywords: object) -> None:
        """Do nothing, since kernelrt reads no EP context data."""

    def clear_ep_context_data_read_func(self) -> None:
        """Do nothing, since kernelrt reads no EP context data."""

    def register_custom_ops_library(self, path: str) -> None:
        """Raise NotImplemented, since the library at `path` is written against ONNX Runtime's C interface."""
        raise errors.NotImplemented(f"kernelrt cannot load {path!r}, a library of ONNX Runtime's custom operators")


class TerminationDeadline(float):
    """A timeout that expires exactly when `terminate` is set.

    Adding it to a start time returns the same object as the deadline, which compares as earlier than the clock only
    while `terminate` is set. The runner checks its deadline between tasks, so a run needs no other stop mechanism.
    """

    terminate = False

    def __radd__(self, start: float) -> TerminationDeadline:
        return self

    def __lt__(self, now: float) -> bool:
        return self.terminate


@attrs.define(eq=False, kw_only=True)
class RunOptions:
    """The options of a run. Any number of runs may share one instance."""

    only_execute_path_to_fetches: bool = False
    """Whether to compile a program for only the requested outputs. By default a run computes all outputs."""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    entries: dict[str, str] = attrs.field(factory=dict, init=False)
    timeout: TerminationDeadline = attrs.field(factory=lambda: TerminationDeadline(math.inf), init=False, repr=False)

    @property
    def terminate(self) -> bool:
        """Whether runs with these options raise Fail. Runs in progress stop between two tasks."""
        return self.timeout.terminate

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self.timeout.terminate = bool(value)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Set the configuration entry `key` to `value`. No run entry has an effect."""
        self.entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """Return the configuration entry `key`. Raise RuntimeError if it was not set."""
        return _get_config_entry(self.entries, key)

    def add_active_adapter(self, adapter: object) -> None:
        """Raise NotImplemented. Feed the parameters of `adapter` as ordinary inputs instead."""
        raise errors.NotImplemented("kernelrt has no LoRA adapters; feed their parameters as inputs")


def _get_config_entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no configuration entry {key!r}; their entries are {sorted(entries)}")
    return entries[key]


def _validate_size(size: int) -> int:
    if operator.index(size) < 0:
        raise errors.InvalidArgument(f"a free dimension override requires size >= 0, got size={size}")
    return operator.index(size)
