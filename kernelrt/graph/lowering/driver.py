"""Lowers the user's nodes to primitives, one segment at a time.

A node that needs a run-time value (a data-dependent size, a branch's condition, the result of Python code) is deferred
while all others are lowered. The segment then computes only the values that the deferred nodes query, and the query
results start the next segment. Most models have a single segment.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kernelrt.dtypes import OBJECT
from kernelrt.errors import Error, InputError, ModelError, OutOfMemoryError, UnsupportedError
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.rewrite_log import TRACING, NodeOutput, RewriteLog, Tracing
from kernelrt.graph.core.scope import Scope
from kernelrt.graph.core.value import NotYetKnown, Primitive, Value, sort_topologically
from kernelrt.graph.lowering.lowered_segment import HostInvocation, LoweredSegment
from kernelrt.graph.lowering.segment_bound import find_boundary
from kernelrt.graph.lowering.string_fallback import find_string_operations, move_strings_to_host
from kernelrt.graph.lowering.worklist import Worklist
from kernelrt.graph.model.kernel_graph import TRAINING_DOMAIN, KernelGraph, Node, TensorSpec
from kernelrt.graph.model.namespace import add_internal_suffix, split_internal_suffix
from kernelrt.graph.operators import HostCall, Inline, apply_operator
from kernelrt.graph.operators.registry import Body, OperatorName, has_effect
from kernelrt.graph.primitives.containers import Container, ContainerInput, EmptyOptional, is_container, list_parts
from kernelrt.graph.shape_constraints import Assumptions, ShapeError, SymbolSource
from kernelrt.graph.sizes import Expr, Size, get_complexity, map_sizes
from kernelrt.limits import MAX_INLINE_DEPTH, MAX_SEGMENTS, MAX_SIZE_COMPLEXITY, check_axes
from kernelrt.plan.segments import ValueQuery


@attrs.define
class Lowering:
    """The state of lowering between two segments.

    `lower_next_segment` may be called once for each set of query results, on one thread at a time.
    """

    graph: KernelGraph
    fetch: tuple[str, ...]
    worklist: Worklist
    queries: list[ValueQuery]
    query_subjects: list[tuple[TensorSpec, str] | tuple[Value, str]]
    """The tensor that each query is about, and its description for error messages."""
    values: dict[str, Value] = attrs.Factory(dict)
    slots: dict[Value, int] = attrs.Factory(dict)
    scope: Scope = attrs.Factory(Scope)
    overwritten_slots: dict[str, int] = attrs.Factory(dict)
    """For each result that may overwrite a feed, the slot of that feed."""
    slot_count: int = 0
    inline_count: int = 0
    segment_count: int = 0
    feeds_are_checked: bool = True
    """Whether the feeds are known to have the sizes that their specs declare."""
    untraced: dict[NodeOutput, Value | None] = attrs.Factory(dict)
    """When tracing, the outputs of lowered nodes that no segment has computed yet."""
    existing: set[Value] = attrs.Factory(set)
    """While a segment is lowered, the operands and results of its nodes so far, with the trees of their sequences.

    The search for string operations stops at these values, and so visits only those that one node added.
    """

    @staticmethod
    def from_graph(graph: KernelGraph, feed_specs: Sequence[TensorSpec], fetch: tuple[str, ...]) -> Lowering:
        """Return the initial state for computing `fetch`. The feeds take the first slots, in `feed_specs` order."""
        queries = [ValueQuery(slot, "type") for slot in range(len(feed_specs))]
        worklist = Worklist.from_nodes(find_needed_nodes(graph.nodes, fetch, graph.functions))
        lowering = Lowering(graph, fetch, worklist, queries, [(spec, f"input {spec.name!r}") for spec in feed_specs])
        lowering.slot_count, feed_slots = len(feed_specs), {spec.name: slot for slot, spec in enumerate(feed_specs)}
        lowering.overwritten_slots = {
            name: feed_slots[input_name] for name, input_name in graph.updates.items() if input_name in feed_slots
        }
        with lowering.scope.activate():
            lowering.values = {name: P.create_constant(weight) for name, weight in graph.weights.items()}
        return lowering

    def start_subgraph(self, body: Body) -> Lowering:
        """Return the initial state for `body`, a subgraph that one of this graph's host calls runs."""
        graph = attrs.evolve(body.graph, functions=self.graph.functions)
        lowering = Lowering.from_graph(graph, graph.inputs, graph.output_names)
        lowering.values |= body.constants
        lowering.feeds_are_checked = False
        return lowering

    def lower_next_segment(self, contents: Mapping[int, Any] | None, symbols: Sequence[int] = ()) -> LoweredSegment:
        """Lower the next segment, for a run with the slot `contents` and the earlier segments' `symbols`.

        If `contents` is None, the first segment is lowered from the declared types of the inputs.
        """
        self._check_segment_count()
        scope = self.scope.create_continuation(list(symbols))
        worklist = self.worklist.start_next_segment(self.segment_count, self.values)
        successor = attrs.evolve(self, scope=scope, worklist=worklist, values=dict(self.values), slots=dict(self.slots))
        successor.untraced, successor.existing = dict(self.untraced), set(self.slots)
        with scope.activate():
            for query, (subject, name) in zip(self.queries, self.query_subjects, strict=True):
                successor._apply_query_result(query, subject, name, contents)
            equality_count = len(scope.assumptions.replacements)
            demands, calls = successor._lower_ready_nodes()
            # A deferred node must query the same values that it will build next time, and new equalities change them.
            while demands and equality_count != (equality_count := len(scope.assumptions.replacements)):
                demands, new_calls = successor._lower_ready_nodes()
                calls += new_calls
            successor.existing.clear()
            segment = successor._end_segment(demands, calls, len(self.scope.assumptions.guards))
        if segment.continuation is None:
            self.scope.discard_continuation(scope)
        return segment

    def _check_segment_count(self) -> None:
        """Raise UnsupportedError if the graph needs more than MAX_SEGMENTS segments.

        Each segment takes milliseconds to compile, so the first also checks a lower bound from the nodes alone.
        """
        if self.segment_count >= MAX_SEGMENTS:
            location = self.query_subjects[0][1]
        elif self.segment_count == 0 and (node := find_boundary(self.graph, self.worklist.list_nodes(), MAX_SEGMENTS)):
            location = f"node {node.name!r} ({node.op_type})"
        else:
            return
        raise UnsupportedError(
            f"the model needs over {MAX_SEGMENTS} segments, each of which ends where a size or a branch depends "
            f"on data, or where Python runs; the last ends at {location}"
        )

    def _define_values(self, names: Iterable[str], values: Iterable[Value]) -> None:
        for name, value in zip(names, values, strict=False):
            self.values[name] = value
            self.existing.update(
                sort_topologically([value], self.existing.__contains__) if is_container(value) else [value]
            )
            self.worklist.mark_defined(name)

    def _apply_query_result(
        self, query: ValueQuery, subject: Any, name: str, contents: Mapping[int, Any] | None
    ) -> None:
        assumptions = self.scope.assumptions
        content: Any = None if contents is None else contents[query.slot]
        if query.kind == "elements":
            self.scope.observed[subject] = np.array(content)
        elif query.kind == "sizes":
            sizes = enumerate(query.evaluate(content)[1])
            symbols = [assumptions.create_symbol(SymbolSource(name, f"at index {i}"), n, signed=True) for i, n in sizes]
            self.scope.observed[subject] = np.array(symbols, OBJECT).reshape(content.shape)
        elif contents is not None and content is None:
            self._define_values([subject.name], [EmptyOptional()()])
        else:
            if contents is None or isinstance(content, np.ndarray):
                value = self._create_input(query.slot, subject, name, content)
            else:
                value = ContainerInput(query.slot, OBJECT, ())()
            self._define_values([subject.name], [value])
            self.slots[value] = query.slot

    def _create_input(self, slot: int, spec: Any, name: str, array: np.ndarray | None) -> Value:
        assumptions = self.scope.assumptions
        dtype, hints = (spec.dtype, [None] * len(spec.shape)) if array is None else (array.dtype, array.shape)
        check_axes(len(hints), name)
        shape: list[Size] = [
            assumptions.create_symbol(SymbolSource(name, f"on axis {i}"), n) for i, n in enumerate(hints)
        ]
        for axis, declared in enumerate(spec.shape if len(spec.shape or ()) == len(shape) > 0 else ()):
            if isinstance(declared, int) and (
                self.feeds_are_checked or (declared == hints[axis] and assumptions.decide(shape[axis], "==", declared))
            ):
                shape[axis] = declared
        return P.Input(slot, dtype, tuple(shape))()

    def _lower_ready_nodes(self) -> tuple[dict[Value, tuple[bool, str]], list[tuple[Node, HostCall]]]:
        """Lower every node that is ready. Return the values that deferred nodes query, and the pending host calls."""
        demands: dict[Value, tuple[bool, str]] = {}
        calls = []
        for position, node in self.worklist.iterate_ready_nodes():
            try:
                result = self._lower_node(node)
            except NotYetKnown as deferral:
                for value in deferral.values:
                    demands[value] = (
                        deferral.exact or demands.get(value, (False,))[0],
                        self._describe_value(value, node),
                    )
                continue
            self.worklist.mark_finished(position)
            if TRACING.get() and not isinstance(result, Inline):
                self.untraced |= {NodeOutput(node.name, name): None for name in node.outputs if name}
            if isinstance(result, Inline):
                if len(position) > MAX_INLINE_DEPTH:
                    raise UnsupportedError(
                        f"node {node.name!r} nests functions or branches over {MAX_INLINE_DEPTH} deep"
                    )
                for index, inner in enumerate(self._inline_body(node, result)):
                    self.worklist.add((*position, index), inner, self.values)
            elif isinstance(result, HostCall):
                calls.append((node, result))
            else:
                self._define_values(node.outputs, result)
        return demands, calls

    def _lower_node(self, node: Node) -> Sequence[Value] | Inline | HostCall:
        self.scope.origins = (node.name,)
        operands = [self._resolve_value(name) if name else None for name in node.inputs]
        captured = dict(zip(node.captured_names, map(self._resolve_value, node.captures), strict=True))
        self.existing.update(operand for operand in operands if operand is not None)
        try:
            result = apply_operator(node, operands, captured, self.graph.functions)
            if isinstance(result, Inline | HostCall):
                return result
            return move_strings_to_host(result, operands, self.existing)
        except ShapeError as error:
            raise _convert_shape_error(error, node, operands, self.scope.assumptions) from None
        except NotYetKnown as deferral:
            if find_string_operations(deferral.values, self.existing):
                raise UnsupportedError(f"kernelrt lacks {node.op_type} of strings (node {node.name!r})") from None
            raise
        except MemoryError as error:
            raise OutOfMemoryError(f"node {node.name!r} ({node.op_type}) is too large to lower: {error}") from None
        except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
            raise ModelError(f"node {node.name!r} ({node.op_type} of {operands}) is malformed: {error}") from error

    def _resolve_value(self, name: str) -> Value:
        """Return the value of the tensor `name`, with the current assumptions applied to its shape."""
        value, assumptions = self.values[name], self.scope.assumptions
        shape = tuple(map(assumptions.resolve, value.shape))
        if any(get_complexity(size) > MAX_SIZE_COMPLEXITY for size in shape):
            if any(assumptions.get_hint(size) is None for size in shape):
                raise InputError(
                    f"tensor {split_internal_suffix(name)[0]!r} has sizes too complex to resolve without a run's inputs"
                )
            shape = tuple(
                assumptions.specialise(size) if get_complexity(size) > MAX_SIZE_COMPLEXITY else size for size in shape
            )
        return value if shape == value.shape or value.dtype == OBJECT else F.require_shape(value, shape)

    def _describe_value(self, value: Value, node: Node) -> str:
        name = next((name for name in node.reads if self.values[name] is value), None)
        if name is None:
            return f"a tensor in node {node.name!r}"
        return f"{'input' if isinstance(value.op, P.Input) else 'tensor'} {split_internal_suffix(name)[0]!r}"

    def _inline_body(self, node: Node, inline: Inline) -> list[Node]:
        """Return the nodes of `inline` with unique tensor names, and Identity nodes that define `node`'s outputs."""
        self.inline_count += 1
        body = inline.body

        def add_suffixes(names: Iterable[str]) -> tuple[str, ...]:
            return tuple(name and add_internal_suffix(name, str(self.inline_count)) for name in names)

        bindings = {name: P.create_constant(weight) for name, weight in body.weights.items()}
        bindings |= inline.bindings
        self._define_values(add_suffixes(bindings), bindings.values())
        if any(node.outputs[len(body.outputs) :]):
            raise ModelError(
                f"node {node.name!r} has {len(node.outputs)} outputs, but its body has {len(body.outputs)}"
            )
        used_outputs = [(spec.name, output) for spec, output in zip(body.outputs, node.outputs, strict=False) if output]
        nodes = [
            attrs.evolve(
                inner,
                inputs=add_suffixes(inner.inputs),
                outputs=add_suffixes(inner.outputs),
                captures=add_suffixes(inner.captures),
                name=inner.name if node.subgraphs else node.name,
            )
            for inner in find_needed_nodes(body.nodes, [name for name, _ in used_outputs], self.graph.functions)
        ]
        return nodes + [
            Node("Identity", add_suffixes([name]), (output,), {}, node.name) for name, output in used_outputs
        ]

    def _allocate_slot(self) -> int:
        self.slot_count += 1
        return self.slot_count - 1

    def _store_value(self, value: Value, writes: _SegmentWrites, is_copy: bool = False) -> int:
        """Return the slot that holds `value` after the segment. With `is_copy`, a numeric tensor gets a new slot."""
        if not isinstance(value.op, Container):
            return self._store_tensor(value, writes, is_copy)
        parts = tuple(self._store_tensor(part, writes, is_copy) for part in list_parts(value))
        writes.containers[slot := self._allocate_slot()] = value.op, parts
        return slot

    def _store_tensor(self, value: Value, writes: _SegmentWrites, is_copy: bool) -> int:
        if value not in self.slots or (is_copy and value.dtype != OBJECT):
            self.slots[value] = self._allocate_slot()
            writes.computed[self.slots[value]] = value
        return self.slots[value]

    def _schedule_host_call(self, node: Node, host: HostCall, writes: _SegmentWrites) -> HostInvocation:
        """Store the inputs of `host`, and make the next segment depend on the types of its outputs."""
        inputs = tuple(None if value is None else self._store_value(value, writes) for value in host.inputs)
        call = HostInvocation(node, host, inputs, tuple(self._allocate_slot() for _ in node.outputs))
        named = [(slot, name) for slot, name in zip(call.outputs, node.outputs, strict=True) if name]
        self.scope.host_calls |= {
            slot: (node.name, tuple(x for x in host.inputs if x is not None)) for slot, _ in named
        }
        self.queries += [ValueQuery(slot, "type") for slot, _ in named]
        self.query_subjects += [(TensorSpec(name), f"tensor {split_internal_suffix(name)[0]!r}") for _, name in named]
        return call

    def _retain_live_values(
        self, demands: dict[Value, tuple[bool, str]], earlier_slots: dict[Value, int], writes: _SegmentWrites
    ) -> set[int]:
        """Store the values that later segments read, forget the others, and return the slots that stay live."""
        fetched, readers = set(self.fetch), self.worklist.reader_counts
        intermediates = _find_costly_intermediates(demands, {*self.values.values(), *earlier_slots})
        self.values = {name: value for name, value in self.values.items() if readers[name] or name in fetched}
        live_values = _find_live_values(
            [*self.values.values(), *intermediates], writes.computed.values(), earlier_slots
        )
        live_slots = {self._store_value(value, writes) for value in live_values}
        live_slots |= {query.slot for query in self.queries}
        if self.worklist.domain_counts[TRAINING_DOMAIN]:
            live_slots |= set(earlier_slots.values())  # A gradient reads values that the forward nodes no longer need.
        self.slots = {value: slot for value, slot in self.slots.items() if slot in live_slots}
        return live_slots

    def _end_segment(
        self,
        demands: dict[Value, tuple[bool, str]],
        pending_calls: list[tuple[Node, HostCall]],
        inherited_guard_count: int,
    ) -> LoweredSegment:
        """Return the finished segment. Values not yet needed are left to later segments, where they can fuse."""
        earlier_slots, writes = dict(self.slots), _SegmentWrites()
        self.untraced = {result: self.values.get(result.tensor, value) for result, value in self.untraced.items()}
        self.queries = [
            ValueQuery(self._store_value(value, writes), "elements" if exact else "sizes")
            for value, (exact, _) in demands.items()
        ]
        self.query_subjects = [(value, label) for value, (_, label) in demands.items()]
        calls = [self._schedule_host_call(node, host, writes) for node, host in pending_calls]
        if self.scope.last_effect is not None:
            self._store_value(self.scope.last_effect, writes)
        results, live_slots = {}, set()
        if self.queries:
            live_slots = self._retain_live_values(demands, earlier_slots, writes)
        elif blocked_node := self.worklist.find_first_unfinished():
            raise ModelError(f"node {blocked_node.name!r} reads a value that nothing produces")
        else:
            # The caller owns each result, so even a feed or a constant is copied.
            results = {name: self._store_value(self.values[name], writes, is_copy=True) for name in self.fetch}
        computed, containers = writes.computed, writes.containers
        replaced_slots = {results[name]: slot for name, slot in self.overwritten_slots.items() if name in results}
        borrowed_results = [name for name, slot in results.items() if slot not in computed and slot not in containers]

        literals = {slot: computed.pop(slot) for slot, value in list(computed.items()) if value.dtype == OBJECT}
        scope = Scope(self.scope.assumptions, rewrite_log=TRACING.get() and RewriteLog())
        with scope.activate():
            outputs = dict(
                zip(
                    computed,
                    _extract_subgraph(list(computed.values()), earlier_slots, scope, self.untraced),
                    strict=True,
                )
            )
        continuation = self if self.queries else None
        self.segment_count += 1
        is_first = self.segment_count == 1
        return LoweredSegment(
            scope,
            outputs,
            literals,
            containers,
            calls,
            self.queries,
            live_slots,
            results,
            borrowed_results,
            replaced_slots,
            inherited_guard_count,
            is_first,
            continuation,
        )


@attrs.frozen
class _SegmentWrites:
    """The slots that the segment being ended writes."""

    computed: dict[int, Value] = attrs.Factory(dict)
    containers: dict[int, tuple[Primitive, tuple[int, ...]]] = attrs.Factory(dict)
    """For each slot of a sequence or an optional, its primitive and the slots of its parts."""


def find_needed_nodes(
    nodes: Sequence[Node], results: Iterable[str], functions: Mapping[OperatorName, KernelGraph]
) -> list[Node]:
    needed_names, needed_nodes = set(results), []
    for node in reversed(nodes):
        if not needed_names.isdisjoint(node.outputs) or has_effect(node, functions):
            needed_nodes.append(node)
            needed_names.update(node.reads)
    return needed_nodes[::-1]


def _find_costly_intermediates(demands: Collection[Value], finished: Collection[Value]) -> list[Value]:
    """Return the costly values, such as sorts, that deferred nodes built for `demands` and would recompute."""
    cheap_primitives = P.Elementwise | P.Cast | P.Remap | P.Gather | P.Concat | P.Reduce
    intermediates = sort_topologically(demands, finished.__contains__)
    return [
        v
        for v in intermediates
        if v.inputs and v not in finished and v not in demands and not isinstance(v.op, cheap_primitives)
    ]


def _find_live_values(
    live_roots: Iterable[Value], outputs: Iterable[Value], earlier_values: Collection[Value]
) -> list[Value]:
    """Return the values of this segment and of earlier ones that later segments read to compute `live_roots`."""
    computed = sort_topologically(outputs, lambda value: value in earlier_values)
    storable = {v for v in computed if v.inputs and not v.is_constant and not isinstance(v.op, P.Remap)} | {
        *earlier_values
    }
    return [value for value in sort_topologically(live_roots, storable.__contains__) if value in storable]


def _extract_subgraph(
    roots: list[Value], slots: Mapping[Value, int], scope: Scope, untraced: dict[NodeOutput, Value | None]
) -> list[Value]:
    """Rebuild the graph of `roots` with all assumed equalities applied, reading stored values from `slots`."""
    rebuilt: dict[Value, Value] = {}
    unfused = {P.get_base(x) for x in untraced.values() if x is not None} if TRACING.get() is Tracing.UNFUSED else ()
    for value in sort_topologically(roots, slots.__contains__):
        op, inputs = (
            (P.Input(slots[value], value.dtype, value.shape), ()) if value in slots else (value.op, value.inputs)
        )
        scope.origins, op = value.origins, map_sizes(op, scope.assumptions.resolve)
        if isinstance(op, P.Sizes):
            rebuilt[value] = P.create_sizes_tensor(op.to_object_array(), op.dtype)
        else:
            rebuilt[value] = op(*(rebuilt[operand] for operand in inputs))
        if value in unfused and rebuilt[value].inputs and not rebuilt[value].is_constant:
            rebuilt[value] = P.STORE(rebuilt[value])
    if scope.rewrite_log:
        scope.rewrite_log.claim_tensors(untraced, rebuilt)
    return [rebuilt[root] for root in roots]


def _convert_shape_error(
    error: ShapeError, node: Node, operands: Sequence[Value | None], assumptions: Assumptions
) -> Error:
    if size_description := assumptions.describe_sizes(error.sizes):
        return InputError(f"{size_description}; node {node.name!r} {error}.")
    shapes = ", ".join(repr(value) for value in operands if value is not None)
    message = f"node {node.name!r} ({node.op_type} of {shapes}) {error}."
    literal_atoms = (atom for atom, size in assumptions.replacements.items() if isinstance(size, int))
    if size_description := assumptions.describe_sizes(tuple(map(Expr.from_atom, literal_atoms))):
        return InputError(f"{size_description}; {message}")
    return ModelError(message)
