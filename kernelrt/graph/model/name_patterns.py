"""Patterns with which users select a model's nodes and tensors by name."""

import fnmatch
from collections.abc import Iterable

type Names = str | Iterable[str]


def to_name_tuple(names: Names) -> tuple[str, ...]:
    """Return `names` as a tuple. A string is one name, and not a sequence of characters."""
    return (names,) if isinstance(names, str) else tuple(names)


def is_name_match(name: str, pattern: str) -> bool:
    """Return whether `name` matches `pattern`, in which `*` and `?` are wildcards.

    Brackets are literal, since exporters put them in names.
    """
    return fnmatch.fnmatchcase(name, str(pattern).replace("[", "[[]"))
