"""Trainer: fine-tunes an ONNX model on one device, or on one for each rank of a job."""

import contextlib
import functools
import os
import secrets
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kernelrt.distributed import get_job, rank, world_size
from kernelrt.errors import DeviceError, InputError
from kernelrt.graph import KernelGraph, TensorSpec
from kernelrt.graph.model.kernel_graph import ModelSource
from kernelrt.graph.model.name_patterns import to_name_tuple
from kernelrt.graph.operators import check_supported
from kernelrt.runtime import Program, Session
from kernelrt.runtime.device_api.device_selection import Device, resolve_devices
from kernelrt.runtime.device_api.node_assignment import assign_all_nodes
from kernelrt.runtime.dump.writer import Dumper
from kernelrt.runtime.execution.context import raise_closed
from kernelrt.runtime.execution.runner import RunFunction, Runner
from kernelrt.runtime.feed_validation import validate_host_feeds
from kernelrt.training.checkpoints import Format1Upgrade, read_checkpoint, write_checkpoint
from kernelrt.training.losses import Loss
from kernelrt.training.modes import expose_running_statistics, switch_to_inference
from kernelrt.training.objective import build_objective
from kernelrt.training.optimizers import SGD, Optimizer, validate_non_negative
from kernelrt.training.parameters import prepare_model, select_parameters
from kernelrt.training.step_builder import (
    ACCUMULATED,
    LR,
    PREFIX,
    STEP,
    UNWEIGHTED,
    StepBuilder,
    add_loss,
    compute_axis_orders,
    make_key,
)
from kernelrt.training.trainer_state import StateLayout, replace_weights

SEED = f"{PREFIX}seed"


class Trainer:
    """Trains `model`. The forward pass, backward pass and update are one task list, and weights stay on the device.

    `loss` names a scalar of the model, or is a CrossEntropy or MeanSquaredError to add. `optimizer` is an SGD (the
    default) or AdamW. `trainable` lists initialiser names or patterns, by default all parameters. `accumulate` steps
    make one update, as one batch of all their rows would. Gradients are multiplied by `loss_scale` during the backward
    pass. `device`, `threads`, `options` and `seed` are as for `kernelrt.load`, but with a single device.

    Raises InputError for an invalid argument, ModelError if the loss is not a scalar or weight tying is ambiguous, and
    UnsupportedError if the device cannot run a node or a required gradient does not exist.
    """

    def __init__(
        self,
        model: ModelSource | KernelGraph,
        loss: str | Loss = "loss",
        optimizer: Optimizer | None = None,
        trainable: str | Iterable[str] | None = None,
        device: Device | None = None,
        *,
        accumulate: int = 1,
        loss_scale: float = 1.0,
        threads: int | None = None,
        options: Any = None,
        seed: int | None = None,
    ) -> None:
        optimizer = SGD() if optimizer is None else optimizer
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"optimizer must be kernelrt's SGD or AdamW, not {type(optimizer).__name__}")
        if not isinstance(accumulate, int | np.integer) or accumulate < 1:
            raise InputError(f"accumulate must be a positive integer, not {accumulate!r}")
        if not validate_non_negative("loss_scale", loss_scale):
            raise InputError(f"loss_scale must be positive, not {loss_scale!r}")
        if device is not None and len(resolve_devices(device)) > 1:
            raise InputError(f"device must be one device that runs every node, not {device!r}")
        self._device = resolve_devices(device)[0]
        self._accumulate = accumulate
        self._loss = loss
        self._threads = threads
        self._options, self._lock = self._device.resolve_options(options), threading.RLock()
        patterns = None if trainable is None else to_name_tuple(trainable)
        source = model if isinstance(model, KernelGraph) else KernelGraph.from_onnx(model)
        self._model, self._ties = prepare_model(source, patterns)
        self._forward, self._loss_name = add_loss(self._model, loss)
        self._check_device()
        self._parameters = select_parameters(self._forward, self._loss_name, patterns, self._ties)
        self.trainable = self._parameters.trainable
        """The names of the initialisers that it trains."""
        forward, statistics = expose_running_statistics(self._forward)
        self._layout = StateLayout(compute_axis_orders(self._model, [*self.trainable, *statistics]))
        builder = self._build_step(forward, optimizer, loss_scale, statistics)
        outputs = [spec.name for spec in self._forward.outputs]
        self._fetches = (*outputs, *builder.accumulation_outputs), (*outputs, *builder.update_outputs)
        self._program: Program | None = self._load_program(builder.graph, self._fetches[accumulate == 1])
        self._evaluator: tuple[Program, Runner] | None = None
        self._state = {name: self._allocate_state(spec) for name, spec in builder.state.items()}
        self._seed = np.array((secrets.randbits(64) if seed is None else int(seed)) % 2**64, np.uint64)
        self.lr = optimizer.lr
        self._detach_from_file()
        self._run: RunFunction = self._create_step_function(builder.graph)

    def _create_step_function(self, step_graph: KernelGraph) -> RunFunction:
        # The runner gets no bound method, since that reference cycle would delay freeing the device's memory.
        validate = functools.partial(_validate_batch, self._forward, self._layout)
        create_rng_state = functools.partial(_create_rng_state, self._seed, self._state, self._accumulate)
        runner = Runner(self.program.context, validate, self._state, create_rng_state)
        dumper = Dumper.from_environment(attrs.evolve(self.program.graph, nodes=step_graph.nodes), self._device.layouts)
        return dumper.wrap_run(runner.run, self._state, validate) if dumper else runner.run

    def _check_device(self) -> None:
        check_supported(self._model)
        self._device.check_options(self._forward, self._options)
        if not self._device.is_plain_host:
            assign_all_nodes(self._model, {self._device: self._options})

    def _build_step(
        self, forward: KernelGraph, optimizer: Optimizer, loss_scale: float, statistics: dict[str, str]
    ) -> StepBuilder:
        names, loss, accumulates = self.trainable[::-1], self._loss_name, self._accumulate > 1
        batch_count, unweighted = int(self._accumulate) * world_size(), UNWEIGHTED if accumulates else ""
        objective = build_objective(forward, loss, batch_count, self.trainable, unweighted)
        builder = StepBuilder.from_graph(objective.graph, self._layout.orders)
        seed = builder.add_seed(objective.name, loss, loss_scale)
        local_gradients = builder.add_gradients({objective.name: seed}, [make_key("weight", name) for name in names])
        batch_weight = total_weight = ""
        if batch_count > 1:
            batch_weight = builder.add_node(
                "BatchWeight", [objective.term_count, unweighted], [make_key("weight of", loss)], loss
            )
            total_weight = builder.average_over_ranks(batch_weight, loss)
        if accumulates:
            total_weight = builder.accumulate_batch_weight(total_weight)
        gradients = {}
        for name, gradient in zip(names, local_gradients, strict=True):
            if batch_weight:
                gradient = builder.average_over_ranks(builder.apply_batch_weight(gradient, batch_weight, name), name)
            # The check follows the AllReduce, so that all ranks fail together.
            gradient = builder.check_gradient(gradient, name, loss_scale)
            gradients[name] = builder.accumulate_gradient(gradient, name) if accumulates else gradient
        builder.add_update(gradients, optimizer, loss_scale, total_weight)
        for name, next_name in statistics.items():
            builder.update_statistic(
                name, next_name, builder.accumulation_outputs, builder.update_outputs, across_ranks=True
            )
        return builder

    def _load_program(self, graph: KernelGraph, outputs: Sequence[str]) -> Program:
        graph, device = attrs.evolve(graph, outputs=[*map(TensorSpec, outputs)]), self._device
        program = device.gen_task(graph, self._options, threads=self._threads, is_checked=True)
        device.load_task(program)
        return program

    def _allocate_state(self, spec: TensorSpec) -> np.ndarray:
        return self._device.memory.copy_array(self._create_initial_value(spec), is_long_lived=True)

    def _create_initial_value(self, spec: TensorSpec) -> np.ndarray:
        array = self._layout.create_initial_value(spec, self._model)
        return _broadcast_from_first_rank(array) if spec.name.startswith(make_key("weight", "")) else array

    def _detach_from_file(self) -> None:
        """Replace references to the model's file by the device's weights, so that the file may be overwritten."""
        frozen = self.program.graph.weights
        self._model = attrs.evolve(self._model.copy_with_private_weights(), files=[])
        for graph in list(self._model.walk())[1:]:
            for weight in graph.weights.values():
                weight.detach()
        keys = {name: make_key("weight", name) for name in self._layout.orders}
        live = {name: self._layout.to_model_order(stored, self._state[stored]) for name, stored in keys.items()}
        self._dtypes = {name: self._model.weights[name].dtype for name in live}
        self._model.weights = {name: frozen.get(name, weight) for name, weight in self._model.weights.items()}
        self._forward = attrs.evolve(self._forward, nodes=[], weights=self._model.weights)
        self._weights = live

    @property
    def program(self) -> Program:
        """The program of a training step. Print it to see its tasks."""
        if self._program is None:
            raise DeviceError("the trainer is closed")
        if self._program.device_context.memory.released:
            raise DeviceError(f"the trainer's device, {self._device.name}, has been released")
        return self._program

    @property
    def lr(self) -> float:
        """The learning rate. Setting it compiles nothing."""
        return float(self._get_state_tensor(LR))

    @lr.setter
    def lr(self, lr: float) -> None:
        with self._lock:
            self._get_state_tensor(LR)[...] = validate_non_negative("lr", lr)

    @property
    def updates(self) -> int:
        """How many times the weights have been updated."""
        return int(self._get_state_tensor(STEP))

    def _get_state_tensor(self, name: str) -> np.ndarray:
        assert self.program
        return self._state[name]

    def step(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Train on the batch `feeds`, and return the model's outputs and the loss from before the update.

        A step is atomic: Ctrl-C waits for its end, and an error leaves the state unchanged. Raises InputError for
        invalid feeds, and DeviceError if a gradient is not finite, float16 overflows or the trainer is closed.
        """
        with self._lock:
            try:
                assert self.program
                is_update = self._accumulate == 1 or int(self._state[ACCUMULATED]) >= self._accumulate - 1
                return self._run(feeds, self._fetches[is_update], None, None, None)
            except Exception:
                _fail_on_all_ranks()
                raise

    def evaluate(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Return the outputs for `feeds` in inference mode, without changing the state.

        They include the loss if `feeds` has its target. Raises InputError for invalid feeds.
        """
        with self._lock:
            assert self.program
            if self._evaluator is None:
                forward, _ = add_loss(switch_to_inference(self._model), self._loss)
                graph = StepBuilder.from_graph(forward, self._layout.orders).graph
                program = self._load_program(graph, [spec.name for spec in forward.outputs])
                weights = {make_key("weight", name): self._state[make_key("weight", name)] for name in self._weights}
                self._evaluator = program, Runner(program.context, dict, weights)
            has_loss = not isinstance(self._loss, Loss) or (isinstance(feeds, Mapping) and self._loss.target in feeds)
            requested_graph = self._forward if has_loss else self._model
            validated = _validate_batch(requested_graph, self._layout, feeds)
            return self._evaluator[1].run(validated, [spec.name for spec in requested_graph.outputs], None, None, None)

    def weights_to_host(self) -> dict[str, np.ndarray]:
        """Return copies of the initialisers that training changes, by name."""
        with self._lock:
            assert self.program
            return {name: array.astype(self._dtypes[name], order="C") for name, array in self._weights.items()}

    def _build_trained_model(self) -> KernelGraph:
        assert self.program
        weights = {name: array.astype(self._dtypes[name], copy=False) for name, array in self._weights.items()}
        return replace_weights(switch_to_inference(self._model), weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model with its current weights to `path` atomically, as standard ONNX for inference."""
        with self._lock:
            self._build_trained_model().save(path)

    def _get_checkpoint_state(self) -> dict[str, np.ndarray]:
        assert self.program
        return {SEED: self._seed} | {
            name: self._layout.to_model_order(name, array) for name, array in self._state.items()
        }

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write the complete training state to `path` atomically. Raises InputError unless it ends in .npz or .onnx."""
        with self._lock:
            write_checkpoint(path, self._get_checkpoint_state(), self._build_trained_model())

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Resume from the checkpoint at `path`.

        Raises ModelError, and changes nothing, if it is damaged or from another model or kind of optimiser.
        """
        with self._lock:
            state = self._get_checkpoint_state()

            def get_initial_value(name: str) -> np.ndarray:
                spec = TensorSpec(name, self._state[name].dtype, self._state[name].shape)
                return self._layout.to_model_order(name, self._create_initial_value(spec))

            upgrade = Format1Upgrade(get_initial_value, self._ties.copies, self._parameters.constants)
            for name, array in read_checkpoint(path, state, upgrade).items():
                state[name][...] = array

    def close(self) -> None:
        """Free the device's memory. Any state that was not saved is lost."""
        with self._lock:
            programs, self._program, self._evaluator = (self._program, *(self._evaluator or ())[:1]), None, None
            self._state, self._weights, self._run = {}, {}, raise_closed
            for program in filter(None, programs):
                program.close()

    def __enter__(self) -> Trainer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _validate_batch(graph: KernelGraph, layout: StateLayout, feeds: Mapping[str, Any]) -> dict[str, Any]:
    validated = validate_host_feeds(graph, feeds)
    if trained := validated.keys() & layout.orders.keys():
        raise InputError(f"feeds has {min(trained)!r}, which is being trained and cannot be fed")
    return validated


def _create_rng_state(seed: np.ndarray, state: Mapping[str, np.ndarray], accumulate: int) -> np.ndarray:
    """Return a step's random state, which depends only on values that a checkpoint stores."""
    step_index = int(state[STEP]) * accumulate + int(state.get(ACCUMULATED, 0))
    return np.array([(int(seed) + rank()) % 2**64, step_index], np.uint64)


def _broadcast_from_first_rank(array: np.ndarray) -> np.ndarray:
    """Return rank 0's `array`, so that ranks with different random initial weights train the same model."""
    if world_size() == 1:
        return array
    graph = KernelGraph()
    graph.output("y", graph.op("Broadcast", graph.input("x", array.dtype, ["n"])))
    with Session(graph, "cpu") as session:
        return session.run({"x": array.ravel()})["y"].reshape(array.shape)


def _fail_on_all_ranks() -> None:
    """Make ranks that are waiting in this step's collectives fail too, or they would pair with the next step's."""
    # The first exchange may be the mismatch that makes the others fail. They then join the second.
    for _ in range(2 if world_size() > 1 else 0):
        with contextlib.suppress(InputError, DeviceError), get_job().enter_collective("has failed its training step"):
            return
