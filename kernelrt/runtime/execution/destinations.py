"""Writes a run's results into the caller's arrays, whatever their strides and overlaps."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from kernelrt.errors import InputError
from kernelrt.runtime.feed_validation import check_copy_destination, check_mapping, format_names


def run_into(
    out: Mapping[str, Any],
    run: Callable[[dict[str, np.ndarray]], dict[str, Any]],
    feeds: Mapping[str, Any],
    fetch: Collection[str],
    can_update_feeds: bool,
) -> dict[str, Any]:
    """Call `run` with arrays that kernels can write, and return its results with those in `out` written there.

    Each array that `run` receives is contiguous, and overlaps no other array. With `can_update_feeds`, it may also be
    the same object as one of `feeds`. Raises InputError if `out` does not match the results.
    """
    check_mapping("out", out)
    if unknown := [name for name in out if name not in fetch]:
        raise InputError(f"out has {format_names(unknown)}, which this run does not return")
    arrays = [array for array in (*feeds.values(), *out.values()) if isinstance(array, np.ndarray)]
    updatable_ids = set(map(id, feeds.values())) if can_update_feeds else set()

    def needs_temporary(array: Any) -> bool:
        if not isinstance(array, np.ndarray) or not array.flags.writeable:
            return False  # `run` rejects it, with the expected type in its message.
        overlap_count = sum(np.may_share_memory(array, other) for other in arrays)
        return not array.flags.c_contiguous or overlap_count > 1 + (id(array) in updatable_ids)

    results = run({name: np.empty(x.shape, x.dtype) if needs_temporary(x) else x for name, x in out.items()})
    for name, array in out.items():
        if (result := results[name]) is not array:
            check_copy_destination(name, array, result)[...] = result
    return {**results, **out}
