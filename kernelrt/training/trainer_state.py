"""Helpers for the state that a trainer stores on its device: weights, statistics and the optimiser's slots."""

from collections.abc import Mapping

import attrs
import numpy as np

from kernelrt.graph import KernelGraph, TensorSpec
from kernelrt.graph.weights import Weight
from kernelrt.training.step_builder import PREFIX, make_key


def get_weight_name(name: str) -> str:
    """Return the name of the weight that the state tensor `name` belongs to, or "" if there is none."""
    return name.removeprefix(PREFIX).partition("/")[2]


@attrs.frozen
class StateLayout:
    """Converts the state's tensors between the order of axes that they are trained in and the model's own."""

    orders: Mapping[str, tuple[int, ...]]

    def to_training_order(self, name: str, array: np.ndarray) -> np.ndarray:
        return array.transpose(self.orders.get(get_weight_name(name)))

    def to_model_order(self, name: str, array: np.ndarray) -> np.ndarray:
        return array.transpose(np.argsort(self.orders.get(get_weight_name(name), range(array.ndim))).tolist())

    def create_initial_value(self, spec: TensorSpec, model: KernelGraph) -> np.ndarray:
        """Return the initial value of the state tensor `spec`: the weight in `model`, or zeros for any other state."""
        if spec.name == make_key("weight", weight_name := get_weight_name(spec.name)):
            return self.to_training_order(spec.name, model.weights[weight_name].read()).astype(spec.dtype, copy=False)
        return np.broadcast_to(np.zeros((), spec.dtype), spec.shape)  # type: ignore[arg-type]


def replace_weights(model: KernelGraph, arrays: Mapping[str, np.ndarray]) -> KernelGraph:
    return attrs.evolve(
        model, weights=model.weights | {name: Weight.from_array(array) for name, array in arrays.items()}
    )


def remove_training_state(model: KernelGraph) -> KernelGraph:
    """Return `model` without the initialisers that an .onnx checkpoint adds."""
    return attrs.evolve(model, weights={name: x for name, x in model.weights.items() if not name.startswith(PREFIX)})
