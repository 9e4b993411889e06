"""The nodes that training adds to a graph."""

import math
from collections.abc import Sequence

import numpy as np

from kernelrt.dtypes import FLOAT32, INT64, is_float
from kernelrt.errors import ModelError, UnsupportedError
from kernelrt.graph import autodiff
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.casts import widen_tensor
from kernelrt.graph.core.scope import get_assumptions
from kernelrt.graph.core.value import Value
from kernelrt.graph.model.kernel_graph import TRAINING_DOMAIN, Node
from kernelrt.graph.operators import onnx_op
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.training.losses import Loss
from kernelrt.training.optimizers import Optimizer


@onnx_op(domain=TRAINING_DOMAIN)
def Weight(stored: Value, *, dtype: np.dtype, order: Sequence[int]) -> Value:
    """Convert the training copy `stored` to the model's `dtype` and axis `order`."""
    return F.transpose(stored, order).astype(dtype)


@onnx_op("Loss", domain=TRAINING_DOMAIN)
def apply_loss(output: Value, target: Value, *, loss: Loss, node: Node) -> list[Value]:
    """Return the loss and, if `node` has a second output, the number of terms that it averages."""
    if not is_float(output.dtype):
        raise ShapeError(f"requires a floating-point output, got {output.dtype}")
    return [
        loss.compute_loss(widen_tensor(output), target),
        *(loss.count_terms(output, target) for _ in node.outputs[1:]),
    ]


@onnx_op(domain=TRAINING_DOMAIN)
def ElementCount(x: Value) -> Value:
    return F.full((), x.size, INT64).astype(FLOAT32)


@onnx_op(domain=TRAINING_DOMAIN)
def LabelCount(labels: Value, class_weights: Value | None = None, *, ignore_index: int | None = None) -> Value:
    """Return the divisor of a NegativeLogLikelihoodLoss or SoftmaxCrossEntropyLoss whose reduction is "mean"."""
    labels = labels.astype(INT64)
    is_ignored = F.full(labels.shape, False) if ignore_index is None else F.equal(labels, ignore_index)
    if class_weights is None:
        return (~is_ignored).astype(FLOAT32).sum()
    return F.where(is_ignored, 0, F.take(class_weights.astype(FLOAT32), F.where(is_ignored, 0, labels), 0)).sum()


@onnx_op(domain=TRAINING_DOMAIN)
def DivisorCount(divisor: Value) -> Value:
    """Return the count by which a model divides a sum, as a float32 scalar."""
    return abs(divisor.astype(FLOAT32)).sum()


@onnx_op(domain=TRAINING_DOMAIN)
def ScaleSum(total: Value, unweighted: Value | None = None, *, batch_count: int) -> Value:
    """Multiply a summed loss by `batch_count`, so that the mean over that many batches is their sum."""
    scaled = total * batch_count
    return scaled if unweighted is None else F.where(unweighted > 0, total, scaled)


@onnx_op(domain=TRAINING_DOMAIN)
def BatchWeight(term_count: Value | None = None, unweighted: Value | None = None) -> Value:
    """Return a batch's weight in its update: `term_count`, or 1 if that is omitted or `unweighted` is set."""
    weight = F.full((), 1, FLOAT32) if term_count is None else term_count
    return weight if unweighted is None else F.where(unweighted > 0, 1, weight)


@onnx_op(domain=TRAINING_DOMAIN)
def WeightedGradient(gradient: Value, batch_weight: Value) -> Value:
    """Multiply `gradient` by `batch_weight`. A batch without terms contributes zeros, even if its loss is 0 / 0."""
    return F.where(F.equal(batch_weight, 0), 0, gradient * batch_weight.astype(gradient.dtype))


@onnx_op(domain=TRAINING_DOMAIN)
def MeanGradient(total: Value, total_weight: Value) -> Value:
    return total * (1 / F.where(F.equal(total_weight, 0), 1, total_weight).astype(total.dtype))


@onnx_op(domain=TRAINING_DOMAIN)
def RequireFinite(x: Value, *, subject: str, loss_scale: float | None = None) -> Value:
    """Fail the run unless `x` is finite. For a gradient, `loss_scale` is set and the square must be finite too.

    The result is stored, which separates the check from the tasks that overwrite the state and orders it before them.
    """
    max_value = float(np.finfo(x.dtype).max)
    limit = max_value if loss_scale is None else min(max_value, math.sqrt(max_value) * loss_scale)
    message = f"{subject} is infinite, NaN or too large, so the step changed nothing; check the feeds and lr"
    return P.STORE(P.Require("require", message)(abs(x) < limit, x))


@onnx_op(domain=TRAINING_DOMAIN)
def Seed(loss: Value, *, scale: float, node: Node) -> Value:
    """Return the gradient that the backward pass of `loss` starts from, which is `scale`."""
    if not is_float(loss.dtype) or not all(
        get_assumptions().decide(size, "==", 1, default=True) for size in loss.shape
    ):
        advice = "to add a loss to it, pass CrossEntropy or MeanSquaredError as `loss`"
        raise ModelError(f"the loss {node.name!r} must be a floating-point scalar, but is {loss!r}; {advice}")
    return F.full(loss.shape, scale, loss.dtype)


@onnx_op(domain=TRAINING_DOMAIN)
def Gradient(*operands: Value, seeded: int, labels: Sequence[str], strict: bool) -> list[Value]:
    """Return the gradient of each input. `operands` has `seeded` results, then their gradients, then the inputs.

    `labels` names the inputs in errors. If `strict`, an input that reaches the results only through a node without a
    gradient raises UnsupportedError.
    """
    results, seeds, inputs = operands[:seeded], operands[seeded : 2 * seeded], operands[2 * seeded :]
    upstream: dict[Value, Value] = {}
    for result, seed in zip(results, seeds, strict=True):
        upstream[result] = upstream[result] + seed if result in upstream else seed.astype(result.dtype)
    # Lowering may have wrapped an input in a remap that restates its sizes.
    sources = [*map(P.get_base, inputs)]
    gradients = autodiff.backpropagate(upstream, sources)
    for label, source, gradient in zip(labels, sources, gradients, strict=True):
        if strict and gradient is None and (barrier := autodiff.find_gradient_blocker(source, upstream)) is not None:
            raise UnsupportedError(
                f"the weight {label!r} reaches the loss only through node {autodiff.format_origin_nodes(barrier)}, "
                "which has no gradient; leave it out of `trainable`"
            )
    pairs = zip(inputs, gradients, strict=True)
    return [F.full(x.shape, 0, x.dtype) if gradient is None else gradient.reshape(*x.shape) for x, gradient in pairs]


@onnx_op(domain=TRAINING_DOMAIN)
def Scale(x: Value, *, factor: float) -> Value:
    return widen_tensor(x) * factor


@onnx_op(domain=TRAINING_DOMAIN)
def Copy(x: Value) -> Value:
    """Copy `x` in a separate task, so that it is complete and checked before it overwrites the state."""
    return P.COPY(x)


@onnx_op(domain=TRAINING_DOMAIN)
def Accumulate(total: Value, addend: Value | None = None) -> list[Value]:
    """Return `total` plus `addend`, which defaults to 1, and zeros of the same type for resetting the total."""
    return [total + (1 if addend is None else addend.astype(total.dtype)), F.full(total.shape, 0, total.dtype)]


@onnx_op(domain=TRAINING_DOMAIN)
def Update(
    weight: Value, gradient: Value, lr: Value, step: Value, *slots: Value, optimizer: Optimizer, scale: float
) -> Sequence[Value]:
    gradient, lr, step = (x.astype(weight.dtype) for x in (gradient, lr, step))
    return optimizer.update(weight, gradient * scale, lr, step, *slots)
