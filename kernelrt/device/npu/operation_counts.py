"""Counts the chip's kernels for a lowered segment, in cube blocks, vector bytes and memory traffic."""

import math
from collections.abc import Iterator, Sequence

import attrs

from kernelrt.device.chip_workload import Product, WorkloadCounter, fuse_for_chip
from kernelrt.device.npu.chips import CUBE_SIDE
from kernelrt.device.npu.cube import is_cube_product
from kernelrt.device.npu.options import NpuOptions
from kernelrt.dtypes import FLOAT16, FLOAT32
from kernelrt.graph import primitives as P
from kernelrt.graph.core.value import Primitive, Type, Value, sort_topologically
from kernelrt.graph.fusion.fused_step import Buffer, FusedStep
from kernelrt.graph.lowering.lowered_segment import LoweredSegment
from kernelrt.graph.passes import Pass, rule
from kernelrt.graph.primitives.quantised import ByteMatMul, PackedMatMul
from kernelrt.graph.sizes import round_up
from kernelrt.kernel.pipeline import BEFORE_DEVICE_PASSES


@attrs.frozen
class Operation:
    """One kernel of the chip: a product with the elementwise work that follows it, or vector work alone."""

    origins: tuple[str, ...]
    cube_blocks: int
    is_int8: bool
    vector_bytes: int
    """The bytes that the vector unit processes, summed over all instructions."""
    intermediate_bytes: int
    """The bytes of the tensors that it exchanges with other operations, which may stay in L2."""
    dram_bytes: int
    """The bytes of weights, feeds and results, which are in DRAM."""
    flops: int = 0
    """The flop count, excluding block padding."""


@attrs.frozen
class PadToBlocks(Primitive):
    """Converts a tensor in the host's layout for the cube, padding its last `axis_count` axes to full blocks."""

    axis_count: int

    def infer(self, *inputs: Value) -> Type:
        shape = inputs[0].shape
        return inputs[0].dtype, (
            *shape[: -self.axis_count],
            *(round_up(size, CUBE_SIDE) for size in shape[-self.axis_count :]),
        )


def _has_host_layout(x: Value) -> bool:
    """Whether `x` has the host's layout. Constants and tensors computed from a product have the chip's."""
    sources = sort_topologically([x], lambda value: value.is_constant or isinstance(value.op, Product))
    return not x.is_constant and not any(isinstance(value.op, Product) for value in sources)


@rule(P.Require, P.Elementwise, may_repeat_work=True)
def drop_checks(value: Value) -> Value | None:
    """Remove overflow checks and saturation, which the chip does within the instruction that overflows."""
    match value:
        case Value(P.Require(), (_, x)):
            return x
        case Value(P.Elementwise(name="where"), (Value(P.Elementwise(name="eq"), (x, same)), clamped, _)):
            return x if x is same and clamped.op == P.Elementwise("min") else None
    return None


def _fuse_for_npu(segment: LoweredSegment, symbols: Sequence[int], options: NpuOptions) -> list[FusedStep]:
    @rule(P.Conv, P.MatMul, ByteMatMul, PackedMatMul, may_repeat_work=True)
    def wrap_product(value: Value) -> Value:
        on_cube = isinstance(value.op, ByteMatMul) or is_cube_product(value, options)
        first, *rest = value.inputs
        if on_cube and _has_host_layout(first):
            first = PadToBlocks(1 if isinstance(value.op, P.Conv) else 2)(first)
        return Product(value.op, on_cube, value.dtype, value.shape)(first, *rest)

    passes = [Pass("dropping checks", [drop_checks]), *BEFORE_DEVICE_PASSES, Pass("keeping products", [wrap_product])]
    return fuse_for_chip(segment, symbols, passes)[0]


def count_operations(segment: LoweredSegment, symbols: Sequence[int], options: NpuOptions) -> list[Operation]:
    """Return the chip's kernels for `segment` at the symbol values `symbols`, in a valid execution order."""
    # The chip pads while it loads a core's buffers, so steps that fill padding are not kernels.
    steps = [step for step in _fuse_for_npu(segment, symbols, options) if not _is_padding_fill(step)]
    on_cube = {buffer for step in steps if _is_on_cube(step) for buffer, _ in step.addresses}
    counter = _OperationCounter(WorkloadCounter(symbols), on_cube, options.precision == "force_fp16")
    return [
        counter.count_step(step) for step in steps if counter.workload_counter.count_elements(step.work.formula.shape)
    ]


def _is_padding_fill(step: FusedStep) -> bool:
    is_partial = not step.work.formula.destination.view.covers_buffer(step.addresses[0][0].value.size)
    return is_partial and len(step.addresses) == 1


def _is_on_cube(step: FusedStep) -> bool:
    return isinstance(step.work.anchor, Product) and step.work.anchor.is_accelerated


def _count_blocks(size: int) -> int:
    return -(-size // CUBE_SIDE)


@attrs.frozen
class _OperationCounter:
    workload_counter: WorkloadCounter
    cube_buffers: set[Buffer]
    is_fp16_forced: bool

    def count_step(self, step: FusedStep) -> Operation:
        anchor, itemsize = step.work.anchor, (FLOAT16 if self.is_fp16_forced or _is_on_cube(step) else FLOAT32).itemsize
        blocks, instructions, is_int8 = 0, self.workload_counter.count_instructions(step), False
        if isinstance(anchor, Product):
            blocks = self._count_cube_blocks(anchor.primitive, step)
            multiplications = math.prod(self.workload_counter.get_gemm_sizes(step))
            is_int8 = isinstance(anchor.primitive, ByteMatMul)
            if not anchor.is_accelerated:
                blocks, instructions, itemsize = 0, instructions + multiplications, FLOAT32.itemsize
        moved = dict(self._count_moved_bytes(step))
        intermediate_bytes = sum(
            size for buffer, size in moved.items() if buffer.slot is None and not buffer.value.is_constant
        )
        dram_bytes = sum(moved.values()) - intermediate_bytes
        return Operation(
            step.origins,
            blocks,
            is_int8,
            instructions * itemsize,
            intermediate_bytes,
            dram_bytes,
            self.workload_counter.count_flops(step),
        )

    def _count_cube_blocks(self, op: Primitive, step: FusedStep) -> int:
        """Return the number of block multiplications of the product `op` in `step`, including padding."""
        if not isinstance(op, P.Conv):
            count, *sizes = self.workload_counter.get_gemm_sizes(step)
            return count * math.prod(map(_count_blocks, sizes))
        images, *spatial_sizes, _ = map(self.workload_counter.evaluate_size, step.work.formula.shape)
        *window, channels, filters = map(self.workload_counter.evaluate_size, step.work.operands[1].view.shape)
        filters //= op.groups
        # Groups with few channels share a block, each on its own part of the diagonal.
        groups_per_block = min(op.groups, max(1, CUBE_SIDE // max(channels, filters, 1)))
        blocks_per_tap = (
            -(-op.groups // groups_per_block)
            * _count_blocks(groups_per_block * channels)
            * _count_blocks(groups_per_block * filters)
        )
        return images * _count_blocks(math.prod(spatial_sizes)) * math.prod(window) * blocks_per_tap

    def _count_moved_bytes(self, step: FusedStep) -> Iterator[tuple[Buffer, int]]:
        for buffer, count in self.workload_counter.count_accessed_elements(step).items():
            is_fp16 = buffer.slot is None and (self.is_fp16_forced or buffer in self.cube_buffers)
            dtype = FLOAT16 if is_fp16 and buffer.value.dtype == FLOAT32 else buffer.value.dtype
            yield buffer, count * dtype.itemsize
