"""The optimiser operators of ai.onnx.preview.training. Trainer uses the separate ones in kernelrt/training/."""

from collections.abc import Callable, Sequence

from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.operators.registry import get_choice, onnx_op
from kernelrt.graph.shape_constraints import ShapeError

TRAINING = "ai.onnx.preview.training"


def _update_weights(
    update: Callable[..., Sequence[Value]], tensors: Sequence[Value], tensors_per_weight: int
) -> list[Value]:
    """Apply `update` to each weight. `tensors` and the results list all weights, then all gradients, and so on."""
    weight_count, remainder = divmod(len(tensors), tensors_per_weight)
    if remainder:
        raise ShapeError(f"requires {tensors_per_weight} tensors for each weight, got {len(tensors)} tensors")
    updated = [update(*tensors[index::weight_count]) for index in range(weight_count)]
    return [value for group in zip(*updated, strict=True) for value in group]


@onnx_op(domain=TRAINING)
def Adagrad(
    rate: Value,
    step: Value,
    *tensors: Value,
    decay_factor: float = 0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
) -> list[Value]:
    def update_weight(x: Value, gradient: Value, squares: Value) -> list[Value]:
        gradient = norm_coefficient * x + gradient
        squares = squares + gradient * gradient
        decayed = rate.astype(x.dtype) / (1 + step.astype(x.dtype) * decay_factor)
        return [x - decayed * gradient / (F.sqrt(squares) + epsilon), squares]

    return _update_weights(update_weight, tensors, 3)


@onnx_op(domain=TRAINING)
def Momentum(
    rate: Value, step: Value, *tensors: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Value]:
    def update_weight(x: Value, gradient: Value, velocity: Value) -> list[Value]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + F.where(step > 0, beta * gradient, gradient)
        direction = get_choice("mode", mode, {"standard": velocity, "nesterov": gradient + alpha * velocity})
        return [x - rate.astype(x.dtype) * direction, velocity]

    return _update_weights(update_weight, tensors, 3)


@onnx_op(domain=TRAINING)
def Adam(
    rate: Value,
    step: Value,
    *tensors: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
    norm_coefficient_post: float = 0,
) -> list[Value]:
    def update_weight(x: Value, gradient: Value, mean: Value, squares: Value) -> list[Value]:
        gradient, step_count = norm_coefficient * x + gradient, step.astype(x.dtype)
        mean, squares = alpha * mean + (1 - alpha) * gradient, beta * squares + (1 - beta) * gradient * gradient
        correction = F.where(step > 0, F.sqrt(1 - beta**step_count) / (1 - alpha**step_count), 1)
        updated = x - rate.astype(x.dtype) * correction * mean / (F.sqrt(squares) + epsilon)
        return [(1 - norm_coefficient_post) * updated, mean, squares]

    return _update_weights(update_weight, tensors, 4)
