"""The order in which kernels add floats, which bounds the rounding error of a sum of any length.

A term that passes through n float32 additions is off by at most n × 6e-8 of the sum of the magnitudes. To stay under
1e-5, a kernel adds at most BLOCK_TERMS terms in a register and at most MAX_FLOAT32_BLOCKS of those partial sums, and
carries anything longer in float64.
"""

from collections.abc import Sequence

from kernelrt.kernel.language import Pointer, Val

BLOCK_TERMS = 128
MAX_FLOAT32_BLOCKS = 32


def store_partial_sums(partial_sums: Sequence[tuple[Pointer, Val]], accumulate: Val) -> None:
    """Store each vector at its address, or add it to the vector there if `accumulate` is true."""
    k = accumulate.k
    with k.when(accumulate):
        for address, partial_sum in partial_sums:
            address.store(address.load(partial_sum.lanes) + partial_sum)
    with k.when(~accumulate):
        for address, partial_sum in partial_sums:
            address.store(partial_sum)


def carry_in_float64(partial_sum: Pointer, total: Pointer, lane_count: int, accumulate: Val) -> None:
    """Add the float32 vector at `partial_sum` to the float64 `total`, and overwrite it with the rounded total.

    The total starts from zero unless `accumulate` is true.
    """
    previous = total.k.select(accumulate, total.load(lane_count), 0)
    total.store(result := previous + partial_sum.load(lane_count).astype(total.dtype))
    partial_sum.store(result.astype(partial_sum.dtype))
