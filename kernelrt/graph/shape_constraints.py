"""The assumptions that lowering makes about sizes, and the guards that check them at bind."""

import operator
from typing import Literal

import attrs

from kernelrt.errors import NodeError
from kernelrt.graph.sizes import (
    TYPICAL_SIZE,
    Atom,
    Expr,
    Interpreter,
    Opaque,
    Size,
    Substitution,
    Symbol,
    get_symbols,
    get_terms,
    is_never_negative,
    iterate_atoms,
)

type Relation = Literal["==", "!=", ">="]
RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}


class ShapeError(NodeError):
    """An operator cannot accept its sizes or values.

    The message continues the sentence "node 'N' ...". Lowering adds the node's name, and uses `sizes` to attribute the
    error to either the model or the feeds.
    """

    def __init__(self, requirement: str, *sizes: Size) -> None:
        super().__init__(requirement)
        self.sizes = sizes


@attrs.frozen
class Guard:
    """The condition `size relation 0`, which is checked at bind."""

    size: Size
    relation: Relation

    def __invert__(self) -> Guard:
        if self.relation == ">=":
            return Guard(-self.size - 1, ">=")
        return Guard(self.size, "!=" if self.relation == "==" else "==")

    def __str__(self) -> str:
        return f"{self.size} {self.relation} 0"

    @property
    def always_holds(self) -> bool:
        if self.relation == "!=":
            return is_never_negative(self.size - 1) or is_never_negative(-self.size - 1)
        return self.size == 0 if self.relation == "==" else is_never_negative(self.size)


@attrs.frozen
class SymbolSource:
    """The origin of a symbol's value, as text for an error message: "{tensor} has 12 {location}"."""

    tensor: str
    location: str


@attrs.define
class Assumptions:
    """The symbols that lowering has created so far, and the guards on them.

    A hint is a symbol's value in the run that caused this lowering. Every guard holds for the hints.
    """

    sources: list[SymbolSource] = attrs.Factory(list)
    hints: list[int | None] = attrs.Factory(list)
    guards: dict[Guard, None] = attrs.Factory(dict)
    replacements: dict[Atom, Size] = attrs.Factory(dict)
    _substitution: Substitution | None = None

    def copy(self, hints: list[int | None]) -> Assumptions:
        return Assumptions(list(self.sources), list(hints), dict(self.guards), dict(self.replacements))

    def create_symbol(self, source: SymbolSource, hint: int | None, signed: bool = False) -> Expr:
        self.sources.append(source)
        self.hints.append(hint)
        return Expr.from_atom(Symbol(len(self.sources) - 1, signed))

    def resolve(self, size: Size) -> Size:
        """Return `size` in its simplest form, given the assumed equalities."""
        if isinstance(size, int) or not self.replacements:
            return size
        self._substitution = self._substitution or Substitution(self.replacements)
        return self._substitution(size)

    def get_hint(self, size: Size) -> int | None:
        """Return the value of `size` under the hints, or None if one of its symbols has no hint."""
        if any(self.hints[symbol.index] is None for symbol in get_symbols(size)):
            return None
        return self._estimate_size(size)

    def decide(self, left: Size, relation: Relation, right: Size, default: bool | None = None) -> bool:
        """Return whether `left relation right` holds, and add a guard on the result unless it is provable.

        If a symbol has no hint, the result is `default`, or is computed from typical sizes if `default` is None.
        """
        guard = Guard(self.resolve(left - right), relation)
        if guard.always_holds or guard in self.guards:
            return True
        if (~guard).always_holds or ~guard in self.guards:
            return False
        if default is None or self.get_hint(guard.size) is not None:
            default = RELATIONS[relation](self._estimate_size(guard.size), 0)
        self._add_guard(guard if default else ~guard)
        return bool(default)

    def require(self, left: Size, relation: Relation, right: Size, requirement: str) -> None:
        """Assume `left relation right`, which every valid run satisfies, or raise ShapeError if it is false.

        `requirement` is the error message, and continues the sentence "node 'N' ...".
        """
        if not self.decide(left, relation, right, default=True):
            raise ShapeError(requirement, left, right)

    def specialise(self, size: Size) -> int:
        """Return `size` as a literal, and guard on that value. Each distinct value then compiles a variant."""
        size = self.resolve(size)
        if isinstance(size, int):
            return size
        value = self.get_hint(size)
        if value is None:
            raise ShapeError("requires the concrete value of a size that is symbolic until the first run", size)
        self._add_guard(Guard(size - value, "=="))
        return value

    def describe_sizes(self, sizes: tuple[Size, ...]) -> str:
        """Describe the input sizes on which `sizes` depend. The text is empty if they depend only on the model."""
        indices = sorted({symbol.index for size in sizes for symbol in get_symbols(size)})
        descriptions = [f"{self.sources[i].tensor} has {self.hints[i]} {self.sources[i].location}" for i in indices]
        return (", but " if len(descriptions) == 2 else ", ").join(descriptions)

    def _estimate_size(self, size: Size) -> int:
        return int(Interpreter(lambda s: TYPICAL_SIZE if self.hints[s.index] is None else self.hints[s.index])(size))

    def _add_guard(self, guard: Guard) -> None:
        self.guards[guard] = None
        if guard.relation == "==" and (solution := _solve_for_atom(guard.size)):
            self.replacements[solution[0]] = solution[1]
            self._substitution = None


def _solve_for_atom(difference: Size) -> tuple[Atom, Size] | None:
    """Solve `difference == 0` for one atom, and return the atom and its value, or None if that is impossible.

    An opaque atom is preferred, and then the newest symbol.
    """
    solutions = []
    for monomial, coefficient in get_terms(difference):
        if len(monomial) != 1:
            continue
        atom = monomial[0]
        rest = difference - coefficient * Expr.from_atom(atom)
        if not any(c % coefficient for _, c in get_terms(rest)) and not _contains_atom(rest, atom):
            solutions.append((atom, rest // -coefficient))
    return max(solutions, key=lambda s: (isinstance(s[0], Opaque), max(map(hash, s[0].symbols))), default=None)


def _contains_atom(size: Size, target: Atom) -> bool:
    if isinstance(target, Symbol):
        return target in get_symbols(size)
    return any(
        atom == target
        or (isinstance(atom, Opaque) and (_contains_atom(atom.left, target) or _contains_atom(atom.right, target)))
        for atom in iterate_atoms(size)
    )
