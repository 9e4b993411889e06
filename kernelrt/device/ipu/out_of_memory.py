"""Builds the error for a segment that does not fit: the peak tile's contents, and fixes that are sufficient."""

import bisect
import heapq
from collections.abc import Callable, Iterator, Sequence

import attrs

from kernelrt.device.ipu import chips
from kernelrt.device.ipu.supersteps import ceil_divide
from kernelrt.device.ipu.tile_mapping import (
    ACTIVATIONS,
    BOUNDARY,
    STATE,
    WEIGHTS,
    Tensor,
    TileMapping,
    compute_code_bytes,
    compute_overhead_bytes,
    compute_slice_bytes,
)
from kernelrt.errors import OutOfMemoryError
from kernelrt.formatting import format_byte_count
from kernelrt.graph.shape_constraints import SymbolSource
from kernelrt.memory.manager import MAX_LISTED_TENSORS

STATE_COPY_COUNT = 2
"""For each state tensor, a shard stores at most one more: the sum of a weight's gradients."""

MapSizes = Callable[[Sequence[int], bool], TileMapping]
"""Maps the same segment to tiles, given symbol values and whether to use float16."""


def create_out_of_memory_error(
    device: str,
    mapping: TileMapping,
    free_bytes: int,
    sources: Sequence[SymbolSource],
    symbols: Sequence[int],
    map_sizes: MapSizes,
) -> OutOfMemoryError:
    """Return the error for `mapping`, which needs more than the `free_bytes` per tile that other allocations leave."""
    peak, other_bytes = mapping.peak, chips.TILE_BYTES - free_bytes
    bytes_by_kind = {kind: int(each[peak.tile]) for kind, each in peak.tile_bytes.items()}
    bytes_by_kind["other programs and tensors"] = other_bytes
    required, capacity = format_byte_count(peak.nbytes + other_bytes), format_byte_count(chips.TILE_BYTES)
    lines = [
        f"the model does not fit on {device}: tile {peak.tile}, the fullest, needs {required} "
        f"of its {capacity} during node {_format_node_names(mapping.supersteps[peak.step].origins)}",
        *(f"  {format_byte_count(nbytes):>10}  {kind}" for kind, nbytes in bytes_by_kind.items() if nbytes),
        "The largest on that tile:",
    ]
    for nbytes, tensor in heapq.nlargest(MAX_LISTED_TENSORS, peak.contents, key=lambda each: each[0]):
        lines.append(f"  {format_byte_count(nbytes):>10}  {_describe_tensor(tensor, mapping)}")
    if fixes := [*_suggest_fixes(mapping, free_bytes, sources, symbols, map_sizes)]:
        return OutOfMemoryError("\n".join([*lines, "What would help:", *(f"  {fix}" for fix in fixes)]))
    return OutOfMemoryError("\n".join([*lines, "Neither fp16, a smaller micro-batch nor more chips would be enough."]))


def _format_node_names(origins: Sequence[str]) -> str:
    return ", ".join(map(repr, origins[:3])) + ", ..." * (len(origins) > 3)


def _describe_tensor(tensor: Tensor, mapping: TileMapping) -> str:
    value = tensor.buffer.value
    user = next(step for step in mapping.segment.steps if any(x is tensor.buffer for x, _ in step.addresses))
    shape = [mapping.counter.evaluate_size(size) for size in value.shape]
    dtype = value.dtype if mapping.get_itemsize(tensor.buffer) == value.dtype.itemsize else "float16"
    return f"{tensor.kind}: {dtype}{shape} of node {_format_node_names(user.origins)}"


def _suggest_fixes(
    mapping: TileMapping, free_bytes: int, sources: Sequence[SymbolSource], symbols: Sequence[int], map_sizes: MapSizes
) -> Iterator[str]:
    if fits_alone := mapping.can_fit(chips.TILE_BYTES):
        yield "another chip, or closing what else is on this one: alone, the model fits"
    fp16_mapping = attrs.evolve(mapping, fp16=True)
    if fp16_mapping.can_fit(free_bytes):
        required = format_byte_count(fp16_mapping.peak.nbytes + chips.TILE_BYTES - free_bytes)
        yield f"fp16 (enable_fp16=True): the fullest tile would need {required}"
    if smaller := _suggest_smaller_batch(mapping, free_bytes, sources, symbols, map_sizes):
        yield f"a smaller micro-batch: {smaller}"
    elif not fp16_mapping.can_fit(free_bytes) and (
        smaller := _suggest_smaller_batch(fp16_mapping, free_bytes, sources, symbols, map_sizes)
    ):
        yield f"fp16 (enable_fp16=True) together with a smaller micro-batch: {smaller}"
    if fits_alone:
        return
    is_training = any(tensor.kind == STATE for tensor in mapping.segment.tensors)
    count_chips, qualifier = (_count_training_chips, "about ") if is_training else (_count_inference_chips, "")
    advice = "chips in place of this one: IpuBackend shards a model over IpuStrategy.num_ipus"
    if (count := count_chips(mapping)) > 1:
        yield f"{qualifier}{count} {advice}"
    elif not count and (count := count_chips(fp16_mapping)) > 1:
        yield f"fp16 (enable_fp16=True) together with {qualifier}{count} {advice}"


def _suggest_smaller_batch(
    mapping: TileMapping, free_bytes: int, sources: Sequence[SymbolSource], symbols: Sequence[int], map_sizes: MapSizes
) -> str | None:
    """Describe the largest batch size that fits, or return None. The batch size is axis 0 of the first input."""
    inputs = [x.buffer for x in mapping.segment.tensors if x.kind == BOUNDARY and x.buffer.value.ndim]
    if not inputs:
        return None
    size = min(inputs, key=lambda buffer: buffer.slot or 0).value.shape[0]
    batch_size = mapping.counter.evaluate_size(size)
    if isinstance(size, int):
        # A fixed batch size cannot be remapped. Assume that tensors whose axis 0 equals it scale linearly with it.
        live_tensors = [(n, x.buffer.value) for n, x in mapping.peak.contents if x.kind in (BOUNDARY, ACTIVATIONS)]
        row_bytes = sum(nbytes for nbytes, value in live_tensors if value.shape[:1] == (batch_size,)) // max(
            batch_size, 1
        )
        row_count = batch_size + (free_bytes - mapping.peak.nbytes) // row_bytes if row_bytes else 0
        return f"about {row_count} rows would fit, but the model fixes {batch_size}" if row_count > 0 else None

    def is_too_large(row_count: int) -> bool:
        pairs = zip(sources, symbols, strict=True)
        reduced_symbols = [row_count if (source.location, n) == ("on axis 0", batch_size) else n for source, n in pairs]
        return not map_sizes(reduced_symbols, mapping.fp16).can_fit(free_bytes)

    row_count = bisect.bisect_left(range(1, batch_size), True, key=is_too_large)
    return f"{row_count} of these {batch_size} rows would fit" if row_count else None


def _count_training_chips(mapping: TileMapping) -> int:
    """Estimate the chips needed for training, or return 0 if no count is sufficient.

    Each layer's weights, state and activations are assumed to be on one chip.
    """
    pairs = zip(mapping.segment.tensors, mapping.tensor_bytes, strict=True)
    state = [compute_slice_bytes(nbytes) for tensor, nbytes in pairs if tensor.kind == STATE]
    live_bytes = mapping.compute_live_bytes(WEIGHTS, ACTIVATIONS)
    free_bytes = chips.TILE_BYTES - compute_overhead_bytes(0)
    if STATE_COPY_COUNT * max(state) + max(mapping.compute_live_bytes(BOUNDARY)) > free_bytes:
        return 0
    return max(2, ceil_divide(STATE_COPY_COUNT * sum(state) + max(live_bytes), free_bytes))


def _count_inference_chips(mapping: TileMapping) -> int:
    """Return the chips needed for the steps in order, or 0 if one weight and the live tensors exceed a chip."""
    segment, live_bytes = mapping.segment, mapping.compute_live_bytes(ACTIVATIONS, BOUNDARY)
    chip_count, first_step, weight_bytes, peak_bytes = 1, 0, 0, 0
    weight_keys: set[int] = set()
    for index, step in enumerate(segment.steps):
        step_bytes = live_bytes[index] + mapping.supersteps[index].buffer_bytes
        for weight in [None, *(x for x, _ in step.addresses if x in segment.weight_keys)]:
            if weight and segment.weight_keys[weight] in weight_keys:
                continue
            slice_bytes = (
                compute_slice_bytes(mapping.counter.count_elements(weight.value.shape) * mapping.get_itemsize(weight))
                if weight
                else 0
            )
            if compute_code_bytes(1) + slice_bytes + step_bytes > chips.TILE_BYTES:
                return 0
            if (
                compute_code_bytes(index + 1 - first_step) + weight_bytes + slice_bytes + max(peak_bytes, step_bytes)
                > chips.TILE_BYTES
            ):
                chip_count, first_step, weight_bytes, peak_bytes, weight_keys = chip_count + 1, index, 0, 0, set()
            weight_bytes, peak_bytes = weight_bytes + slice_bytes, max(peak_bytes, step_bytes)
            weight_keys |= {segment.weight_keys[weight]} if weight else set()
    return chip_count
