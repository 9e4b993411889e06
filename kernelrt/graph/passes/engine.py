"""The rule engine.

A pass rebuilds the graph once, inputs first, and applies its rules to each value until none has a replacement.
Rebuilding in a fresh scope also folds constants, merges common subexpressions and eliminates dead code.
"""

from collections import Counter
from collections.abc import Callable, Container, Sequence

import attrs

from kernelrt.diagnostics import DebugLevel, is_debug_enabled, print_debug_section
from kernelrt.errors import ModelError
from kernelrt.graph.core.rewrite_log import Rewrite, RewriteLog
from kernelrt.graph.core.scope import Scope, get_assumptions, get_current_scope
from kernelrt.graph.core.value import Primitive, Value, format_graph, sort_topologically
from kernelrt.graph.primitives import Remap, get_base
from kernelrt.graph.shape_constraints import ShapeError

type RuleFunction = Callable[[Value], Value | None]


@attrs.frozen
class Rule:
    """A rewrite of values whose primitive is an instance of `root`. Create one with the `rule` decorator."""

    root: type[Primitive] | tuple[type[Primitive], ...]
    replace: RuleFunction
    may_repeat_work: bool = False

    @property
    def name(self) -> str:
        return self.replace.__name__


def rule(*roots: type[Primitive], may_repeat_work: bool = False) -> Callable[[RuleFunction], Rule]:
    """Return a decorator that turns a function into a Rule for values whose primitive is one of `roots`.

    The function takes a value, and returns an equal value or None. The engine rejects a replacement that would
    recompute a value with another reader, unless `may_repeat_work` is true.
    """
    return lambda replace: Rule(roots, replace, may_repeat_work)


@attrs.frozen
class Pass:
    """A list of `rules` that are applied together. `name` identifies the pass in debug output and in the tools."""

    name: str
    rules: Sequence[Rule]
    find_exempt: Callable[[Sequence[Value]], Container[Value]] | None = None
    """A function from the graph's roots to the values that the rules must not rewrite."""


def run_passes(roots: Sequence[Value], passes: Sequence[Pass]) -> list[Value]:
    """Apply `passes` in order to the graph of `roots`, and return the new roots.

    Raises ModelError if a rule meets operands that it cannot accept, and AssertionError if a rule changes a value's
    dtype or shape.
    """
    roots, rewrite_log = list(roots), get_current_scope().rewrite_log
    if is_debug_enabled(DebugLevel.GRAPHS):
        print_debug_section("graph as lowered", format_graph(roots))
    for current_pass in passes:
        with Scope(get_assumptions()).activate() as scope:
            rewriter = _Rewriter(current_pass, scope, rewrite_log)
            roots = rewriter.rewrite(roots)
        if is_debug_enabled(DebugLevel.GRAPHS):
            fired = ", ".join(f"{name} ×{count}" for name, count in rewriter.fired_counts.items())
            print_debug_section(
                f"graph after {current_pass.name}: {fired or 'unchanged'}", format_graph(roots) if fired else ""
            )
    return roots


@attrs.define
class _Rewriter:
    current_pass: Pass
    scope: Scope
    rewrite_log: RewriteLog | None
    reader_counts: Counter[Value] = attrs.Factory(Counter)
    """For each new value, the count of its readers, including those not yet rebuilt from the old graph."""
    fired_counts: Counter[str] = attrs.Factory(Counter)

    def rewrite(self, roots: list[Value]) -> list[Value]:
        order = sort_topologically(roots, lambda value: value.is_constant)
        op_types = {type(value.op) for value in order if not value.is_constant}
        if not any(
            issubclass(op_type, candidate.root) for op_type in op_types for candidate in self.current_pass.rules
        ):
            return roots
        old_reader_counts = Counter([*roots, *(x for value in order if not value.is_constant for x in value.inputs)])
        exempt = self.current_pass.find_exempt(roots) if self.current_pass.find_exempt else ()
        rebuilt: dict[Value, Value] = {}
        rewritten: dict[Value, Value] = {}
        for old in order:
            if old.is_constant:
                rebuilt[old] = self.scope.values.setdefault((old.op, old.inputs), old)
                continue
            self.scope.origins = old.origins
            inputs = [rebuilt[operand] for operand in old.inputs]
            # Most values have their old inputs, and need not be checked and folded again.
            is_unchanged = (
                tuple(inputs) == old.inputs and self.scope.values.setdefault((old.op, old.inputs), old) is old
            )
            value = old if is_unchanged else old.op(*inputs)
            self._update_reader_count(rewritten.get(value, value), old_reader_counts[old])
            for operand in inputs:
                self._update_reader_count(operand, -1)
            if value not in rewritten:
                rewritten[value] = (
                    value if old in exempt else self._rewrite_to_fixed_point(value, old_reader_counts[old])
                )
            rebuilt[old] = rewritten[value]
        if self.rewrite_log:
            self.rewrite_log.update_tensors(rebuilt)
        return [rebuilt[root] for root in roots]

    def _rewrite_to_fixed_point(self, value: Value, reader_count: int) -> Value:
        while not value.is_constant:
            candidates = (candidate for candidate in self.current_pass.rules if isinstance(value.op, candidate.root))
            attempts = (self._apply_rule(candidate, value, reader_count) for candidate in candidates)
            replacement = next((attempt for attempt in attempts if attempt is not None), None)
            if replacement is None:
                break
            value = replacement
        return value

    def _apply_rule(self, candidate: Rule, value: Value, reader_count: int) -> Value | None:
        self.scope.operands.clear()
        try:
            replacement = candidate.replace(value)
        except ShapeError as error:  # A decomposition checks dtypes more strictly than its composite does.
            raise ModelError(f"node {', '.join(map(repr, value.origins))} {error}.") from None
        if replacement is None or replacement is value:
            return None
        same_sizes = [
            get_assumptions().resolve(a - b) == 0 for a, b in zip(replacement.shape, value.shape, strict=False)
        ]
        if (replacement.dtype, replacement.ndim) != (value.dtype, value.ndim) or not all(same_sizes):
            raise AssertionError(f"rule {candidate.name} turned {value!r} into {replacement!r} at {value.origins}")
        created = self._update_reader_count(replacement, reader_count)
        removed = self._update_reader_count(value, -reader_count)
        reused = {*map(get_base, [*self.scope.operands, replacement])}
        if not candidate.may_repeat_work and self._has_repeated_work(removed, reused):
            self._update_reader_count(value, reader_count)
            self._update_reader_count(replacement, -reader_count)
            return None
        origins = dict.fromkeys(name for old in reversed(removed) if _is_computed(old) for name in old.origins)
        for new in created:
            new.origins = tuple(origins) or new.origins
        self.fired_counts[candidate.name] += 1
        if self.rewrite_log:
            nodes = tuple(origins) or value.origins
            self.rewrite_log.rewrites.append(Rewrite(self.current_pass.name, candidate.name, value, replacement, nodes))
        return replacement

    def _has_repeated_work(self, removed: list[Value], reused: set[Value]) -> bool:
        """Return whether the rule absorbed a computed operand of `removed` that still has another reader."""
        sources = (get_base(operand) for value in removed for operand in value.inputs)
        return any(self.reader_counts[value] > 0 and _is_computed(value) and value not in reused for value in sources)

    def _update_reader_count(self, value: Value, change: int) -> list[Value]:
        """Add `change` to the reader count of `value`. Return the values that became live or dead as a result."""
        toggled, stack = [], [(value, change)]
        while stack:
            value, change = stack.pop()
            if not value.is_constant:
                self.reader_counts[value] += change
                if self.reader_counts[value] in (0, change):
                    toggled.append(value)
                    stack.extend((operand, 1 if change > 0 else -1) for operand in value.inputs)
        return toggled


def _is_computed(value: Value) -> bool:
    return bool(value.inputs) and not value.is_constant and not isinstance(value.op, Remap)
