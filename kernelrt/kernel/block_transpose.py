"""Transposes a block of memory through registers."""

import attrs
import numpy as np

from kernelrt.kernel.language import Builder, Val
from kernelrt.kernel.routine import Routine


def transpose_vectors(vectors: list[Val]) -> list[Val]:
    """Transpose the square matrix whose rows are `vectors`, by interleaving its two halves log2(n) times."""
    count, half = len(vectors), len(vectors) // 2
    shuffle_masks = [[side * count + start + i for i in range(half) for side in (0, 1)] for start in (0, half)]
    for _ in range(count.bit_length() - 1):
        vectors = [vectors[i].shuffle(lanes, vectors[i + half]) for i in range(half) for lanes in shuffle_masks]
    return vectors


@attrs.frozen
class Transposer(Routine):
    """Transposes a matrix.

    The parameters are (source, source_stride, row_count, column_count, destination, destination_stride).
    It reads only elements inside the source, but writes complete square tiles, so the destination needs capacity for
    both counts rounded up to a vector. The extra elements are copies of source elements, or zeros.
    """

    dtype: np.dtype

    def emit(self, k: Builder) -> None:
        source, source_stride = k.add_pointer_parameter(self.dtype), k.add_integer_parameter()
        row_count, column_count = k.add_integer_parameter(), k.add_integer_parameter()
        destination, destination_stride = k.add_pointer_parameter(self.dtype), k.add_integer_parameter()
        lanes = self.target.vector_bytes // max(self.dtype.itemsize, 4)  # A larger tile would not fit in the registers.
        for row in k.range(0, row_count, lanes):
            starts = [source + k.minimum(row + i, row_count - 1) * source_stride for i in range(lanes)]
            for lane_range in k.iterate_lanes(0, column_count, [lanes]):
                square = transpose_vectors(
                    [(start + lane_range.start).load(lanes, lane_range.mask) for start in starts]
                )
                for i, vector in enumerate(square):
                    (destination + ((lane_range.start + i) * destination_stride + row)).store(vector)
