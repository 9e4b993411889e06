"""Builds training graphs. Tensors that persist between steps are graph inputs, which results overwrite in place."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from kernelrt.distributed import world_size
from kernelrt.dtypes import FLOAT32, FLOAT64, INT64, get_compute_dtype
from kernelrt.errors import InputError
from kernelrt.graph import KernelGraph, Node, TensorSpec
from kernelrt.graph.model.kernel_graph import KERNELRT_DOMAIN, TRAINING_DOMAIN
from kernelrt.training import operators as operators  # The import registers the operators.
from kernelrt.training.losses import Loss
from kernelrt.training.optimizers import Optimizer

PREFIX = f"{TRAINING_DOMAIN}/"
"""The prefix of every tensor name that training adds."""

LR, STEP, ACCUMULATED = (PREFIX + name for name in ("lr", "step", "accumulated"))

TOTAL_WEIGHT = f"{PREFIX}total_weight"
"""The sum of the weights of the batches since the last update."""

UNWEIGHTED = f"{PREFIX}unweighted"
"""Nonzero until the next update if the gradient sums come from a checkpoint of format 1, which has no batch weights."""


def make_key(kind: str, name: str) -> str:
    """Return the name of the tensor of `kind`, such as "momentum", that belongs to the tensor `name`."""
    return f"{PREFIX}{kind}/{name}"


def compute_axis_orders(model: KernelGraph, weights: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """Return the axis order of each of `weights` during training. Conv filters use the order of their gradients."""
    filters = {node.inputs[1] for node in model.nodes if node.op_type == "Conv" and len(node.inputs) > 1}
    axes = {name: tuple(range(len(model.weights[name].shape))) for name in weights}
    return {name: (*order[2:], *order[1::-1]) if name in filters else order for name, order in axes.items()}


def add_loss(model: KernelGraph, loss: str | Loss) -> tuple[KernelGraph, str]:
    """Return `model` with `loss` among its outputs, and the name of that output."""
    outputs, defined = [spec.name for spec in model.outputs], model.collect_defined_names()
    if not isinstance(loss, str | Loss):
        raise InputError(f"loss must be the name of an output, CrossEntropy or MeanSquaredError, not {loss!r}")
    source = loss if isinstance(loss, str) else loss.output or next(iter(outputs), "")
    if source not in defined:
        raise InputError(f"the model has no tensor {source!r} for the loss; its outputs are {outputs}")
    if isinstance(loss, str):
        return attrs.evolve(model, outputs=model.outputs + [TensorSpec(loss)] * (loss not in outputs)), loss
    is_input = any(spec.name == loss.target for spec in model.inputs)
    if conflicts := [name for name in [loss.name] + [loss.target] * (not is_input) if name in defined]:
        raise InputError(
            f"the model already has a tensor named {conflicts[0]!r}; give the loss another `name` or `target`"
        )
    node = Node("Loss", (source, loss.target), (loss.name,), {"loss": loss}, type(loss).__name__, TRAINING_DOMAIN, 1)
    inputs, results = model.inputs + [TensorSpec(loss.target)] * (not is_input), [*model.outputs, TensorSpec(loss.name)]
    return attrs.evolve(model, inputs=inputs, outputs=results, nodes=[*model.nodes, node]), loss.name


@attrs.define
class StepBuilder:
    """A copy of a graph, with methods that each add one part of a training step to it."""

    graph: KernelGraph
    state: dict[str, TensorSpec] = attrs.Factory(dict)
    """The inputs that persist on the device between steps."""
    accumulation_outputs: list[str] = attrs.Factory(list)
    """The outputs that overwrite state in a step that only accumulates gradients."""
    update_outputs: list[str] = attrs.Factory(list)
    """The outputs that overwrite state in a step that updates the weights."""

    @staticmethod
    def from_graph(model: KernelGraph, orders: Mapping[str, Sequence[int]]) -> StepBuilder:
        """Return a builder for `model` in which each weight in `orders` is the input `make_key("weight", name)`.

        Those inputs are float32 or wider, and have the axis orders in `orders`.
        """
        frozen = {name: weight for name, weight in model.weights.items() if name not in orders}
        inputs = [spec for spec in model.inputs if spec.name not in orders]
        graph = attrs.evolve(model, inputs=inputs, outputs=list(model.outputs), weights=frozen, nodes=[], updates={})
        builder = StepBuilder(graph)
        for name, order in orders.items():
            weight, inverse_order = model.weights[name], [*map(order.index, range(len(order)))]
            shape = tuple(weight.shape[axis] for axis in order)
            stored = builder.add_state(TensorSpec(make_key("weight", name), get_compute_dtype(weight.dtype), shape))
            builder.add_node("Weight", [stored], [name], name, dtype=weight.dtype, order=inverse_order)
        graph.nodes += model.nodes
        return builder

    def add_state(self, spec: TensorSpec) -> str:
        """Add `spec` as an input that persists between steps, and return its name."""
        self.graph.inputs.append(self.state.setdefault(spec.name, spec))
        return spec.name

    def add_node(
        self, op_type: str, inputs: Sequence[str], outputs: Sequence[str], name: str, **attributes: Any
    ) -> str:
        domain = KERNELRT_DOMAIN if op_type == "AllReduce" else TRAINING_DOMAIN
        self.graph.nodes.append(Node(op_type, tuple(inputs), tuple(outputs), attributes, name, domain, 1))
        return outputs[0]

    def overwrite_state(self, old: str, new: str, *output_lists: list[str]) -> None:
        """Make the result `new` overwrite the state tensor `old`, and append it to each of `output_lists`."""
        self.graph.updates[new] = old
        for results in output_lists:
            results.append(new)

    def add_seed(self, objective: str, loss: str, scale: float) -> str:
        """Add the gradient that the backward pass of `objective` starts from. Errors refer to it as `loss`."""
        return self.add_node("Seed", [objective], [make_key("seed", loss)], loss, scale=scale)

    def add_gradients(self, upstream: Mapping[str, str], inputs: Sequence[str], strict: bool = True) -> list[str]:
        """Add the gradients of `inputs`, and return their names. `upstream` maps results to their gradients.

        If `strict`, an input that reaches the results only through a node without a gradient is an error.
        """
        names = [make_key("gradient", name) for name in inputs]
        labels = [name.removeprefix(make_key("weight", "")) for name in inputs]
        operands = [*upstream, *upstream.values(), *inputs]
        self.add_node("Gradient", operands, names, "gradient", seeded=len(upstream), labels=labels, strict=strict)
        return names

    def average_over_ranks(self, tensor: str, weight: str) -> str:
        """Return the name of the mean of `tensor` over all ranks. The new nodes are named after `weight`."""
        if world_size() == 1:
            return tensor
        total = self.add_node("AllReduce", [tensor], [make_key("total", tensor)], f"AllReduce of {weight}")
        return self.add_node("Scale", [total], [make_key("mean", tensor)], weight, factor=1 / world_size())

    def apply_batch_weight(self, gradient: str, batch_weight: str, name: str) -> str:
        return self.add_node("WeightedGradient", [gradient, batch_weight], [make_key("weighted", gradient)], name)

    def check_gradient(self, gradient: str, name: str, loss_scale: float) -> str:
        subject, checked = f"the gradient of {name!r}", make_key("checked", gradient)
        return self.add_node("RequireFinite", [gradient], [checked], name, subject=subject, loss_scale=loss_scale)

    def update_statistic(self, name: str, new: str, *output_lists: list[str], across_ranks: bool = False) -> None:
        """Make `new` overwrite the batch-norm statistic `name`, and append the result to each of `output_lists`."""
        new = self.add_node("Scale", [new], [make_key("next", name)], name, factor=1)
        new = self.average_over_ranks(new, name) if across_ranks else new
        checked = self.add_node(
            "RequireFinite", [new], [make_key("checked", name)], name, subject=f"the statistic {name!r}"
        )
        self.overwrite_state(
            make_key("weight", name), self.add_node("Copy", [checked], [make_key("copied", name)], name), *output_lists
        )

    def accumulate_tensor(self, total: TensorSpec, addend: str, name: str) -> str:
        """Add `addend`, or 1 if it is "", to the state `total`, and return the sum. An update resets `total`."""
        summed, cleared = make_key("grown", total.name), make_key("cleared", total.name)
        self.add_node("Accumulate", [self.add_state(total), addend], [summed, cleared], name)
        self.overwrite_state(total.name, summed, self.accumulation_outputs)
        self.overwrite_state(total.name, cleared, self.update_outputs)
        return summed

    def accumulate_gradient(self, gradient: str, name: str) -> str:
        return self.accumulate_tensor(
            attrs.evolve(self.state[make_key("weight", name)], name=make_key("sum", name)), gradient, name
        )

    def accumulate_batch_weight(self, batch_weight: str) -> str:
        """Add the scalar state of an accumulation, and return the sum of `batch_weight` since the last update."""
        self.accumulate_tensor(TensorSpec(ACCUMULATED, INT64, ()), "", "step")
        flag, cleared = self.add_state(TensorSpec(UNWEIGHTED, INT64, ())), make_key("cleared", UNWEIGHTED)
        self.add_node("Accumulate", [flag], ["", cleared], "step")
        self.overwrite_state(flag, cleared, self.update_outputs)
        return self.accumulate_tensor(TensorSpec(TOTAL_WEIGHT, FLOAT32, ()), batch_weight, "step")

    def add_update(
        self, gradients: Mapping[str, str], optimizer: Optimizer, loss_scale: float, total_weight: str
    ) -> None:
        """Add an `optimizer` update for each weight in `gradients`, which is keyed by the model's names.

        The gradients are divided by `loss_scale`, and by the tensor `total_weight` unless that is "".
        """
        self.add_state(TensorSpec(LR, FLOAT64, ()))
        step = self.add_node(
            "Accumulate", [self.add_state(TensorSpec(STEP, INT64, ()))], [make_key("next", STEP)], "step"
        )
        self.overwrite_state(STEP, step, self.update_outputs)
        for name, gradient in gradients.items():
            weight = self.state[make_key("weight", name)]
            if total_weight:
                gradient = self.add_node(
                    "MeanGradient", [gradient, total_weight], [make_key("mean gradient", name)], name
                )
            slots = [self.add_state(attrs.evolve(weight, name=make_key(slot, name))) for slot in optimizer.slots]
            old_names = [weight.name, *slots]
            new_names = [make_key("next", old) for old in old_names]
            operands = [weight.name, gradient, LR, step, *slots]
            self.add_node("Update", operands, new_names, name, optimizer=optimizer, scale=1 / loss_scale)
            for old, new in zip(old_names, new_names, strict=True):
                self.overwrite_state(old, new, self.update_outputs)
