"""Sizes: integers, or canonical integer polynomials over symbols and opaque floordiv, min, max and group terms.

A size that is known is a plain `int`, never an `Expr`. `==` compares structure, so it proves that two sizes
are equal but not that they differ; `Assumptions` decides the rest.
"""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, reduce
from typing import Any
from weakref import WeakValueDictionary

import attrs

TYPICAL_SIZE = 128
"""The value assumed for a symbol where an estimate is needed, as in ordering buffers. No result depends on it."""

MAX_CASE_SPLITS = 3
"""How many min and max terms a proof may split on; each one doubles its cost."""

MAX_FLAT_TERMS = 32
"""A sum with more distinct terms is split into groups. The anchors of a five-level feature pyramid have up to 20."""

GROUP_TERM_COUNT = 8
"""The fan-out of the tree of groups. A prefix sum has fewer terms than this for each level of the tree."""

MAX_MERGED_DIVISOR = 1 << 31
"""Nested divisions are merged up to this divisor, so that the merged dividend stays far within int64."""

type Bounds = tuple[float, float]

memoise = lru_cache(maxsize=4096, typed=True)
"""A cache for size arithmetic, since every pass over every layer repeats the same few sums, products and proofs."""


@attrs.frozen
class Symbol:
    """An integer whose value is known at bind. It is `signed` only if it was read from a tensor's elements."""

    index: int
    signed: bool = False

    def __hash__(self) -> int:
        return self.index

    def __repr__(self) -> str:
        return f"{'v' if self.signed else 's'}{self.index}"

    @property
    def bounds(self) -> Bounds:
        return (-math.inf if self.signed else 0, math.inf)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset([self])

    @property
    def typical_value(self) -> int:
        return TYPICAL_SIZE


@attrs.frozen
class Opaque:
    """A term that is not polynomial. `kind` is GROUP, or indexes OPAQUE_NAMES.

    A GROUP is the polynomial `left`, which arithmetic and proofs never expand. Its `right` is 0.

    Terms are ordered by their hashes, so no field is a string: the hash of a string differs between processes.
    """

    kind: int
    left: Size
    right: Size

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.kind, self.left, self.right))

    def __repr__(self) -> str:
        return f"({self.left})" if self.kind == GROUP else f"{OPAQUE_NAMES[self.kind]}({self.left}, {self.right})"

    @cached_property
    def bounds(self) -> Bounds:
        (low, high), (other_low, other_high) = get_bounds(self.left), get_bounds(self.right)
        if self.kind == GROUP:
            return low, high
        if self.kind != FLOORDIV:
            select = min if self.kind == MIN else max
            return select(low, other_low), select(high, other_high)
        if isinstance(self.right, int):
            return (low if math.isinf(low) else low // self.right, high if math.isinf(high) else high // self.right)
        return (0, high) if low >= 0 and other_low >= 0 else (-math.inf, math.inf)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return get_symbols(self.left) | get_symbols(self.right)

    @cached_property
    def typical_value(self) -> int:
        left = estimate_size(self.left)
        return (
            left if self.kind == GROUP else estimate_size(SIZE_OPERATIONS[self.kind](left, estimate_size(self.right)))
        )

    @cached_property
    def complexity(self) -> int:
        """The complexity of the more complex operand. The terms of a group count as one, since nothing expands them."""
        if self.kind == GROUP:
            return 1 + _get_max_atom_complexity(self.left)
        return max(get_complexity(self.left), get_complexity(self.right))


FLOORDIV, MIN, MAX, GROUP = range(4)
OPAQUE_NAMES = ("floordiv", "min", "max")

type Atom = Symbol | Opaque
type Monomial = tuple[Atom, ...]


@attrs.frozen
class Expr:
    """A symbolic size, stored as (monomial, coefficient) pairs with the highest degree first."""

    terms: tuple[tuple[Monomial, int], ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    @staticmethod
    def from_atom(atom: Atom) -> Expr:
        return Expr((((atom,), 1),))

    def __add__(self, other: Size) -> Size:
        return _add_sizes(self, other) if isinstance(other, int | Expr) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return self if other == 1 else _multiply_sizes(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if isinstance(other, int | Expr) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __bool__(self) -> bool:
        raise TypeError(f"cannot convert the symbolic size {self} to bool; use get_assumptions().decide()")

    def __repr__(self) -> str:
        def format_term(monomial: Monomial, coefficient: int) -> str:
            factors = [] if coefficient == 1 and monomial else [coefficient]
            return "*".join(map(str, [*factors, *monomial]))

        return "+".join(format_term(*pair) for pair in self.terms).replace("+-", "-").replace("-1*", "-")

    @cached_property
    def bounds(self) -> Bounds:
        products = [reduce(_multiply_bounds, (atom.bounds for atom in m), (float(c), float(c))) for m, c in self.terms]
        # The built-in `sum` compensates for rounding, which computes inf - inf and sets the invalid-operation flag.
        return reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), products)

    @cached_property
    def complexity(self) -> int:
        """The count of factors in all terms, plus the highest complexity of any opaque atom among them."""
        return sum(len(monomial) for monomial, _ in self.terms) + _get_max_atom_complexity(self)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(atom.symbols for atom in iterate_atoms(self)))


type Size = int | Expr
type Shape = tuple[Size, ...]


_OPAQUES: WeakValueDictionary[tuple[int, Size, Size], Opaque] = WeakValueDictionary()


def _intern_opaque(kind: int, left: Size, right: Size) -> Opaque:
    """Return the unique Opaque with these fields, so that comparing two sizes never recurses into their atoms."""
    return _OPAQUES.setdefault((kind, left, right), Opaque(kind, left, right))


def get_terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Expr):
        return size.terms
    return (((), size),) if size else ()


def _collect_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    """Return the canonical sum of `terms`, with like terms combined."""
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    nonzero = sorted(((m, c) for m, c in totals.items() if c), key=lambda term: (-len(term[0]), [*map(hash, term[0])]))
    if not nonzero or not nonzero[0][0]:
        return nonzero[0][1] if nonzero else 0
    return Expr(tuple(nonzero))


@memoise
def _add_sizes(a: Size, b: Size) -> Size:
    return _collect_terms([*get_terms(a), *get_terms(b)])


@memoise
def _multiply_sizes(a: Size, b: Size) -> Size:
    return _collect_terms((tuple(sorted(m + n, key=hash)), c * d) for m, c in get_terms(a) for n, d in get_terms(b))


def _multiply_bounds(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def get_bounds(size: Size) -> Bounds:
    return size.bounds if isinstance(size, Expr) else (size, size)


def get_complexity(size: Size) -> int:
    return size.complexity if isinstance(size, Expr) else 0


def _get_max_atom_complexity(size: Size) -> int:
    return max((atom.complexity for atom in iterate_atoms(size) if isinstance(atom, Opaque)), default=0)


def iterate_atoms(size: Size) -> Iterator[Atom]:
    return (atom for monomial, _ in get_terms(size) for atom in monomial)


def get_symbols(size: Size) -> frozenset[Symbol]:
    return size.symbols if isinstance(size, Expr) else frozenset()


def is_literal(shape: Iterable[Size]) -> bool:
    return all(isinstance(size, int) for size in shape)


def prod(sizes: Iterable[Size]) -> Size:
    return reduce(operator.mul, sizes, 1)


def is_wide_sum(addends: Iterable[Size]) -> bool:
    """Return whether the sum of `addends` has too many terms to be one flat polynomial."""
    return len({monomial for size in addends for monomial, _ in get_terms(size)}) > MAX_FLAT_TERMS


def compute_prefix_sums(addends: Sequence[Size]) -> list[Size]:
    """Return 0, the first addend, the sum of the first two, and so on up to the total.

    As flat polynomials, the prefix sums of n symbols have n²/2 terms. Those of a wide sum instead share a balanced
    tree of groups, so each has O(log n) terms and bind computes each group once.
    """
    if not is_wide_sum(addends):
        return list(itertools.accumulate(addends, initial=0))
    prefix_sums: list[Size] = [0]
    levels: list[Size] = [0]
    for addend in addends:
        levels[0] += addend
        level = 0
        while len(get_terms(levels[level])) >= GROUP_TERM_COUNT:
            if level + 1 == len(levels):
                levels.append(0)
            levels[level], levels[level + 1] = 0, levels[level + 1] + _group_terms(levels[level])
            level += 1
        prefix_sums.append(_collect_terms(term for partial_sum in levels for term in get_terms(partial_sum)))
    return prefix_sums


def _group_terms(size: Size) -> Size:
    """Return `size` as a single term."""
    return size if len(get_terms(size)) <= 1 else Expr.from_atom(_intern_opaque(GROUP, size, 0))


@memoise
def is_never_negative(size: Size, max_splits: int = MAX_CASE_SPLITS) -> bool:
    """Return whether `size >= 0` can be proved by splitting on at most `max_splits` min and max terms."""
    if get_bounds(size)[0] >= 0:
        return True
    for monomial, coefficient in get_terms(size) if max_splits else ():
        match monomial:
            case (Opaque(kind, left, right) as atom,) if kind in (MIN, MAX):
                rest = size - coefficient * Expr.from_atom(atom)
                cases = (is_never_negative(rest + coefficient * operand, max_splits - 1) for operand in (left, right))
                return any(cases) if (kind == MAX) == (coefficient > 0) else all(cases)
    return False


@memoise
def divide_exactly(dividend: Size, divisor: Size) -> Size | None:
    """Return the polynomial that gives `dividend` when multiplied by `divisor`, or None if there is none."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    leading, leading_coefficient = get_terms(divisor)[0]
    quotient: Size = 0
    while dividend != 0:
        monomial, coefficient = get_terms(dividend)[0]
        if coefficient % leading_coefficient or Counter(leading) - Counter(monomial):
            return None
        term = _collect_terms(
            [(tuple((Counter(monomial) - Counter(leading)).elements()), coefficient // leading_coefficient)]
        )
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


@memoise
def floordiv(dividend: Size, divisor: Size) -> Size:
    """Return `dividend // divisor`, or zero if `divisor` is zero, which is also what bind computes."""
    if divisor == 0:
        return 0
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if (quotient := divide_exactly(dividend, divisor)) is not None:
        return quotient
    if isinstance(divisor, Expr):
        return Expr.from_atom(_intern_opaque(FLOORDIV, dividend, divisor))
    if divisor < 0:
        return floordiv(-dividend, -divisor)
    integer_part = _collect_terms((m, c // divisor) for m, c in get_terms(dividend) if not m or c % divisor == 0)
    remainder = dividend - integer_part * divisor
    common_factor = math.gcd(divisor, *(c for m, c in get_terms(remainder) if m))
    return integer_part + _create_opaque_quotient(
        _collect_terms((m, c // common_factor) for m, c in get_terms(remainder)), divisor // common_factor
    )


def _create_opaque_quotient(dividend: Size, divisor: int) -> Size:
    for monomial, coefficient in get_terms(dividend):
        match monomial:
            case (Opaque(kind, inner, int(first)) as atom,) if kind == FLOORDIV and coefficient == 1:
                if first * divisor <= MAX_MERGED_DIVISOR:
                    # Merging gives a stack of strided layers one division, which also makes their sizes comparable.
                    return floordiv(inner + (dividend - Expr.from_atom(atom)) * first, first * divisor)
    atom = _intern_opaque(FLOORDIV, dividend, divisor)
    low, high = atom.bounds
    return int(low) if low == high else Expr.from_atom(atom)


def ceildiv(dividend: Size, divisor: Size) -> Size:
    return floordiv(dividend + divisor - 1, divisor)


def round_up(size: Size, unit: Size) -> Size:
    return ceildiv(size, unit) * unit


def _create_min_or_max(kind: int, a: Size, b: Size) -> Size:
    for low, high in (a, b), (b, a):
        if is_never_negative(high - low):
            return low if kind == MIN else high
    return Expr.from_atom(_intern_opaque(kind, *sorted((a, b), key=hash)))


def minimum(a: Size, b: Size) -> Size:
    return _create_min_or_max(MIN, a, b)


def maximum(a: Size, b: Size) -> Size:
    return _create_min_or_max(MAX, a, b)


def clamp(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)


def greater_equal(a: Size, b: Size) -> Size:
    """Return a size that is 1 if `a >= b`, and otherwise 0."""
    return clamp(a - b + 1, 0, 1)


SIZE_OPERATIONS = (floordiv, minimum, maximum)


class Interpreter:
    """Evaluates sizes in any arithmetic with `+` and `*`: integers, other sizes, bind registers or kernel values."""

    def __init__(
        self, symbol: Callable[[Symbol], Any], operations: tuple[Callable[[Any, Any], Any], ...] = SIZE_OPERATIONS
    ) -> None:
        """Use `symbol` to evaluate each symbol, and `operations` for floordiv, min and max."""
        self._symbol, self._operations = symbol, operations
        self._results: dict[Expr | Atom, Any] = {}

    def __call__(self, size: Size) -> Any:
        if isinstance(size, int):
            return size
        if size not in self._results:
            terms = (reduce(operator.mul, map(self.evaluate_atom, monomial), factor) for monomial, factor in size.terms)
            self._results[size] = reduce(operator.add, terms)
        return self._results[size]

    def evaluate_atom(self, atom: Atom) -> Any:
        if atom not in self._results:
            if isinstance(atom, Symbol):
                self._results[atom] = self._symbol(atom)
            elif atom.kind == GROUP:
                self._results[atom] = self._evaluate_group(atom)
            else:
                self._results[atom] = self._operations[atom.kind](self(atom.left), self(atom.right))
        return self._results[atom]

    def _evaluate_group(self, group: Opaque) -> Any:
        return self(group.left)


class Substitution(Interpreter):
    """Replaces atoms by sizes, recursively. It compresses the chains in `replacements` in place."""

    def __init__(self, replacements: dict[Atom, Size]) -> None:
        super().__init__(Expr.from_atom)
        self._replacements = replacements

    def evaluate_atom(self, atom: Atom) -> Size:
        if atom in self._replacements:
            return self._resolve_replacement(atom)
        rebuilt: Size = super().evaluate_atom(atom)
        return rebuilt if rebuilt == Expr.from_atom(atom) else self(rebuilt)

    def _evaluate_group(self, group: Opaque) -> Size:
        return _group_terms(self(group.left))

    def _resolve_replacement(self, atom: Atom) -> Size:
        """Return the final replacement of `atom`.

        Each input of a graph can add a link to a chain of replacements, so this uses a stack and not recursion.
        """
        stack = [atom]
        while stack:
            replacement = self._replacements[stack[-1]]
            if unresolved := [
                a for a in iterate_atoms(replacement) if a in self._replacements and a not in self._results
            ]:
                stack += unresolved
            else:
                resolved = stack.pop()
                self._replacements[resolved] = self._results[resolved] = self(replacement)
        return self._replacements[atom]


@memoise
def estimate_size(size: Size) -> int:
    """Return the value of `size` with every symbol set to TYPICAL_SIZE."""
    return sum(
        math.prod((atom.typical_value for atom in monomial), start=factor) for monomial, factor in get_terms(size)
    )


def map_sizes[T](structure: T, transform: Callable[[Expr], Size]) -> T:
    """Apply `transform` to every symbolic size in `structure`, which nests tuples and frozen attrs classes.

    Parts that do not change are returned as the same objects.
    """
    item: Any = structure
    if isinstance(item, Expr):
        item = transform(item)
    elif isinstance(item, tuple):
        parts = [map_sizes(part, transform) for part in item]
        if any(map(operator.is_not, parts, item, strict=True)):
            item = type(item)(*parts) if hasattr(item, "_fields") else tuple(parts)
    elif fields := getattr(type(item), "__attrs_attrs__", None):
        before = tuple(getattr(item, field.name) for field in fields)
        if (after := map_sizes(before, transform)) is not before:
            item = type(item)(*after)
    return item


def create_size_evaluator(symbols: Sequence[int]) -> Callable[[Size], int]:
    """Return a function that evaluates a size, where symbol i has the value `symbols[i]`."""
    return Interpreter(lambda symbol: symbols[symbol.index])
