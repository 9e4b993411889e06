"""A segment as the chip would run it, with every tensor mapped to tiles."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs
import numpy as np

from kernelrt.compiler.arena_planning import plan_arena
from kernelrt.compiler.stream_assignment import schedule_sequentially
from kernelrt.device.chip_workload import Product, WorkloadCounter, fuse_for_chip
from kernelrt.device.float16_rounding import is_float_product
from kernelrt.device.ipu import chips
from kernelrt.device.ipu.supersteps import Superstep, ceil_divide, plan_superstep
from kernelrt.dtypes import FLOAT16, FLOAT32
from kernelrt.graph import primitives as P
from kernelrt.graph.core.value import Value, sort_topologically
from kernelrt.graph.fusion.fused_step import Buffer, FusedStep
from kernelrt.graph.lowering.lowered_segment import LoweredSegment
from kernelrt.graph.passes import Pass, rule
from kernelrt.graph.primitives.quantised import ByteMatMul
from kernelrt.graph.shape_constraints import RELATIONS, Guard
from kernelrt.graph.sizes import Size
from kernelrt.kernel.pipeline import BEFORE_DEVICE_PASSES

CODE, WEIGHTS, STATE, BOUNDARY = "code", "weights", "trained weights and state", "inputs and outputs"
ACTIVATIONS, EXCHANGE = "activations", "exchange buffers"


class Tensor(NamedTuple):
    """A tensor that occupies tile memory from `first_step` to `last_step`, inclusive."""

    kind: str
    buffer: Buffer
    element_count: Size
    first_step: int
    last_step: int


@rule(P.Conv, P.MatMul, ByteMatMul, may_repeat_work=True)
def wrap_product(value: Value) -> Value:
    operands = [_remove_widening_cast(x) for x in value.inputs]
    return Product(value.op, is_float_product(value), value.dtype, value.shape)(*operands)


def _remove_widening_cast(x: Value) -> Value:
    """Return `x` without its cast from float16, which only the host needs."""
    if isinstance(x.op, P.Remap):
        return x.op(_remove_widening_cast(x.inputs[0]))
    return x.inputs[0] if isinstance(x.op, P.Cast) and x.inputs[0].dtype == FLOAT16 else x


def compute_slice_bytes(nbytes: int) -> int:
    """Return the bytes that a tensor of `nbytes` occupies on each of its tiles."""
    slice_bytes = max(ceil_divide(nbytes, chips.TILE_COUNT), min(nbytes, chips.MIN_SLICE_BYTES))
    return ceil_divide(slice_bytes, chips.WORD_BYTES) * chips.WORD_BYTES


@attrs.frozen(eq=False, slots=False)
class ChipSegment:
    """The chip's steps and tensors, at any sizes that meet the guards."""

    steps: list[FusedStep]
    guards: list[Guard]
    tensors: list[Tensor]
    weight_keys: dict[Buffer, int]
    """A key for each weight, equal in all segments that use the same weight."""
    widened_buffers: set[Buffer]
    """The buffers that are float32 only because the host widens the model's float16."""

    @staticmethod
    def from_lowered_segment(segment: LoweredSegment, hints: Sequence[int | None]) -> ChipSegment:
        steps, guards = fuse_for_chip(segment, hints, [*BEFORE_DEVICE_PASSES, Pass("keeping products", [wrap_product])])
        arena, end = plan_arena(steps, schedule_sequentially(steps)), len(steps) - 1
        buffers = dict.fromkeys(buffer for step in steps for buffer, _ in step.addresses)
        keys = _compute_weight_keys([x for x in buffers if x.slot is None and x.value.is_constant])
        weights = {key: buffer for buffer, key in keys.items()}.values()
        tensors = [Tensor(WEIGHTS, x, x.value.size, 0, end) for x in weights]
        kinds = dict.fromkeys(segment.replaced_slots.values(), STATE)
        slots = {segment.replaced_slots.get(x.slot, x.slot): x for x in reversed(buffers) if x.slot is not None}
        tensors += [Tensor(kinds.get(slot, BOUNDARY), x, x.value.size, 0, end) for slot, x in slots.items()]
        for block, x in {block: buffer for buffer, block in arena.blocks.items()}.items():
            tensors.append(Tensor(ACTIVATIONS, x, x.value.size, *arena.lifetimes[block][:2]))
        return ChipSegment(steps, guards, tensors, keys, _find_widened_buffers(list(buffers)))

    def is_valid_for(self, counter: WorkloadCounter) -> bool:
        return all(RELATIONS[guard.relation](counter.evaluate_size(guard.size), 0) for guard in self.guards)

    def get_itemsize(self, buffer: Buffer, fp16: bool) -> int:
        """Return the bytes per element of `buffer` on the chip. Feeds and results keep their dtypes."""
        is_fp16 = buffer.value.dtype == FLOAT32 and buffer.slot is None and (fp16 or buffer in self.widened_buffers)
        return (FLOAT16 if is_fp16 else buffer.value.dtype).itemsize


def _compute_weight_keys(weights: Sequence[Buffer]) -> dict[Buffer, int]:
    """Return a key for each of `weights`. Rearrangements of one weight, such as a tied embedding, share a key."""
    keys: dict[Value, int] = {}
    for value in sort_topologically(x.value for x in weights):
        sources = tuple(keys[operand] for operand in value.inputs)
        rearranges = isinstance(value.op, P.Remap) and value.op.get_inverse(value.inputs[0].shape) is not None
        keys[value] = sources[0] if rearranges else hash((value.op, sources))
    return {x: keys[x.value] for x in weights}


def _find_widened_buffers(buffers: Sequence[Buffer]) -> set[Buffer]:
    widened: set[Value] = set()
    for value in sort_topologically(x.value for x in buffers):
        float32_inputs = [x for x in value.inputs if x.dtype == FLOAT32 and P.get_uniform_scalar(x) is None]
        is_explicit = isinstance(value.op, P.Cast) and not value.op.provisional
        if (
            not is_explicit
            and widened.issuperset(float32_inputs)
            and (float32_inputs or any(x.dtype == FLOAT16 for x in value.inputs))
        ):
            widened.add(value)
    return {x for x in buffers if x.value in widened}


@attrs.frozen
class PeakUsage:
    """The memory usage of all tiles during `step`, in which `tile` reaches the highest usage of any."""

    step: int
    tile: int
    tile_bytes: Mapping[str, np.ndarray]
    contents: list[tuple[int, Tensor]]
    """The tensors on that tile, and their bytes there."""

    @property
    def nbytes(self) -> int:
        return sum(int(each[self.tile]) for each in self.tile_bytes.values())


@attrs.frozen(eq=False, slots=False)
class TileMapping:
    """A segment at one set of sizes. Each tensor occupies consecutive tiles, starting after the previous tensor."""

    segment: ChipSegment
    counter: WorkloadCounter
    fp16: bool

    def get_itemsize(self, buffer: Buffer) -> int:
        return self.segment.get_itemsize(buffer, self.fp16)

    @functools.cached_property
    def tensor_bytes(self) -> list[int]:
        """The bytes of each tensor."""
        evaluate_size = self.counter.evaluate_size
        return [max(evaluate_size(x.element_count), 0) * self.get_itemsize(x.buffer) for x in self.segment.tensors]

    @functools.cached_property
    def supersteps(self) -> list[Superstep]:
        def is_fp16(step: FusedStep) -> bool:
            return self.fp16 or all(self.get_itemsize(step.addresses[x.address][0]) == 2 for x in step.work.operands)

        return [plan_superstep(step, self.counter, self.get_itemsize, is_fp16(step)) for step in self.segment.steps]

    def compute_live_bytes(self, *kinds: str) -> list[int]:
        """Return, for each step, the maximum bytes that live tensors of `kinds` can occupy on one tile."""
        changes = [0] * (len(self.segment.steps) + 1)
        for tensor, nbytes in zip(self.segment.tensors, self.tensor_bytes, strict=True):
            if tensor.kind in kinds:
                changes[tensor.first_step] += (slice_bytes := compute_slice_bytes(nbytes))
                changes[tensor.last_step + 1] -= slice_bytes
        return list(itertools.accumulate(changes))

    @functools.cached_property
    def upper_bound(self) -> int:
        """An upper bound on any tile's bytes. It is much faster to compute than `peak`, and suffices for most runs."""
        return compute_overhead_bytes(len(self.segment.steps)) + max(
            self.compute_live_bytes(WEIGHTS, STATE, BOUNDARY, ACTIVATIONS)
        )

    @functools.cached_property
    def peak(self) -> PeakUsage:
        tensors, steps = self.segment.tensors, self.supersteps
        slices = [compute_slice_bytes(nbytes) for nbytes in self.tensor_bytes]
        tensor_tiles = _assign_consecutive_tiles(
            [
                ceil_divide(nbytes, slice_bytes or 1)
                for nbytes, slice_bytes in zip(self.tensor_bytes, slices, strict=True)
            ]
        )
        step_tiles = _assign_consecutive_tiles([step.tile_count for step in steps])
        code = np.full(chips.TILE_COUNT, chips.LIBRARY_BYTES, np.int64)
        changes = np.zeros((len(steps) + 1, chips.TILE_COUNT), np.int64)
        for index, (step, tiles) in enumerate(zip(steps, step_tiles, strict=True)):
            code[tiles] += chips.STEP_CODE_BYTES
            changes[index, tiles] += step.buffer_bytes
            changes[index + 1, tiles] -= step.buffer_bytes
        for tensor, slice_bytes, tiles in zip(tensors, slices, tensor_tiles, strict=True):
            changes[tensor.first_step, tiles] += slice_bytes
            changes[tensor.last_step + 1, tiles] -= slice_bytes
        peak_step, tile = divmod(int(np.argmax(changes.cumsum(0) + code)), chips.TILE_COUNT)

        by_kind = {kind: np.zeros_like(code) for kind in (WEIGHTS, STATE, BOUNDARY, ACTIVATIONS, EXCHANGE)}
        contents = []
        for tensor, slice_bytes, tiles in zip(tensors, slices, tensor_tiles, strict=True):
            if tensor.first_step <= peak_step <= tensor.last_step:
                by_kind[tensor.kind][tiles] += slice_bytes
                contents += [(slice_bytes, tensor)] if tile in tiles else []
        if steps:
            by_kind[EXCHANGE][step_tiles[peak_step]] = steps[peak_step].buffer_bytes
        return PeakUsage(peak_step, tile, {CODE: code} | {kind: x for kind, x in by_kind.items() if x.any()}, contents)

    def can_fit(self, free_bytes: int) -> bool:
        """Whether every tile needs at most `free_bytes`."""
        return self.upper_bound <= free_bytes or self.peak.nbytes <= free_bytes


def compute_code_bytes(step_count: int) -> int:
    """Return the maximum bytes of code on any tile for `step_count` steps."""
    return chips.LIBRARY_BYTES + step_count * chips.STEP_CODE_BYTES


def compute_overhead_bytes(step_count: int) -> int:
    """Return the maximum bytes of code and exchange buffers on any tile for `step_count` steps."""
    return compute_code_bytes(step_count) + chips.EXCHANGE_BUFFER_BYTES


def _assign_consecutive_tiles(counts: Sequence[int]) -> list[np.ndarray]:
    ends = itertools.accumulate(counts)
    return [np.arange(end - count, end) % chips.TILE_COUNT for count, end in zip(counts, ends, strict=True)]
