"""Drives the iterations of Loop and Scan. Each driver is data, so that a stored plan can contain a loop."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from kernelrt.dtypes import BOOL, INT64
from kernelrt.errors import NodeError


class BodyRunner(Protocol):
    """Runs the body of a Loop or Scan. A call runs one iteration."""

    def __call__(self, *feeds: Any) -> list[Any]: ...

    def infer_output_types(self, *feeds: Any) -> list[tuple[np.dtype, tuple[int, ...]]]:
        """Return the dtype and shape of each output for `feeds`, without running the body."""

    def get_batch_iteration_count(self, feeds: Sequence[Any], carried: range) -> int:
        """Return how many iterations the next call of `repeat` may run, or 0 if `repeat` cannot be used.

        `carried` holds the indices of the `feeds` that receive the body's first outputs.
        """

    def repeat(
        self, feeds: Sequence[Any], carried: range, rows: Mapping[int, np.ndarray], stops: bool
    ) -> tuple[int, list[np.ndarray]]:
        """Run several iterations, and return their count and the results.

        `rows` maps an input's index to an array with one row for each iteration; fewer iterations may run. If `stops`
        is true, the body's first output is the loop condition. The results are the carried values, followed by the
        other outputs stacked.
        """


@attrs.frozen
class LoopDriver:
    """Runs a Loop. `invariant_indices` are the carried values that the body captures instead."""

    counter_shape: tuple[int, ...]
    condition_shape: tuple[int, ...]
    carried_count: int
    invariant_indices: Sequence[int]
    scan_output_count: int

    def __call__(
        self, runner: BodyRunner, limit: np.ndarray | None, condition: np.ndarray | None, *contents: Any
    ) -> list[Any]:
        initial, captured = contents[: self.carried_count], contents[self.carried_count :]
        carried = [
            np.full(self.condition_shape, condition is None or condition.item(), BOOL),
            *remove_invariants(self.invariant_indices, initial),
        ]
        feeds = [np.zeros(self.counter_shape, INT64), *carried, *captured]
        max_iterations, axes = math.inf if limit is None else limit.item(), [0] * self.scan_output_count
        # The body's condition stops the loop even without a condition input, as exporters of `break` expect.
        (_, *final), stacks = _run_iterations(
            runner, feeds, range(1, 1 + len(carried)), self._get_counter_rows, max_iterations, axes, stops=True
        )
        return _restore_invariants(self.invariant_indices, initial, final) + stacks

    def _get_counter_rows(self, start: int, stop: int) -> dict[int, np.ndarray]:
        return {0: np.arange(start, stop, dtype=INT64).reshape(-1, *self.counter_shape)}


@attrs.frozen
class ScanDriver:
    """Runs a Scan over axis 0 of its scan inputs. `invariant_indices` are the states that the body captures instead."""

    state_count: int
    scan_input_count: int
    invariant_indices: Sequence[int]
    output_axes: Sequence[int]
    input_directions: Sequence[int]
    output_directions: Sequence[int]

    def __call__(self, runner: BodyRunner, *contents: Any) -> list[Any]:
        initial, input_count = contents[: self.state_count], self.state_count + self.scan_input_count
        scanned = _apply_directions(contents[self.state_count : input_count], self.input_directions)
        states = remove_invariants(self.invariant_indices, initial)
        final, outputs = _run_scan(runner, states, scanned, contents[input_count:], self.output_axes)
        flips = zip(outputs, self.output_axes, self.output_directions, strict=True)
        outputs = [np.flip(y, axis) if is_reversed else y for y, axis, is_reversed in flips]
        return _restore_invariants(self.invariant_indices, initial, final) + outputs


@attrs.frozen
class BatchScanDriver:
    """Runs a Scan of opset 8, once for each sequence of its batch."""

    state_count: int
    scan_input_count: int
    directions: Sequence[int]
    scan_output_count: int

    def __call__(self, runner: BodyRunner, sequence_lengths: np.ndarray | None, *contents: Any) -> list[Any]:
        state_count, input_count = self.state_count, self.state_count + self.scan_input_count
        axes = [0] * self.scan_output_count
        initial = contents[:state_count]
        sequences = contents[state_count:input_count]
        captured_arrays = contents[input_count:]
        batch_size, step_count = sequences[0].shape[:2]
        ends = np.full(batch_size, step_count) if sequence_lengths is None else sequence_lengths.reshape(batch_size)
        if not np.all((ends >= 0) & (ends <= step_count)):
            raise NodeError(f"has a sequence length outside 0 to {step_count}, got sequence_lens={ends.tolist()}")
        if not batch_size:
            placeholders = [
                np.zeros(x.shape[1 + (index >= state_count) :], x.dtype)
                for index, x in enumerate([*initial, *sequences])
            ]
            empty = _create_empty_scan_outputs(runner, [*placeholders, *captured_arrays], state_count, axes)
            return [*initial, *(y.reshape(0, step_count, *y.shape[1:]) for y in empty)]
        rows = []
        for batch_index, end in enumerate(ends):
            arrays = _apply_directions([x[batch_index, :end] for x in sequences], self.directions)
            final, outputs = _run_scan(runner, [x[batch_index, ...] for x in initial], arrays, captured_arrays, axes)
            rows.append(final + [np.pad(y, [(0, step_count - end)] + [(0, 0)] * (y.ndim - 1)) for y in outputs])
        return [np.stack(column) for column in zip(*rows, strict=True)]


def remove_invariants(indices: Sequence[int], carried: Sequence[Any]) -> list[Any]:
    return [value for index, value in enumerate(carried) if index not in indices]


def _restore_invariants(indices: Sequence[int], initial: Sequence[Any], final: Sequence[Any]) -> list[Any]:
    final_values = iter(final)
    return [value if index in indices else next(final_values) for index, value in enumerate(initial)]


def _create_empty_scan_outputs(
    runner: BodyRunner, feeds: Sequence[Any], first_index: int, axes: Sequence[int]
) -> list[np.ndarray]:
    """Return the scan outputs, which start at output `first_index`, of a loop with zero iterations."""
    types = runner.infer_output_types(*feeds)[first_index:] if axes else []
    return [
        np.moveaxis(np.empty((0, *shape), dtype), 0, axis) for (dtype, shape), axis in zip(types, axes, strict=True)
    ]


def _run_iterations(
    runner: BodyRunner,
    feeds: list[Any],
    carried: range,
    get_rows: Callable[[int, int], Mapping[int, np.ndarray]],
    max_iterations: float,
    axes: Sequence[int],
    stops: bool = False,
) -> tuple[list[Any], list[np.ndarray]]:
    """Run the loop, and return the final carried values and the other outputs stacked along `axes`.

    `get_rows(start, stop)` returns the `rows` of those iterations. See `BodyRunner.repeat` for `rows`, `carried` and
    `stops`.
    """
    iteration, batches = 0, []
    while iteration < max_iterations and not (stops and not feeds[carried.start].item()):
        if batch_size := runner.get_batch_iteration_count(feeds, carried):
            completed_count, results = runner.repeat(
                feeds, carried, get_rows(iteration, int(min(iteration + batch_size, max_iterations))), stops
            )
            batches.append(results[len(carried) :])
        else:
            for index, rows in get_rows(iteration, iteration + 1).items():
                feeds[index] = rows[0, ...]
            completed_count, results = 1, runner(*feeds)
            batches.append([np.asarray(row)[None] for row in results[len(carried) :]])
        feeds[carried.start : carried.stop] = results[: len(carried)]
        iteration += completed_count
    if not batches:
        return feeds[carried.start : carried.stop], _create_empty_scan_outputs(runner, feeds, len(carried), axes)
    columns = list(zip(*batches, strict=True))
    if any(batch.shape[1:] != column[0].shape[1:] for column in columns for batch in column):
        shapes = [sorted({batch.shape[1:] for batch in column}) for column in columns]
        raise NodeError(f"requires each scan output to have the same shape in every iteration, got shapes {shapes}")
    stacks = map(np.concatenate, columns)
    return feeds[carried.start : carried.stop], [np.moveaxis(x, 0, axis) for x, axis in zip(stacks, axes, strict=True)]


def _run_scan(
    runner: BodyRunner,
    states: Sequence[Any],
    scanned: Sequence[np.ndarray],
    captured: Sequence[Any],
    axes: Sequence[int],
) -> tuple[list[Any], list[np.ndarray]]:
    """Scan over axis 0 of `scanned`, and return the final `states` and the scan outputs stacked along `axes`."""

    def get_rows(start: int, stop: int) -> dict[int, np.ndarray]:
        return {index: x[start:stop] for index, x in enumerate(scanned, len(states))}

    placeholders = [np.zeros(x.shape[1:], x.dtype) for x in scanned]
    return _run_iterations(
        runner, [*states, *placeholders, *captured], range(len(states)), get_rows, len(scanned[0]), axes
    )


def _apply_directions(arrays: Sequence[np.ndarray], directions: Sequence[int]) -> list[np.ndarray]:
    return [x[::-1] if is_reversed else x for x, is_reversed in zip(arrays, directions, strict=True)]
