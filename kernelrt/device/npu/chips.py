"""Hardware parameters of the NPUs, from the vendor's platform files."""

import attrs


@attrs.frozen
class Chip:
    core_count: int
    hertz: float
    l2_bytes: int
    dram_bytes: int
    dram_bytes_per_second: float
    int8_speedup: int
    """The cube's int8 throughput relative to its float16 throughput."""


ASCEND_310 = Chip(2, 680e6, 8 << 20, 8 << 30, 46e9, 1)  # the size of its DRAM is assumed
ASCEND_910 = Chip(32, 1e9, 32 << 20, 32 << 30, 1e12, 2)

CUBE_SIDE = 16
"""A core multiplies two square matrices of this size per cycle."""

VECTOR_BYTES = 256
"""Bytes that the vector unit processes per cycle and core."""
