"""Hardware parameters of the IPU. docs/ipu.md says which are the vendor's, and which are assumed."""

TILE_COUNT = 1472
TILE_BYTES = 624 << 10
CHIP_BYTES = TILE_COUNT * TILE_BYTES

GC200_HERTZ, BOW_HERTZ = 1.325e9, 1.85e9

MULTIPLY_ADDS = {True: 64, False: 16}
"""Multiply-adds per tile and cycle, keyed by whether the operands are float16."""

VECTOR_BYTES = 8
"""Bytes of elementwise work per tile and cycle."""

EXCHANGE_BYTES = 4
"""Bytes that a tile can receive per cycle."""

SYNC_CYCLES = 150
"""Cycles of the barrier between supersteps."""

WORD_BYTES = 8
"""A tile's slice of a tensor is padded to a multiple of this size."""

MIN_SLICE_BYTES = 128
"""A smaller slice would cost more in exchange code than it saves, so a small tensor occupies few tiles."""

MIN_CYCLES_PER_TILE = 64
"""Less work per tile would cost more in exchange code than it saves, so a small step runs on few tiles."""

LIBRARY_BYTES = 24 << 10
"""Bytes of vertex code and stacks on every tile."""

STEP_CODE_BYTES = 64
"""Bytes of control and exchange code on each tile that a step uses."""

EXCHANGE_BUFFER_BYTES = 48 << 10
"""The maximum that a tile receives in one exchange. A step that needs more makes several exchanges."""

LINK_BYTES = 320e9 / GC200_HERTZ
"""Bytes that the link between two chips transfers per cycle."""
