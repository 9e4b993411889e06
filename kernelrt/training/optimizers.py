"""Optimisers, with PyTorch's meanings and defaults."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from kernelrt.errors import InputError
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value


def validate_non_negative(name: str, value: Any, below: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < below:
        raise InputError(f"{name} must be a number in [0, {below}), not {value!r}")
    return float(value)


def create_range_validator(below: float = math.inf) -> Callable[..., float]:
    """Return an attrs validator that accepts numbers in [0, `below`)."""
    return lambda _, field, value: validate_non_negative(field.name, value, below)


@attrs.frozen
class Optimizer:
    """Base class of the update rules. `lr` is the initial value of the trainer's learning rate."""

    lr: float = attrs.field(default=1e-3, validator=create_range_validator())

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the state tensors that the optimiser stores for each weight. They start as zeros."""
        return ()

    def update(self, weight: Value, gradient: Value, lr: Value, step: Value, *slots: Value) -> Sequence[Value]:
        """Return the new `weight` followed by the new `slots`. `step` is the update count, starting at 1."""
        raise NotImplementedError


@attrs.frozen
class SGD(Optimizer):
    """Stochastic gradient descent. `lr`, `momentum`, `dampening`, `weight_decay` and `nesterov` are as in PyTorch.

    Raises InputError for a negative value, or for `nesterov` without momentum or with dampening.
    """

    momentum: float = attrs.field(default=0.0, validator=create_range_validator())
    dampening: float = attrs.field(default=0.0, validator=create_range_validator())
    weight_decay: float = attrs.field(default=0.0, validator=create_range_validator())
    nesterov: bool = False

    def __attrs_post_init__(self) -> None:
        if self.nesterov and (not self.momentum or self.dampening):
            raise InputError(
                "nesterov=True needs momentum > 0 and dampening == 0, "
                f"got momentum={self.momentum} and dampening={self.dampening}"
            )

    @property
    def slots(self) -> tuple[str, ...]:
        return ("momentum",) if self.momentum else ()

    def update(self, weight: Value, gradient: Value, lr: Value, step: Value, *slots: Value) -> Sequence[Value]:
        gradient = gradient + self.weight_decay * weight if self.weight_decay else gradient
        if not slots:
            return [weight - lr * gradient]
        gradient_factor = 1 - self.dampening * (step > 1).astype(step.dtype) if self.dampening else 1
        velocity = self.momentum * slots[0] + gradient_factor * gradient
        return [weight - lr * (gradient + self.momentum * velocity if self.nesterov else velocity), velocity]


@attrs.frozen
class AdamW(Optimizer):
    """Adam with decoupled weight decay. `lr`, `betas`, `eps` and `weight_decay` are as in `torch.optim.AdamW`.

    Raises InputError for a negative value, or unless `betas` is two numbers in [0, 1).
    """

    betas: tuple[float, float] = attrs.field(default=(0.9, 0.999))
    eps: float = attrs.field(default=1e-8, validator=create_range_validator())
    weight_decay: float = attrs.field(default=1e-2, validator=create_range_validator())

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise InputError(f"betas must be two numbers, not {self.betas!r}")
        for beta in self.betas:
            validate_non_negative("each of betas", beta, 1)

    @property
    def slots(self) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def update(self, weight: Value, gradient: Value, lr: Value, step: Value, *slots: Value) -> Sequence[Value]:
        (mean, mean_square), (beta1, beta2) = slots, self.betas
        mean = mean + (1 - beta1) * (gradient - mean)
        mean_square = beta2 * mean_square + (1 - beta2) * (gradient * gradient)
        # 1 - beta**step would lose most of float32's digits.
        corrections = [
            -F.apply_elementwise("expm1", step * (math.log(beta) if beta else -math.inf)) for beta in self.betas
        ]
        change = (lr / corrections[0]) * mean / (F.sqrt(mean_square) * (1 / F.sqrt(corrections[1])) + self.eps)
        return [weight * (1 - lr * self.weight_decay) - change, mean, mean_square]
