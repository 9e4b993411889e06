"""Bounds the dictionaries that cache an entry for each combination of feeds and fetches."""

from kernelrt.limits import MAX_VARIANTS


def copy_with_entry[Key, Item](cache: dict[Key, Item], key: Key, item: Item) -> dict[Key, Item]:
    """Return a copy of `cache` with the new entry, and without the oldest entry if it is full.

    Other threads can go on reading the original without a lock.
    """
    return dict([*cache.items()][1 - MAX_VARIANTS :]) | {key: item}
