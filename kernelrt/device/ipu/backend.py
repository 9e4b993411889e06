"""IpuBackend, the interface for frameworks. It compiles a graph under a strategy, and runs it on IPU chips."""

import contextlib
import os
import threading
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import attrs
import numpy as np

from kernelrt.device.ipu.micro_batching import Arrays, Batching
from kernelrt.device.ipu.pipeline import Phase, Pipeline, get_ipu_runtime
from kernelrt.device.ipu.runtime import IpuOptions
from kernelrt.device.ipu.sharding import shard_graph
from kernelrt.device.ipu.strategy import IpuStrategy
from kernelrt.device.ipu.training import ShardedTraining
from kernelrt.dtypes import is_float
from kernelrt.errors import DeviceError, InputError
from kernelrt.graph import KernelGraph, TensorSpec
from kernelrt.graph.lowering.driver import find_needed_nodes
from kernelrt.graph.model.kernel_graph import TRAINING_DOMAIN, ModelSource
from kernelrt.graph.model.name_patterns import Names, to_name_tuple
from kernelrt.graph.operators import check_supported
from kernelrt.runtime import Program
from kernelrt.runtime.compilation.variants import validate_fetch
from kernelrt.runtime.feed_validation import get_required_inputs
from kernelrt.runtime.partitioning.partitioner import partition_graph
from kernelrt.runtime.partitioning.placement import Placement
from kernelrt.training import Loss
from kernelrt.training.modes import switch_to_inference
from kernelrt.training.optimizers import validate_non_negative
from kernelrt.training.parameters import prepare_model
from kernelrt.training.step_builder import LR, add_loss
from kernelrt.training.trainer_state import replace_weights


@attrs.define
class _CompiledModel:
    """The result of `IpuBackend.compile`. It remains valid while the chips are detached."""

    model: KernelGraph
    fetch: tuple[str, ...]
    batching: Batching
    shards: list[KernelGraph]
    phases: list[Phase]
    training: ShardedTraining | None
    micro_batch_count: int = 0


class IpuBackend:
    """Runs or trains one model on one or more IPU chips.

    `strategy` is an IpuStrategy, by default inference on one chip. `scope` maps names to host arrays: `compile` reads
    it, and `weights_to_host` writes it. Raises InputError if either has another type.
    """

    def __init__(self, strategy: IpuStrategy | None = None, scope: MutableMapping[str, Any] | None = None) -> None:
        if not isinstance(strategy, IpuStrategy | None):
            raise InputError(f"strategy must be an IpuStrategy, not {type(strategy).__name__}")
        if not isinstance(scope, MutableMapping | None):
            raise InputError(f"scope must be a mutable mapping from names to arrays, not {type(scope).__name__}")
        self._strategy, self.scope = strategy or IpuStrategy(), scope
        self._lock = threading.RLock()
        self._compiled: _CompiledModel | None = None
        self._pipeline: Pipeline | None = None

    @property
    def strategy(self) -> IpuStrategy:
        """The strategy that was passed to the constructor."""
        return self._strategy

    def compile(
        self, graph: ModelSource | KernelGraph, feed_list: Names | None = None, fetch_list: Names | None = None
    ) -> None:
        """Shard and compile `graph`, and load it onto free chips.

        `feed_list` and `fetch_list` name the inputs and results of `run`, by default the model's inputs and outputs.

        Raises InputError if the lists, the scope or the strategy do not match the model, UnsupportedError for a node
        that the IPU cannot run, OutOfMemoryError if a shard does not fit, and DeviceError if a model is already
        compiled or too few chips are free.
        """
        with self._lock:
            if self._compiled is not None:
                raise DeviceError("the back end has already compiled a model; call reset first")
            strategy, scope = self._strategy, self.scope or {}
            feed_names = None if feed_list is None else [*to_name_tuple(feed_list)]
            model = graph if isinstance(graph, KernelGraph) else KernelGraph.from_onnx(graph)
            check_supported(model)
            training = None
            if strategy.optimizer is None:
                unsplit = model = _bind_scope(model, scope, feed_names)
            else:
                model, ties = prepare_model(model, strategy.trainable)
                model = _bind_scope(model, scope, feed_names)
                training = ShardedTraining(*add_loss(model, strategy.loss), strategy, ties)
                unsplit = training.objective.graph
                if trained := training.copy_counts.keys() & set(feed_names or ()):
                    raise InputError(f"feed_list has {min(trained)!r}, which is being trained and cannot be fed")
            fetch = validate_fetch(unsplit, to_name_tuple(fetch_list or ()) or [spec.name for spec in unsplit.outputs])
            unsplit = _extract_subgraph(
                unsplit, feed_names, [*fetch, *training.required_tensors] if training else fetch, strategy
            )
            batching = Batching.from_graph(unsplit, strategy)
            unsplit.inputs = batching.get_input_specs(batching.row_count)
            shards = shard_graph(unsplit, strategy, training.copy_counts if training else {})
            phases = (
                training.build_phases(shards)
                if training
                else [Phase(index, shard, index) for index, shard in enumerate(shards)]
            )
            if training and scope.keys() >= (state := training.optimizer_state).keys():
                training.host_state |= {
                    name: _copy_from_scope(scope, name, x.dtype, x.shape) for name, x in state.items()
                }
            self._attach(compiled := _CompiledModel(model, fetch, batching, shards, phases, training))
            self._compiled = compiled

    def _attach(self, compiled: _CompiledModel) -> Pipeline:
        if self._pipeline is None:
            pipeline = Pipeline(self._strategy)
            try:
                if compiled.training:
                    # The state is uploaded first, so that each phase's memory check includes it.
                    compiled.training.upload_state(pipeline)
                for phase in compiled.phases:
                    pipeline.load_phase(phase)
            except BaseException:
                pipeline.close()
                raise
            self._pipeline = pipeline
        return self._pipeline

    @property
    def _compiled_model(self) -> _CompiledModel:
        if self._compiled is None:
            raise DeviceError("the back end has no model; call compile first")
        return self._compiled

    def run(self, feeds: Mapping[str, Any]) -> Arrays:
        """Run one step on `feeds`, and return the fetched tensors of all its micro-batches, concatenated.

        In training, each result is computed before its batch's update. Raises InputError for invalid feeds, and
        DeviceError if no model is compiled, float16 overflows or a gradient is not finite.
        """
        with self._lock:
            compiled = self._compiled_model
            batches, pipeline = compiled.batching.split_feeds(feeds), self._attach(compiled)
            group_size = len(batches) // self._strategy.batches_per_step if compiled.training else len(batches)
            results, training = list[Arrays](), compiled.training
            with training.make_step_atomic(pipeline) if training else contextlib.nullcontext():
                for start in range(0, len(batches), group_size):
                    first_index = compiled.micro_batch_count + start
                    arguments = compiled.phases, batches[start : start + group_size], compiled.fetch, first_index
                    results += training.run_update(pipeline, *arguments) if training else pipeline.run(*arguments)
            compiled.micro_batch_count += len(batches)
            return compiled.batching.join_results(results)

    def _build_current_model(self) -> KernelGraph:
        model, training = self._compiled_model.model, self._compiled_model.training
        if training and self._pipeline:
            training.download_state(self._pipeline)
        return replace_weights(switch_to_inference(model), training.weights) if training else model

    def weights_to_host(self) -> Arrays:
        """Return copies of the current initialisers by name, and write them and the optimiser's state to the scope."""
        with self._lock:
            weights = {name: np.array(weight.read()) for name, weight in self._build_current_model().weights.items()}
            if self.scope is not None:
                state = self._compiled_model.training.optimizer_state if self._compiled_model.training else {}
                self.scope.update(weights | {name: array.copy() for name, array in state.items()})
            return weights

    def save_model_proto(self, path: str | os.PathLike[str]) -> None:
        """Write the model with its current weights to `path` atomically, as standard ONNX for inference."""
        with self._lock:
            self._build_current_model().save(path)

    def detach(self) -> None:
        """Free the chips. The back end keeps the weights and the optimiser's state, and the next run attaches again."""
        with self._lock:
            if self._pipeline and self._compiled_model.training:
                self._compiled_model.training.download_state(self._pipeline)
            self._close_pipeline()

    def reset(self) -> None:
        """Free the chips and discard the model, with any training that was not saved or written to the scope."""
        with self._lock:
            self._close_pipeline()
            self._compiled = None

    def _close_pipeline(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline:
            pipeline.close()

    @property
    def _training(self) -> ShardedTraining:
        if (training := self._compiled_model.training) is None:
            raise DeviceError("lr requires a strategy with an optimizer, but strategy.optimizer is None")
        return training

    @property
    def lr(self) -> float:
        """The learning rate. Setting it compiles nothing."""
        return float(self._training.host_state[LR])

    @lr.setter
    def lr(self, lr: float) -> None:
        with self._lock:
            self._training.set_lr(validate_non_negative("lr", lr), self._pipeline)

    @property
    def placement(self) -> list[Placement]:
        """The name and the nodes of each attached chip, ordered by replica."""
        with self._lock:
            chips, shard_count = self._pipeline.chips if self._pipeline else [], self._strategy.shard_count
            nodes = [
                tuple(node.name for node in self._compiled_model.shards[index % shard_count].nodes)
                for index in range(len(chips))
            ]
            return [Placement(chip.device.name, node_names) for chip, node_names in zip(chips, nodes, strict=True)]

    @property
    def programs(self) -> list[Program]:
        """The programs of the attached chips. Print one to see its tasks and supersteps."""
        with self._lock:
            chips = self._pipeline.chips if self._pipeline else []
            return [program for chip in chips for program in chip.programs.values()]


def _copy_from_scope(scope: Mapping[str, Any], name: str, dtype: np.dtype | None, shape: Any) -> np.ndarray:
    """Return a copy of `scope[name]` as `dtype`, after checking its type. Symbolic sizes in `shape` match any size."""
    array, expected = np.asarray(scope[name]), TensorSpec(name, dtype, shape)
    sizes = zip(shape or (), array.shape, strict=False)
    shape_matches = shape is None or (len(shape) == array.ndim and all(a == b for a, b in sizes if isinstance(a, int)))
    dtype = array.dtype if dtype is None else dtype
    if not shape_matches or not (np.can_cast(array.dtype, dtype) or (is_float(array.dtype) and is_float(dtype))):
        raise InputError(f"scope[{name!r}] is {array.dtype}{list(array.shape)}, expected {expected.type_text}")
    return array.astype(dtype)


def _bind_scope(model: KernelGraph, scope: Mapping[str, Any], feed_names: list[str] | None) -> KernelGraph:
    """Return `model` with its weights overridden by `scope`, and independent of its file.

    An input that is in `scope` but not in `feed_names` becomes a weight.
    """
    model = attrs.evolve(model.copy_with_private_weights(), files=[])
    types = {x.name: (x.dtype, x.shape) for x in model.inputs if feed_names is not None and x.name not in feed_names}
    types |= {name: (weight.dtype, weight.shape) for name, weight in model.weights.items()}
    model = replace_weights(
        model, {name: _copy_from_scope(scope, name, *types[name]) for name in types if name in scope}
    )
    for weight in (weight for graph in model.walk() for weight in graph.weights.values()):
        if weight.in_file:
            weight.detach()
    model.inputs = [spec for spec in model.inputs if spec.name not in model.weights or spec.name in (feed_names or ())]
    return model


def _extract_subgraph(
    model: KernelGraph, feed_names: list[str] | None, fetch: Iterable[str], strategy: IpuStrategy
) -> KernelGraph:
    """Return `model` with only the inputs `feed_names` and the outputs `fetch`, checking that the IPU supports it."""
    outputs, inputs = [*dict.fromkeys(fetch)], [spec.name for spec in get_required_inputs(model)]
    feed_names = (
        inputs
        if feed_names is None
        else [*feed_names, *([strategy.loss.target] if isinstance(strategy.loss, Loss) else [])]
    )
    if unknown := [name for name in feed_names if all(spec.name != name for spec in model.inputs)]:
        raise InputError(f"feed_list has {unknown[0]!r}, but the model's inputs are {', '.join(map(repr, inputs))}")
    nodes = find_needed_nodes(model.nodes, outputs, model.functions)
    read_names = {*outputs, *(name for node in nodes for name in node.reads)}
    if missing := [name for name in inputs if name in read_names and name not in feed_names]:
        raise InputError(f"the results depend on input {missing[0]!r}, which is in neither feed_list nor the scope")
    model_nodes = [node for node in nodes if node.domain != TRAINING_DOMAIN]
    # Partitioning raises an error that names any unsupported nodes.
    partition_graph(attrs.evolve(model, nodes=model_nodes), {get_ipu_runtime(strategy): IpuOptions()})
    weights = {name: weight for name, weight in model.weights.items() if name in read_names and name not in feed_names}
    specs = [spec for spec in model.inputs if spec.name in feed_names]
    return attrs.evolve(model, inputs=specs, outputs=[*map(TensorSpec, outputs)], weights=weights)
