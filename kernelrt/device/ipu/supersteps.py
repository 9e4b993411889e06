"""Distributes one fused step over the tiles, and counts each tile's exchange bytes and compute cycles."""

import math
from collections.abc import Callable

import attrs

from kernelrt.device.chip_workload import Product, WorkloadCounter
from kernelrt.device.ipu import chips
from kernelrt.dtypes import FLOAT32
from kernelrt.graph.fusion.fused_step import Buffer, FusedStep

FLOAT16_BLOCK_SIZE = 16
"""The matrix unit's block size along the reduction and column axes in float16. It is halved in float32."""


@attrs.frozen
class Superstep:
    """One tile's cost for a step: exchange, compute and sync, repeated as often as the exchange buffer requires."""

    origins: tuple[str, ...]
    is_product: bool
    tile_count: int
    received_bytes: int
    compute_cycles: int

    @property
    def buffer_bytes(self) -> int:
        return min(self.received_bytes, chips.EXCHANGE_BUFFER_BYTES)

    @property
    def exchange_count(self) -> int:
        return max(1, ceil_divide(self.received_bytes, chips.EXCHANGE_BUFFER_BYTES))

    @property
    def exchange_cycles(self) -> int:
        """The cycles of the exchanges, including the sync before each."""
        return ceil_divide(self.received_bytes, chips.EXCHANGE_BYTES) + self.exchange_count * chips.SYNC_CYCLES

    @property
    def cycles(self) -> int:
        return self.exchange_cycles + self.compute_cycles


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def plan_superstep(
    step: FusedStep, counter: WorkloadCounter, get_itemsize: Callable[[Buffer], int], is_fp16: bool
) -> Superstep:
    """Return the superstep that runs `step`. `is_fp16` says whether a product's operands are float16."""
    result, accessed = step.addresses[0][0], counter.count_accessed_elements(step)
    vector_cycles = ceil_divide(counter.count_instructions(step) * get_itemsize(result), chips.VECTOR_BYTES)
    if not isinstance(step.work.anchor, Product):
        # The result needs no exchange, and neither does an operand that is partitioned in the same way.
        moved_bytes = sum(
            count * get_itemsize(x) for x, count in accessed.items() if x is not result and x not in step.overwritable
        )
        tile_count = _choose_tile_count(vector_cycles + moved_bytes // chips.EXCHANGE_BYTES)
        return Superstep(
            step.origins,
            False,
            tile_count,
            ceil_divide(moved_bytes, tile_count),
            ceil_divide(vector_cycles, tile_count),
        )

    gemm_sizes = counter.get_gemm_sizes(step)
    multiply_adds = chips.MULTIPLY_ADDS[is_fp16] if step.work.anchor.is_accelerated else 1
    parts = _choose_grid(gemm_sizes, _choose_tile_count(math.prod(gemm_sizes) // multiply_adds))
    count, rows, reduction_size, columns = map(ceil_divide, gemm_sizes, parts, strict=True)
    left, right = (step.addresses[operand.address][0] for operand in step.work.operands[:2])
    # Neighbouring windows of a convolution share their elements, which arrive once.
    received = min(count * rows * reduction_size, ceil_divide(accessed[left], math.prod(parts[:3]))) * get_itemsize(
        left
    )
    # A weight that only one tile needs is stored on that tile.
    if parts[1] > 1 or not right.value.is_constant:
        received += count * reduction_size * columns * get_itemsize(right)
    if parts[2] > 1:
        received += count * rows * columns * FLOAT32.itemsize  # These are partial sums.
    block_size = FLOAT16_BLOCK_SIZE if is_fp16 else FLOAT16_BLOCK_SIZE // 2
    padded = (
        count
        * rows
        * ceil_divide(reduction_size, block_size)
        * ceil_divide(columns, block_size)
        * block_size
        * block_size
    )
    # The vector unit needs no padding, so it is faster for a depthwise convolution.
    unpadded = ceil_divide(count * rows * reduction_size * columns * get_itemsize(left), chips.VECTOR_BYTES)
    cycles = min(ceil_divide(padded, multiply_adds), unpadded) + ceil_divide(vector_cycles, math.prod(parts))
    return Superstep(step.origins, True, math.prod(parts), received, cycles)


def _choose_tile_count(cycles: int) -> int:
    return min(max(cycles // chips.MIN_CYCLES_PER_TILE, 1), chips.TILE_COUNT)


def _choose_grid(sizes: tuple[int, ...], tile_count: int) -> list[int]:
    """Return the number of parts along each of a product's `sizes`: matrices, rows, reduction and columns.

    Near-cubic blocks minimise the exchange.
    """
    parts = [min(max(sizes[0], 1), tile_count), 1, 1, 1]
    axes = sorted((1, 2, 3), key=sizes.__getitem__)
    for position, axis in enumerate(axes):
        remaining_tiles = tile_count // math.prod(parts)
        block_size = (math.prod(max(sizes[each], 1) for each in axes[position:]) / remaining_tiles) ** (
            1 / (3 - position)
        )
        parts[axis] = max(1, min(round(sizes[axis] / block_size), sizes[axis], remaining_tiles))
    return parts
