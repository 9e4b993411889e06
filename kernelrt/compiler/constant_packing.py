"""Stores each of a program's constants once in device memory, in the layout that its kernel requires."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from kernelrt.errors import ModelError, OutOfMemoryError
from kernelrt.graph import primitives as P
from kernelrt.graph.core import constant_folding
from kernelrt.graph.core.value import Primitive, Value, sort_topologically, to_literal_shape
from kernelrt.graph.shape_constraints import ShapeError
from kernelrt.graph.sizes import estimate_size
from kernelrt.graph.weights import Weight
from kernelrt.memory import MemoryManager

TRIM_INTERVAL_BYTES = 4 << 20
"""The heap is trimmed after this many bytes of new constants, since their freed sources would add to peak memory."""


class ConstantStore:
    """A cache of constants, keyed by the expression that derives each, so that all variants share them."""

    def __init__(self, memory: MemoryManager) -> None:
        self._memory = memory
        self._expression_ids: dict[tuple[Primitive, tuple[int, ...]], int] = {}
        self._retained_expression_count = 0
        self._arrays: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()

    def __getstate__(self) -> tuple[Any, ...]:
        return self._memory, self._expression_ids, dict(self._arrays)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._memory, self._expression_ids, self._arrays = *state[:2], weakref.WeakValueDictionary(state[2])
        self._retained_expression_count = 0

    def load(self, constants: Sequence[Value]) -> list[np.ndarray]:
        """Return the device array of each of `constants`. An array stays cached while a reference to it exists."""
        if len(self._expression_ids) > 2 * self._retained_expression_count:
            self._prune_expressions()
        expression_ids: dict[Value, int] = {}
        for value in (order := sort_topologically(constants)):
            expression = value.op, tuple(expression_ids[operand] for operand in value.inputs)
            expression_ids[value] = self._expression_ids.setdefault(expression, len(self._expression_ids))
        # The largest go first: a source is in memory while it is packed, and this order adds least to the peak.
        queue = sorted(constants, key=lambda v: -estimate_size(v.size))
        arrays, untrimmed_bytes = {}, 0
        packed_readers: dict[Weight, Callable[[], np.ndarray]] = {}
        for value, finished_weights in zip(queue, _group_weights_by_last_reader(queue, order), strict=True):
            is_new = expression_ids[value] not in self._arrays
            arrays[value] = array = self._materialise_constant(expression_ids[value], value)
            packed_readers |= {weight: PackedWeight(array, path) for weight, path in _find_recoverable_weights(value)}
            for weight in (each for each in finished_weights if each in packed_readers):
                weight.set_reader(packed_readers[weight])
            if (untrimmed_bytes := untrimmed_bytes + is_new * array.nbytes) >= TRIM_INTERVAL_BYTES:
                self._memory.trim()
                untrimmed_bytes = 0
        return [arrays[value] for value in constants]

    def _prune_expressions(self) -> None:
        """Remove the expressions that no live array needs, or those of evicted variants would accumulate.

        The remaining expressions are renumbered, with operands still before their readers.
        """
        arrays = dict(self._arrays)
        needed_ids = set(arrays)
        for (_, operands), old_id in reversed(self._expression_ids.items()):
            needed_ids.update(operands if old_id in needed_ids else ())
        new_ids = {old_id: new_id for new_id, old_id in enumerate(sorted(needed_ids))}
        expression_ids = {
            (op, tuple(map(new_ids.__getitem__, xs))): new_ids[n]
            for (op, xs), n in self._expression_ids.items()
            if n in new_ids
        }
        renumbered = weakref.WeakValueDictionary({new_ids[old_id]: array for old_id, array in arrays.items()})
        self._expression_ids = expression_ids
        self._arrays = renumbered
        self._retained_expression_count = len(expression_ids)

    def _materialise_constant(self, expression_id: int, value: Value) -> np.ndarray:
        array = self._arrays.get(expression_id)
        if array is None:
            node_names = ", ".join(map(repr, value.origins))
            purpose = f"a weight (node {node_names})" if node_names else "a weight"
            array = self._memory.empty(to_literal_shape(value.shape), value.dtype, purpose, is_long_lived=True)
            source = value.inputs[0] if value.op == P.COPY else value
            try:
                with np.errstate(all="ignore"):
                    source.op.evaluate_into(array, *constant_folding.evaluate(source.inputs))
            except ShapeError as error:
                raise ModelError(f"a constant for node {node_names} {error}") from None
            except MemoryError as error:
                raise OutOfMemoryError(f"a constant for node {node_names} is too large: {error}") from None
            self._arrays[expression_id] = array
        return array


def _group_weights_by_last_reader(queue: Sequence[Value], order: Sequence[Value]) -> list[set[Weight]]:
    """Return, for each constant in `queue`, the weights that it is the last to read.

    `order` is a topological order of the constants and all values that they read.
    """
    last_readers = {value: index for index, value in enumerate(queue)}
    last_weight_readers: dict[Weight, int] = {}
    for value in reversed(order):
        for operand in value.inputs:
            last_readers[operand] = max(last_readers.get(operand, 0), last_readers[value])
        if isinstance(value.op, P.Stored):
            last_weight_readers[value.op.weight] = max(last_weight_readers.get(value.op.weight, 0), last_readers[value])
    finished_weights: list[set[Weight]] = [set() for _ in queue]
    for weight, index in last_weight_readers.items():
        finished_weights[index].add(weight)
    return finished_weights


def _find_recoverable_weights(constant: Value) -> Iterator[tuple[Weight, tuple[Primitive, ...]]]:
    """Yield each weight that `constant` contains completely, with the primitives that recover it.

    Reading a weight from the packed constant frees the original, which a later variant may need in another layout.
    """
    stack: list[tuple[Value, tuple[Primitive, ...]]] = [(constant, ())]
    while stack:
        value, path = stack.pop()
        if isinstance(value.op, P.Stored):
            yield value.op.weight, path
        elif value.op == P.COPY:
            stack.append((value.inputs[0], path))
        elif len(value.inputs) == 1 and (inverse := value.op.get_inverse(value.inputs[0].shape)):
            stack.append((value.inputs[0], (*path, inverse)))
        elif isinstance(value.op, P.Concat):
            axis, start = value.op.axis, 0
            for part in value.inputs:
                stack.append((part, (*path, P.Slice(axis, start, 1, part.shape[axis]))))
                start += part.shape[axis]  # type: ignore[assignment]


@attrs.frozen(eq=False)
class PackedWeight:
    """Reads a weight by applying `steps` to the packed `array` that contains it."""

    array: np.ndarray
    steps: Sequence[Primitive]

    def __call__(self) -> np.ndarray:
        return functools.reduce(lambda elements, step: step.evaluate(elements), self.steps, self.array)
