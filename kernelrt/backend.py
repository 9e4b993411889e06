"""The standard ONNX Backend interface, for tools and test suites that are written against it.

>>> outputs = kernelrt.backend.prepare(model).run([x])
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from kernelrt.errors import DeviceError, InputError, UnsupportedError
from kernelrt.graph import KernelGraph
from kernelrt.graph.operators import check_supported
from kernelrt.runtime import Session, load


class KernelrtRep(BackendRep):
    """A model that `prepare` has loaded."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._names = [spec.name for spec in session.outputs]
        self._outputs = namedtupledict("Outputs", self._names)

    def run(self, inputs: Any, **settings: Any) -> tuple[Any, ...]:
        """Run the model on `inputs`: a dict, a list in the model's input order, or one array.

        `settings` are passed to `Session.run`. The returned outputs can be indexed by position or by name. Raises
        InputError if `inputs` do not match the model.
        """
        results = self.session.run(
            _map_inputs_to_names(inputs, [spec.name for spec in self.session.inputs]), **settings
        )
        return self._outputs(*(results[name] for name in self._names))


class KernelrtBackend(Backend):
    """The ONNX backend. Its methods take the keyword arguments of `kernelrt.load` as `settings`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.upper() in ("CPU", "CPU:0")

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **settings: Any) -> bool:
        """Return whether kernelrt supports `device` and all operators of `model`."""
        try:
            check_supported(KernelGraph.from_onnx(model), settings.get("host_fallback", True))
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **settings: Any) -> KernelrtRep:
        """Load `model` with the `settings` of `kernelrt.load`. Raises DeviceError if `device` is not the CPU."""
        if not cls.supports_device(device):
            raise DeviceError(f"device must be 'CPU' or 'CPU:0', got {device!r}")
        # ONNX's test runner passes its tolerances along with the settings.
        return KernelrtRep(
            load(model, device, **{key: x for key, x in settings.items() if key not in ("rtol", "atol")})
        )

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **settings: Any
    ) -> tuple[Any, ...]:
        """Run `node` alone on `inputs`. The setting `opset_version` defaults to the newest version."""
        input_names, output_names = ([*filter(None, names)] for names in (node.input, node.output))
        feeds = _map_inputs_to_names(inputs, input_names)
        input_infos, output_infos = (
            [*map(helper.make_empty_tensor_value_info, names)] for names in (dict.fromkeys(input_names), output_names)
        )
        newest_version = onnx.defs.C.schema_version_map().get(node.domain, (1, 1))[1]
        opset = helper.make_opsetid(node.domain, settings.pop("opset_version", newest_version))
        model = helper.make_model(helper.make_graph([node], "node", input_infos, output_infos), opset_imports=[opset])
        return cls.prepare(model, device, **settings).run(feeds)


def _map_inputs_to_names(inputs: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    inputs = [inputs] if isinstance(inputs, np.ndarray) else inputs
    if len(inputs) > len(names):
        raise InputError(f"the model takes {len(names)} inputs, but was given {len(inputs)}")
    return dict(zip(names, inputs, strict=False))


is_compatible, supports_device = KernelrtBackend.is_compatible, KernelrtBackend.supports_device
prepare, run_model, run_node = KernelrtBackend.prepare, KernelrtBackend.run_model, KernelrtBackend.run_node
