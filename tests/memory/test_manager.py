import numpy as np
import pytest

import kernelrt
from kernelrt.memory import MemoryManager
from kernelrt.native import get_array_address

UNIT, UNIT_COUNT = 64, 200


def test_empty_allocates_best_fit_and_coalesces_free_blocks(rng):
    """Compare the pool with a reference bitmap of the allocated units."""
    memory, is_allocated, arrays = MemoryManager("test", UNIT_COUNT * UNIT, UNIT), np.zeros(UNIT_COUNT, bool), {}
    base = get_array_address(memory.empty([1], "u1"))
    for _ in range(2000):
        if arrays and rng.random() < 0.45:
            start = rng.choice(list(arrays))
            assert (arrays[start] == start).all()
            is_allocated[start : start + -(-arrays.pop(start).size // UNIT)] = False
            continue
        byte_count = int(rng.integers(1, 20 * UNIT))
        free_ranges = np.flatnonzero(np.diff(np.r_[True, is_allocated, True])).reshape(-1, 2).tolist()
        candidates = [(stop - start, start) for start, stop in free_ranges if (stop - start) * UNIT >= byte_count]
        if not candidates:
            with pytest.raises(kernelrt.OutOfMemoryError):
                memory.empty([byte_count], "u1")
            continue
        start = min(candidates)[1]
        arrays[start] = memory.empty([byte_count], "u1")
        arrays[start][:], is_allocated[start : start + -(-byte_count // UNIT)] = start, True
        assert get_array_address(arrays[start]) == base + start * UNIT
        assert memory.get_memory_info() == ((~is_allocated).sum() * UNIT, UNIT_COUNT * UNIT)


def test_block_stays_allocated_while_a_view_exists():
    memory = MemoryManager("test", 1 << 24, UNIT)
    view = memory.copy_array(np.arange(1 << 20))[5:8]
    memory.trim()
    assert memory.get_memory_info()[0] == 1 << 23
    del memory
    assert view.tolist() == [5, 6, 7]


def test_out_of_memory_error_reports_requested_and_free_bytes():
    with pytest.raises(kernelrt.OutOfMemoryError, match="test has no memory for a tensor of 4 MiB: 1 MiB of 1 MiB"):
        MemoryManager("test", 1 << 20, UNIT).empty([1 << 20], "f4")
