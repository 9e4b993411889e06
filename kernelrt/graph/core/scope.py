"""The context in which values are created."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from kernelrt.graph.shape_constraints import Assumptions

if TYPE_CHECKING:
    from kernelrt.graph.core.rewrite_log import RewriteLog
    from kernelrt.graph.core.value import Primitive, Value


@attrs.define
class Scope:
    """Within one scope, a primitive applied twice to the same inputs gives the same value."""

    assumptions: Assumptions = attrs.Factory(Assumptions)
    values: dict[tuple[Primitive, tuple[Value, ...]], Value] = attrs.Factory(dict)
    observed: dict[Value, np.ndarray] = attrs.Factory(dict)
    """The elements of values that earlier segments computed, as numbers or as symbols in an object array."""
    origins: tuple[str, ...] = ()
    """The names of the user's nodes to which new values are attributed."""
    rng_key_count: int = 0
    """How many unseeded random number keys have been created."""
    effect_count: int = 0
    """How many values with a side effect have been created."""
    last_effect: Value | None = None
    """This segment's latest side effect.

    Each takes the previous one as an input, so this one runs them all in order.
    """
    host_calls: dict[int, tuple[str, tuple[Value, ...]]] = attrs.Factory(dict)
    """For each slot that a host call fills between two segments, the name and the inputs of the calling node."""
    operands: set[Value] = attrs.Factory(set)
    """Every value that a primitive was applied to. The rule engine clears it to detect which values a rule uses."""
    rewrite_log: RewriteLog | None = None
    """The log of a traced segment, which the passes that run in this scope update. None if it is not traced."""
    _table_lengths: tuple[int, ...] | None = None
    """The length of each table when the first continuation was created. Later entries belong to continuations."""

    @property
    def _tables(self) -> tuple[dict[Any, Any], ...]:
        return self.values, self.observed, self.host_calls

    def create_continuation(self, hints: list[int | None]) -> Scope:
        """Return a scope for the next segment, with `hints` as the values of its symbols.

        The tables only grow, so the first continuation shares them, and later ones copy this scope's prefix of each.
        """
        if self._table_lengths is None:
            values, observed, calls = self._tables
            self._table_lengths = tuple(map(len, self._tables))
        else:
            prefixes = zip(self._tables, self._table_lengths, strict=True)
            values, observed, calls = (dict(itertools.islice(table.items(), length)) for table, length in prefixes)
        assumptions = self.assumptions.copy(hints)
        return Scope(
            assumptions,
            values,
            observed,
            rng_key_count=self.rng_key_count,
            effect_count=self.effect_count,
            host_calls=calls,
        )

    def discard_continuation(self, continuation: Scope) -> None:
        """Remove the entries that `continuation`, which must have no successor, added to the shared tables."""
        for table, continuation_table, length in zip(
            self._tables, continuation._tables, self._table_lengths or (), strict=True
        ):
            while table is continuation_table and len(table) > length:
                table.popitem()

    @contextmanager
    def activate(self) -> Iterator[Scope]:
        with _CURRENT_SCOPE.set(self):
            yield self


_CURRENT_SCOPE: ContextVar[Scope] = ContextVar("scope")


def get_current_scope() -> Scope:
    return _CURRENT_SCOPE.get()


def get_assumptions() -> Assumptions:
    """Return the current scope's assumptions about sizes."""
    return _CURRENT_SCOPE.get().assumptions
