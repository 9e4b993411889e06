import itertools
import operator
import random

import pytest

from kernelrt.graph import sizes
from kernelrt.graph.shape_constraints import Assumptions, ShapeError, SymbolSource
from kernelrt.graph.sizes import Expr, Interpreter, Symbol

a, b, c = (Expr.from_atom(Symbol(index)) for index in range(3))
signed = Expr.from_atom(Symbol(3, signed=True))

OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sizes.minimum, min),
    (sizes.maximum, max),
]


def create_random_size(generator, depth):
    """Return a random size of nesting `depth`, and a function that computes it from the symbols' integer values."""
    if depth == 0:
        index, literal = generator.randrange(6), generator.randint(-4, 9)
        return ((a, b, c, signed)[index], operator.itemgetter(index)) if index < 4 else (literal, lambda _: literal)
    left, f = create_random_size(generator, depth - 1)
    if generator.random() < 0.3:
        divisor = generator.choice([-3, 2, 3, 4, 8])
        return sizes.floordiv(left, divisor), lambda values: f(values) // divisor
    (right, g) = create_random_size(generator, generator.randrange(depth))
    (symbolic, reference) = generator.choice(OPERATIONS)
    return symbolic(left, right), lambda values: reference(f(values), g(values))


def test_random_size_simplification_preserves_value_and_bounds():
    generator = random.Random(0)
    for _ in range(600):
        size, reference = create_random_size(generator, 4)
        low, high = sizes.get_bounds(size)
        for _ in range(8):
            values = [*(generator.choice([0, 1, 2, 7, 33]) for _ in range(3)), generator.randint(-9, 9)]
            assert Interpreter(lambda symbol, values=values: values[symbol.index])(size) == reference(values), size
            assert low <= reference(values) <= high
            assert reference(values) >= 0 or not sizes.is_never_negative(size)


def test_equal_polynomials_have_same_canonical_form():
    assert (a + b) * (a - b) == a * a - b * b
    assert a * b * 384 // (b * 12) == 32 * a
    assert (a * b + a) // (b + 1) == a
    assert (a - 1) // 2 // 2 == (a - 1) // 4
    assert sizes.minimum(sizes.minimum(a, 512), a) == sizes.minimum(a, 512)
    assert type(a + 3 - a) is int


def test_compute_prefix_sums_of_many_symbols_are_short_and_exact():
    generator = random.Random(0)
    values = [generator.randrange(50) for _ in range(1000)]
    addends = [Expr.from_atom(Symbol(index)) * (index % 3) + index % 2 for index in range(1000)]
    evaluate, prefix_sums = Interpreter(lambda symbol: values[symbol.index]), sizes.compute_prefix_sums(addends)
    assert [*map(evaluate, prefix_sums)] == [*itertools.accumulate(map(evaluate, addends), initial=0)]
    assert max(map(sizes.get_complexity, prefix_sums)) <= sizes.MAX_FLAT_TERMS
    assert all(map(sizes.is_never_negative, prefix_sums))
    assert sizes.estimate_size(prefix_sums[-1]) == sum(map(sizes.estimate_size, addends))


def create_assumptions(*hints):
    assumptions = Assumptions()
    return assumptions, [
        assumptions.create_symbol(SymbolSource(f"input {i}", "on axis 0"), n) for i, n in enumerate(hints)
    ]


def test_require_equality_eliminates_more_complex_side():
    assumptions, (x, y) = create_assumptions(None, None)
    assumptions.require(sizes.minimum(x, 512), "==", x, "")
    assumptions.require(y, "==", x, "")
    assert assumptions.resolve(sizes.minimum(y, 512) + y) == 2 * x
    assert len(assumptions.guards) == 2


def test_decide_uses_hints_and_adds_no_guard_for_provable_relation():
    assumptions, (x, y) = create_assumptions(3, 5)
    assert assumptions.decide(x + 1, "!=", 0) and not assumptions.guards
    assert not assumptions.decide(x, "==", y, default=True)
    with pytest.raises(ShapeError):
        assumptions.require(x, ">=", y, "")
