"""Splits a run's feeds into micro-batches, and joins their results."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kernelrt.device.ipu.strategy import IpuStrategy
from kernelrt.errors import InputError
from kernelrt.graph import KernelGraph, TensorSpec
from kernelrt.graph.lowering.shape_analysis import ShapeAnalysis
from kernelrt.graph.sizes import get_symbols
from kernelrt.runtime.feed_validation import resolve_device_addresses, validate_feeds

Arrays = dict[str, np.ndarray]


@attrs.frozen
class Batching:
    """Splits each input along axis 0, unless it is a scalar or the model fixes that axis at another size."""

    strategy: IpuStrategy
    row_count: int | None
    """The rows of a micro-batch, or None if each run derives them from its feeds."""
    split_names: frozenset[str]
    inputs: list[TensorSpec]
    batch_axes: Mapping[str, int | None]
    """The batch axis of each result, or None if it has none. Empty unless the model's batch size is symbolic."""

    @staticmethod
    def from_graph(graph: KernelGraph, strategy: IpuStrategy) -> Batching:
        leading_sizes = {spec.name: spec.shape[0] if spec.shape else None for spec in graph.inputs if spec.shape != ()}
        name, declared_size = next(iter(leading_sizes.items()), ("", None))
        row_count = strategy.micro_batch_size or (declared_size if isinstance(declared_size, int) else None)
        split_names = frozenset(
            name for name, size in leading_sizes.items() if size == row_count or not isinstance(size, int)
        )
        shaped_names = {spec.name for spec in graph.inputs if spec.shape}
        if isinstance(declared_size, int) and shaped_names.isdisjoint(split_names):
            raise InputError(
                f"micro_batch_size is {row_count}, but the model fixes the rows of input {name!r} at {declared_size}"
            )
        if not split_names and strategy.micro_batch_count > 1:
            raise InputError(f"a run has {strategy.micro_batch_count} micro-batches, but no input has an axis to split")
        is_symbolic = strategy.micro_batch_count > 1 and not any(
            isinstance(leading_sizes[name], int) for name in split_names
        )
        return Batching(
            strategy, row_count, split_names, graph.inputs, _find_batch_axes(graph, split_names) if is_symbolic else {}
        )

    def get_input_specs(self, row_count: int | None) -> list[TensorSpec]:
        """Return the inputs, with `row_count` as axis 0 of those that are split."""
        return [
            attrs.evolve(spec, shape=(row_count, *spec.shape[1:]))
            if spec.shape and spec.name in self.split_names
            else spec
            for spec in self.inputs
        ]

    def split_feeds(self, feeds: Mapping[str, Any]) -> list[Arrays]:
        arrays = validate_feeds(KernelGraph(inputs=self.get_input_specs(None)), resolve_device_addresses(feeds))
        batch_count = self.strategy.micro_batch_count
        if batch_count == 1 and self.row_count is None:
            return [arrays]
        feed_row_counts = {
            name: len(array) for name, array in arrays.items() if name in self.split_names and array.ndim
        }
        row_count = self.row_count or max(next(iter(feed_row_counts.values()), 0) // batch_count, 1)
        for name, actual in feed_row_counts.items():
            if actual != row_count * batch_count:
                factors = ("batches_per_step", "replicas", "gradient_accumulation")
                terms = "".join(f" × {factor} {n}" for factor in factors if (n := getattr(self.strategy, factor)) > 1)
                reason = f"micro_batch_size {row_count}{terms}"
                raise InputError(
                    f"input {name!r} has {actual} rows, but a run takes {row_count * batch_count}: {reason}"
                )
        return [
            arrays | {name: arrays[name][index * row_count : (index + 1) * row_count] for name in feed_row_counts}
            for index in range(batch_count)
        ]

    def join_results(self, results: Sequence[Arrays]) -> Arrays:
        """Concatenate `results` along their batch axes. One without such an axis, such as a loss, is stacked."""

        def join_parts(name: str, parts: list[np.ndarray]) -> np.ndarray:
            has_rows = parts[0].ndim and self.row_count in (None, len(parts[0]))
            axis = self.batch_axes.get(name, 0 if has_rows else None)
            return np.stack(parts) if axis is None else np.concatenate(parts, axis)

        first, *others = results
        return {name: join_parts(name, [each[name] for each in results]) for name in first} if others else first


def _find_batch_axes(graph: KernelGraph, split_names: frozenset[str]) -> dict[str, int | None]:
    values = ShapeAnalysis.from_graph(graph).values
    batch_symbols = {symbol for name in split_names if name in values for symbol in get_symbols(values[name].shape[0])}
    shapes = {spec.name: values[spec.name].shape for spec in graph.outputs if spec.name in values}
    return {
        name: next((axis for axis, size in enumerate(shape) if not batch_symbols.isdisjoint(get_symbols(size))), None)
        for name, shape in shapes.items()
        # Without a batch symbol, the model fixes its batch size without declaring so.
        if batch_symbols
    }
