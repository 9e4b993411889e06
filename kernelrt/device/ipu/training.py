"""Training on shards: each one's forward, backward and update programs, and the state that they share.

A shard keeps only its inputs for a micro-batch, and its backward program computes the rest again.
"""

import collections
import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

import attrs
import numpy as np

from kernelrt.device.ipu.micro_batching import Arrays
from kernelrt.device.ipu.pipeline import Phase, Pipeline
from kernelrt.device.ipu.strategy import IpuStrategy
from kernelrt.dtypes import FLOAT32, is_float
from kernelrt.graph import KernelGraph, Node, TensorSpec
from kernelrt.runtime.device_api.node_assignment import RANDOM_OPERATOR_PREFIXES
from kernelrt.training.modes import expose_running_statistics
from kernelrt.training.objective import build_objective
from kernelrt.training.parameters import select_parameters
from kernelrt.training.step_builder import LR, STEP, TOTAL_WEIGHT, StepBuilder, compute_axis_orders, make_key
from kernelrt.training.trainer_state import StateLayout, get_weight_name
from kernelrt.training.untying import Ties

SUM_PREFIX = make_key("sum", "")


class ShardedTraining:
    """Builds and runs the training phases of a sharded model.

    Between `upload_state` and `download_state`, the state on the chips is newer than `host_state`.
    """

    def __init__(self, model: KernelGraph, loss: str, strategy: IpuStrategy, ties: Ties) -> None:
        assert strategy.optimizer is not None
        self._model, self._loss, self._strategy, self._optimizer = model, loss, strategy, strategy.optimizer
        self._trainable = select_parameters(model, loss, strategy.trainable, ties).trainable[::-1]
        forward, self._statistics = expose_running_statistics(model)
        batch_count = strategy.gradient_accumulation * strategy.replicas
        self.objective = build_objective(forward, loss, batch_count, self._trainable)
        self._layout = StateLayout(compute_axis_orders(model, [*self._trainable, *self._statistics]))
        self._specs: dict[int, dict[str, TensorSpec]] = collections.defaultdict(dict)
        self.update_phases: list[Phase] = []
        self.host_state: Arrays = {}
        """The weights and the optimiser's state, with their axes in the model's order."""

    @property
    def copy_counts(self) -> dict[str, int]:
        """The tensor count per trained weight: the weight, its gradient, the gradient sum and the optimiser's slots."""
        return dict.fromkeys(self._trainable, 3 + len(self._optimizer.slots))

    @property
    def required_tensors(self) -> list[str]:
        """The tensors of `objective.graph` that an update needs."""
        return [*filter(None, [self.objective.name, self.objective.term_count])]

    # ---- Building

    def build_phases(self, shards: Sequence[KernelGraph]) -> list[Phase]:
        """Return the forward phases of `shards`, then their backward phases. The last shard has one phase for both."""
        last, dependent = len(shards) - 1, _find_dependent_tensors(self._trainable, shards)
        phases = []
        for shard_index, shard in enumerate(shards[:last]):
            builder = self._create_builder(shard)
            self._update_statistics(builder)
            phases.append(self._create_phase(shard_index, builder, [spec.name for spec in shard.outputs], shard_index))
        upstream: dict[str, str] = {}
        boundary_specs = {spec.name: spec for shard in shards for spec in shard.inputs if spec.name in dependent}
        for shard_index, shard in reversed(list(enumerate(shards))):
            builder = self._create_builder(shard)
            results = self._add_backward(builder, shard, shard_index, boundary_specs, upstream, strict=not last)
            if shard_index == last:
                self._update_statistics(builder)
            # To reproduce the forward phase's random numbers, the backward phase must run all its random operators.
            if shard_index == last or (
                builder.accumulation_outputs
                and any(node.op_type.startswith(RANDOM_OPERATOR_PREFIXES) for node in shard.nodes)
            ):
                results += [spec.name for spec in shard.outputs]
            if results or builder.accumulation_outputs:
                phases.append(self._create_phase(shard_index, builder, results, 2 * last - shard_index))
            self._add_update(shard, shard_index)
        self.host_state = {
            name: self._create_initial_value(spec) for specs in self._specs.values() for name, spec in specs.items()
        }
        self.host_state = {name: array for name, array in self.host_state.items() if not name.startswith(SUM_PREFIX)}
        self.host_state[LR] = np.array(self._optimizer.lr, np.float64)
        return phases

    def _create_builder(self, shard: KernelGraph) -> StepBuilder:
        return StepBuilder.from_graph(
            shard, {name: x for name, x in self._layout.orders.items() if name in shard.weights}
        )

    def _create_phase(self, shard_index: int, builder: StepBuilder, results: Sequence[str], tick: int) -> Phase:
        self._specs[shard_index] |= builder.state
        return Phase(
            shard_index,
            attrs.evolve(builder.graph, outputs=[*map(TensorSpec, [*results, *builder.accumulation_outputs])]),
            tick,
        )

    def _update_statistics(self, builder: StepBuilder) -> None:
        defined = builder.graph.collect_defined_names()
        for name, next_name in self._statistics.items():
            if next_name in defined:
                builder.update_statistic(name, next_name, builder.accumulation_outputs)

    def _add_backward(
        self,
        builder: StepBuilder,
        shard: KernelGraph,
        shard_index: int,
        boundary_specs: Mapping[str, TensorSpec],
        upstream: dict[str, str],
        strict: bool,
    ) -> list[str]:
        """Add the backward pass of `shard` to `builder`, and return the names of its input gradients.

        `upstream` maps each boundary tensor to its gradient from the later shards, and is updated in place.
        """
        defined = shard.collect_defined_names()
        received = [spec.name for spec in shard.inputs if spec.name in boundary_specs]
        seeds = {name: gradient for name, gradient in upstream.items() if name in defined}
        builder.graph.inputs += [attrs.evolve(boundary_specs[name], name=gradient) for name, gradient in seeds.items()]
        objective, term_count, loss_scale = self.objective.name, self.objective.term_count, self._strategy.loss_scaling
        if any(objective in node.outputs for node in shard.nodes):
            seed = builder.add_seed(objective, self._loss, loss_scale)
            if objective in seeds:
                seed = builder.add_node("Accumulate", [seed, seeds[objective]], [make_key("whole", seed)], self._loss)
            seeds[objective] = seed
        trainable = self._get_trainable_weights(shard)
        sources = [*received, *(make_key("weight", name) for name in trainable)]
        gradients = builder.add_gradients(seeds, sources, strict) if sources else []
        if trainable and term_count and term_count not in defined:
            builder.graph.inputs.append(TensorSpec(term_count, FLOAT32, ()))
        for name, gradient in zip(trainable, gradients[len(received) :], strict=True):
            gradient = builder.apply_batch_weight(gradient, term_count, name) if term_count else gradient
            builder.accumulate_gradient(builder.check_gradient(gradient, name, loss_scale), name)
        for name, gradient in zip(received, gradients, strict=False):
            upstream[name] = make_key(f"gradient from shard {shard_index}", name)
            builder.graph.nodes.append(Node("Identity", (gradient,), (upstream[name],), {}, "gradient"))
        return [upstream[name] for name in received]

    def _get_trainable_weights(self, shard: KernelGraph) -> list[str]:
        return [name for name in self._trainable if name in shard.weights]

    def _add_update(self, shard: KernelGraph, shard_index: int) -> None:
        if trainable := self._get_trainable_weights(shard):
            builder = self._create_builder(KernelGraph(weights={x: shard.weights[x] for x in trainable}))
            sums = {name: builder.add_state(self._specs[shard_index][SUM_PREFIX + name]) for name in trainable}
            builder.graph.inputs.append(TensorSpec(TOTAL_WEIGHT, FLOAT32, ()))
            builder.add_update(sums, self._optimizer, self._strategy.loss_scaling, TOTAL_WEIGHT)
            self.update_phases.append(self._create_phase(shard_index, builder, builder.update_outputs, 0))

    def _create_initial_value(self, spec: TensorSpec) -> np.ndarray:
        return self._layout.to_model_order(spec.name, self._layout.create_initial_value(spec, self._model))

    # ---- Running

    def upload_state(self, pipeline: Pipeline) -> None:
        for phase in self.update_phases:
            pipeline.load_phase(phase)
        for shard, specs in self._specs.items():
            for name, spec in specs.items():
                array = self._layout.to_training_order(
                    name, self.host_state[name] if name in self.host_state else self._create_initial_value(spec)
                )
                for chip in pipeline.get_shard_chips(shard):
                    chip.state[name] = chip.device.to_device(array)

    def download_state(self, pipeline: Pipeline) -> None:
        """Copy the chips' state to `host_state`. Replicas have equal weights; statistics come from the first."""
        state = {name: address for chip in reversed(pipeline.chips) for name, address in chip.state.items()}
        self.host_state = {
            name: self._layout.to_model_order(name, state[name].storage).copy() for name in self.host_state
        }

    def run_update(
        self,
        pipeline: Pipeline,
        phases: Sequence[Phase],
        batches: Sequence[Arrays],
        fetch: Sequence[str],
        first_index: int,
    ) -> list[Arrays]:
        """Run `batches` and update the weights once. The state is unchanged unless every micro-batch succeeds."""
        sums = collections.defaultdict(list)
        for chip in pipeline.chips:
            for name, address in chip.state.items():
                if name.startswith(SUM_PREFIX):
                    sums[name].append(address.storage)
                    sums[name][-1].fill(0)
                # The streams are idle, and any earlier failure has been raised.
                address.ready_event = None
        term_count, statistics = self.objective.term_count, {make_key("weight", name) for name in self._statistics}
        with _restore_on_error(pipeline, statistics, BaseException):
            results = pipeline.run(phases, batches, [*fetch, term_count] if term_count else fetch, first_index)
        total_weight = sum(float(result.pop(term_count, 1)) for result in results)
        # This simulates the all-reduce among replicas, and among shards that share a weight.
        for total, *others in sums.values():
            for other in others:
                total += other
            for other in others:
                other[...] = total
        updates = [(chip, phase) for phase in self.update_phases for chip in pipeline.get_shard_chips(phase.shard)]
        update_count = int(updates[0][0].state[STEP].storage)

        def apply_updates() -> None:
            pipeline.synchronize()
            for chip, phase in updates:
                if int(chip.state[STEP].storage) == update_count:
                    chip.enqueue_phase(phase, {TOTAL_WEIGHT: np.array(total_weight, FLOAT32)}, first_index)
            pipeline.synchronize()

        try:
            apply_updates()
        except KeyboardInterrupt:
            # Without a retry, some chips would remain one update behind the others.
            apply_updates()
            raise
        return results

    def make_step_atomic(self, pipeline: Pipeline) -> contextlib.AbstractContextManager[None]:
        """Return a context that undoes a step's earlier updates if a later one fails."""
        return _restore_on_error(pipeline, self.host_state if self._strategy.batches_per_step > 1 else (), Exception)

    def set_lr(self, lr: float, pipeline: Pipeline | None) -> None:
        self.host_state[LR] = np.array(lr, np.float64)
        for chip in pipeline.chips if pipeline else ():
            if LR in chip.state:
                chip.state[LR].storage[...] = lr

    # ---- The host's copy

    @property
    def weights(self) -> Arrays:
        """The trained weights and statistics, with the model's names and dtypes."""
        state = {name: self.host_state.get(make_key("weight", name)) for name in self._layout.orders}
        return {name: x.astype(self._model.weights[name].dtype) for name, x in state.items() if x is not None}

    @property
    def optimizer_state(self) -> Arrays:
        """The optimiser's slots, and the update count."""
        return {
            name: x
            for name, x in self.host_state.items()
            if name not in (LR, make_key("weight", get_weight_name(name)))
        }


@contextlib.contextmanager
def _restore_on_error(pipeline: Pipeline, names: Collection[str], error_type: type[BaseException]) -> Iterator[None]:
    """Copy these tensors of the chips' state, and write them back if the block raises `error_type`."""
    tensors = [address.storage for chip in pipeline.chips for name, address in chip.state.items() if name in names]
    snapshots = [tensor.copy() for tensor in tensors]
    try:
        yield
    except error_type:
        for tensor, snapshot in zip(tensors, snapshots, strict=True):
            tensor[...] = snapshot
        raise


def _find_dependent_tensors(weights: Collection[str], shards: Sequence[KernelGraph]) -> set[str]:
    """Return the tensors of `shards` through which a gradient may reach `weights`."""
    dependent = set(weights)
    for shard in shards:
        dependent -= {spec.name for spec in shard.inputs if spec.dtype is not None and not is_float(spec.dtype)}
        for node in shard.nodes:
            if node.op_type not in ("Shape", "Size") and not dependent.isdisjoint(node.reads):
                dependent.update(node.outputs)
    return dependent
