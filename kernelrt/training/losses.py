"""Losses that a trainer adds to one of a model's outputs."""

import attrs

from kernelrt.dtypes import FLOAT32, INT64, is_float, is_integer
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import prod
from kernelrt.training.optimizers import create_range_validator


@attrs.frozen
class Loss:
    """Base class of the losses that a trainer adds to a model.

    `output` names the model's tensor to compare, by default its first output. `target` names the new input to compare
    it with, and `name` the resulting scalar.
    """

    output: str | None = None
    target: str = "target"
    name: str = attrs.field(default="loss", kw_only=True)

    def compute_loss(self, output: Value, target: Value) -> Value:
        """Return the scalar to minimise for `output` and `target`."""
        raise NotImplementedError

    def count_terms(self, output: Value, target: Value) -> Value:
        """Return the number of terms that the loss averages, which is the batch's weight within an update."""
        return F.full((), output.size, INT64).astype(FLOAT32)


@attrs.frozen
class MeanSquaredError(Loss):
    """The squared error, averaged over all elements. The target must have the output's shape, without broadcasting."""

    def compute_loss(self, output: Value, target: Value) -> Value:
        error = output - F.require_shape(target, output.shape).astype(output.dtype)
        return (error * error).mean()


@attrs.frozen
class CrossEntropy(Loss):
    """The cross-entropy of logits whose classes are along `axis`, as `torch.nn.CrossEntropyLoss`.

    The target is class indices, without that axis, or probabilities in the logits' shape. Labels equal to
    `ignore_index` are excluded. `label_smoothing` mixes in the uniform distribution, and InputError is raised unless it
    is in [0, 1).
    """

    target: str = "labels"
    axis: int = attrs.field(default=-1, kw_only=True)
    ignore_index: int = attrs.field(default=-100, kw_only=True)
    label_smoothing: float = attrs.field(default=0.0, validator=create_range_validator(below=1), kw_only=True)

    def compute_loss(self, output: Value, target: Value) -> Value:
        logits = F.move_axis(output, self.axis, -1)
        *batch_shape, class_count = logits.shape
        negative_logs = -F.log_softmax(logits, -1)
        if is_float(target.dtype) and target.ndim == output.ndim:
            mask = F.full(batch_shape, 1, logits.dtype)
            probabilities = F.move_axis(F.require_shape(target, output.shape), self.axis, -1).astype(logits.dtype)
            losses = F.where(F.equal(probabilities, 0), 0, probabilities * negative_logs).sum(-1)
        elif is_integer(target.dtype) and target.ndim == len(batch_shape):
            labels = F.require_shape(target, batch_shape).astype(INT64)
            is_ignored = F.equal(labels, self.ignore_index)
            # The gather's bounds check rejects labels that are not class indices.
            valid_labels = F.take(
                F.arange(class_count), F.where(is_ignored, 0, F.where(labels < 0, class_count, labels)), 0
            )
            mask = (~is_ignored).astype(logits.dtype)
            losses = F.where(F.equal(F.arange(class_count), valid_labels[..., None]), negative_logs, 0).sum(-1)
        else:
            raise ShapeError(
                f"requires {self.target!r} to be integers of rank {len(batch_shape)} "
                f"or probabilities of rank {output.ndim}, got {target.dtype} of rank {target.ndim}"
            )
        if self.label_smoothing:
            losses = (1 - self.label_smoothing) * losses + self.label_smoothing * negative_logs.mean(-1)
        # If every label is ignored, the loss is zero, since 0 / 0 would propagate NaN to every weight.
        return F.where(mask > 0, losses, 0).sum() / F.maximum(mask.sum(), 1)

    def count_terms(self, output: Value, target: Value) -> Value:
        if is_float(target.dtype):
            return F.full((), prod(F.move_axis(output, self.axis, -1).shape[:-1]), INT64).astype(FLOAT32)
        return (~F.equal(target.astype(INT64), self.ignore_index)).astype(FLOAT32).sum()
