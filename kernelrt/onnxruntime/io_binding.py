"""I/O binding: inputs and outputs that are bound once and reused by each run."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from kernelrt.dtypes import UINT8
from kernelrt.native import ffi
from kernelrt.onnxruntime.ort_value import OrtValue, OrtValueVector, check_device, to_numeric_dtype
from kernelrt.onnxruntime.packed import PackedTensor, Tensor, allocate_zeros, count_bytes, pack_result, view_bytes

if TYPE_CHECKING:
    from kernelrt.onnxruntime.session import InferenceSession


class IOBinding:
    """The inputs and outputs of `run_with_iobinding`. Each run reads and writes the bound arrays in place."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self.feeds: dict[str, Any] = {}
        self.destinations: dict[str, Tensor] = {}
        self.results: dict[str, Any] = {}
        """The latest value of each bound output, in binding order."""
        self._input_names = {arg.name for arg in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._output_types = {arg.name: arg.type for arg in session.get_outputs()}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Bind `arr_on_cpu` to the input `name`, without a copy. Raise RuntimeError if there is no such input."""
        if name not in self._input_names:
            raise RuntimeError(f"the model has no input {name!r} to bind; its inputs are {sorted(self._input_names)}")
        self.feeds[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Bind `ortvalue` to the input `name`, without a copy. Raise RuntimeError if there is no such input."""
        self.bind_cpu_input(name, ortvalue.content)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Bind the contiguous tensor of `element_type` and `shape` at the address `buffer_ptr` to the input `name`.

        The caller keeps that memory alive. Raise RuntimeError if `device_type` is not "cpu", or if the name, shape or
        address is invalid.
        """
        check_device(device_type)
        self.bind_cpu_input(name, _view_address(buffer_ptr, shape, element_type))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Bind the output `name` to the memory at `buffer_ptr` or, if that is None, to a new array on each run.

        Raise ValueError if `buffer_ptr` comes without `element_type` and `shape`, and RuntimeError if `device_type` is
        not "cpu".
        """
        check_device(device_type)
        if buffer_ptr is None:
            self.results[name] = None
            self.destinations.pop(name, None)
        elif element_type is None or shape is None:
            raise ValueError(f"buffer_ptr requires element_type and shape, got {element_type=} and {shape=}")
        else:
            self.results[name] = self.destinations[name] = _view_address(buffer_ptr, shape, element_type)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Bind the output `name`, so that each run writes it into `ortvalue`."""
        self.results[name] = self.destinations[name] = ortvalue.get_tensor()

    def get_outputs(self) -> list[OrtValue]:
        """Return the bound outputs, in binding order."""
        return [OrtValue(content, self._output_types.get(name)) for name, content in self.results.items()]

    def get_outputs_as_ortvaluevector(self) -> OrtValueVector:
        """Return the values of `get_outputs` as an OrtValueVector."""
        return OrtValueVector(self.get_outputs())

    def get_array_destinations(self) -> dict[str, np.ndarray]:
        """Return the bound outputs that a run can write directly."""
        return {name: tensor for name, tensor in self.destinations.items() if isinstance(tensor, np.ndarray)}

    def store_results(self, results: Mapping[str, Any]) -> None:
        """Store the bound outputs among a run's `results`, and pack those of sub-byte types."""
        for name in self.results:
            if isinstance(destination := self.destinations.get(name), PackedTensor):
                destination.assign(results[name])
            elif destination is None:
                self.results[name] = pack_result(results[name])

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Return copies of the bound outputs, in binding order."""
        return [None if content is None else content.copy() for content in self.results.values()]

    def clear_binding_inputs(self) -> None:
        """Unbind all inputs."""
        self.feeds = {}

    def clear_binding_outputs(self) -> None:
        """Unbind all outputs."""
        self.destinations, self.results = {}, {}

    def synchronize_inputs(self) -> None:
        """Do nothing, since inputs are never copied asynchronously."""

    def synchronize_outputs(self) -> None:
        """Do nothing, since `run_with_iobinding` is synchronous."""


SessionIOBinding = IOBinding


def _view_address(address: int, shape: Sequence[int], element_type: DTypeLike | int) -> Tensor:
    dtype = to_numeric_dtype(element_type)
    byte_count = count_bytes(shape, dtype)
    if any(size < 0 for size in shape) or (byte_count and not address):
        raise RuntimeError(
            f"expected sizes >= 0 and a non-null buffer_ptr, got shape={list(shape)} and buffer_ptr={address:#x}"
        )
    if not byte_count:
        return allocate_zeros(shape, dtype)
    return view_bytes(np.frombuffer(ffi.buffer(ffi.cast("char *", address), byte_count), UINT8), shape, dtype)
