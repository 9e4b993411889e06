"""Fusion, which divides a graph into steps and decides which values are stored.

Fusion works backwards from the outputs. The step of a stored value inlines every producer that has no other reader, and
remaps become views. A step has elementwise operations and gathers, and either reductions over one set of axes (so a
softmax or a norm is one step however it was written) or one anchor, such as a matrix product. The inputs of a Concat
are written directly into its result.
"""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import attrs

from kernelrt.graph import primitives as P
from kernelrt.graph.core.value import Value, sort_topologically
from kernelrt.graph.fusion.fused_step import (
    REQUIRE,
    Access,
    AnchorResult,
    Apply,
    Buffer,
    Formula,
    FusedStep,
    Lookup,
    Position,
    Reduction,
    ScalarConstant,
    Term,
    Work,
)
from kernelrt.graph.passes import Pass, rule, run_passes
from kernelrt.graph.sizes import Size, compute_prefix_sums, estimate_size, get_complexity, prod
from kernelrt.graph.views import View, create_strided_axis
from kernelrt.limits import MAX_SIZE_COMPLEXITY

MAX_TERMS = 96
"""Longer formulas spill registers and compile slowly. Equal sections of a long chain share one kernel."""

type Path = tuple[P.Remap, ...]


@rule(P.Remap, P.Gather)
def copy_inexpressible_view(value: Value) -> Value | None:
    source, *other_inputs = value.inputs
    if isinstance(value.op, P.Gather):
        table = P.get_view(source)
        is_expressible = table is not None and all(table.get_stride(axis) is not None for axis in value.op.axes)
    else:
        chain = _list_remaps(value)
        is_short = len(chain) < MAX_REMAP_CHAIN_LENGTH and _can_compose_steps(chain[1:], chain[:1])
        is_expressible = is_short and P.get_view(value) is not None
    return None if is_expressible else value.op(P.COPY(source), *other_inputs)


MAX_REMAP_CHAIN_LENGTH = 32
"""This limit keeps the total time spent traversing a chain of remaps from becoming quadratic."""


MAX_STEP_PRODUCT = 1 << 16
"""The slice steps of a chain of remaps multiply into one stride, which must fit in int64 even for one element."""


def _can_compose_steps(inner: Iterable[P.Remap], outer: Iterable[P.Remap]) -> bool:
    """Return whether one view may apply the remaps of both `inner` and `outer`. A single slice step is unlimited."""
    if (outer_product := _multiply_steps(outer)) == 1:
        return True
    inner_product = _multiply_steps(inner)
    return inner_product == 1 or inner_product * outer_product <= MAX_STEP_PRODUCT


def _multiply_steps(remaps: Iterable[P.Remap]) -> int:
    step_product = 1
    for remap in remaps:
        if isinstance(remap, P.Slice):
            step_product *= abs(remap.step)
        elif isinstance(remap, P.Windows):
            step_product *= max((*remap.strides, *remap.dilations), default=1)
    return step_product


def _list_remaps(value: Value) -> list[P.Remap]:
    """Return the chain of remaps that ends at `value`, last first, stopping at any constant."""
    remaps = []
    while isinstance(value.op, P.Remap) and not value.is_constant:
        remaps.append(value.op)
        value = value.inputs[0]
    return remaps


def fuse(outputs: Mapping[int, Value], checks: Sequence[Value] = ()) -> list[FusedStep]:
    """Return the steps that write `outputs` to their slots and compute `checks`, in topological order."""
    roots = run_passes([*outputs.values(), *checks], [Pass("storing views", [copy_inexpressible_view])])
    return _Fuser(list(zip([*outputs, *[None] * len(checks)], roots, strict=True))).build_steps()


def _apply_remaps(view: View | None, path: Iterable[P.Remap]) -> View | None:
    for remap in path:
        view = view and remap.remap(view)
    return view


@attrs.frozen
class Operand:
    """A value expressed as a sequence of remaps, `path`, applied to `base`."""

    base: Value
    view: View
    path: Path
    inverse_path: Path | None
    """The remaps that invert `path`, or None if it is not one-to-one."""

    @staticmethod
    def from_value(value: Value, rearrange: bool = False) -> Operand:
        """Return `value` as an operand. With `rearrange`, a constant includes its remaps unless they enlarge it."""
        remaps = []
        while isinstance(value.op, P.Remap) and not (rearrange and value.is_constant and _is_compact(value)):
            remaps.append(value)
            value = value.inputs[0]
        path = tuple(remap.op for remap in reversed(remaps) if isinstance(remap.op, P.Remap))
        view = _apply_remaps(View.create_contiguous(value.shape), path)
        # Only a constant can lack a view here, since copy_inexpressible_view has copied all other such values.
        if view is None:
            return Operand(remaps[0], View.create_contiguous(remaps[0].shape), (), ())
        inverse_path = [op.get_inverse(remap.inputs[0].shape) for op, remap in zip(path[::-1], remaps, strict=True)]
        return Operand(value, view, path, None if None in inverse_path else tuple(filter(None, inverse_path)))


def _is_compact(constant: Value) -> bool:
    return estimate_size(constant.size) <= estimate_size(P.get_base(constant).size)


@attrs.define(eq=False)
class Use:
    """One read of `base` in a step. `view` and `path` map the base to the step's iteration space."""

    base: Value
    view: View
    path: Path
    inverse_path: Path | None
    repeats: bool


class _Fuser:
    def __init__(self, outputs: Sequence[tuple[int | None, Value]]) -> None:
        self.buffers: dict[Value, Buffer] = {}
        roots = [self._claim_output(slot, value) for slot, value in outputs]
        order = sort_topologically(roots, lambda value: value.is_constant)
        self.order = [v for v in order if not v.is_constant and not isinstance(v.op, P.Remap | P.Input)]
        self.position = {value: position for position, value in enumerate(self.order)}
        # An anchor's layout rule has already put its operands in the layout that it requires.
        self.operands = {
            value: [Operand.from_value(x, not _is_anchor(value)) for x in value.inputs] for value in self.order
        }
        self.reader_counts = Counter([*roots, *(x.base for operands in self.operands.values() for x in operands)])
        self.reduced_values: set[Value] = set()
        self.trivial: set[Value] = set()
        for value in self.order:
            if self._is_trivial(value):
                self.trivial.add(value)
            bases = [operand.base for operand in self.operands[value] if operand.inverse_path is not None]
            if isinstance(value.op, P.Reduce) or (_is_pointwise(value) and not self.reduced_values.isdisjoint(bases)):
                self.reduced_values.add(value)

    def _is_trivial(self, value: Value) -> bool:
        """Return whether `value` is one instruction on constants and stored scalars.

        Such a value is cheaper to recompute in each reader than to compute in a separate task.
        """

        def is_available(operand: Operand) -> bool:
            base, is_scalar = operand.base, all(mode.stride == 0 for mode in operand.view.modes)
            is_sliced = base.size != 1 and any(isinstance(op, P.Slice) for op in operand.path)
            return base.is_constant or (is_scalar and (base in self.trivial or is_sliced or not _is_computed(base)))

        is_cheap = isinstance(value.op, P.Cast) or value.op == P.Elementwise("mul")
        return is_cheap and all(map(is_available, self.operands[value]))

    def _claim_output(self, slot: int | None, value: Value) -> Value:
        operand = Operand.from_value(value)
        root = operand.base
        if not _is_computed(root) or root in self.buffers or not operand.view.covers_buffer(root.size):
            root = Value(P.COPY, (value,), value.dtype, value.shape, value.origins)
        self.buffers[root] = Buffer(root, slot)
        return root

    def get_buffer(self, value: Value) -> Buffer:
        """Return the buffer of `value`, creating it if necessary. Every value that has a buffer gets stored."""
        if value not in self.buffers:
            self.buffers[value] = Buffer(value, value.op.slot if isinstance(value.op, P.Input) else None)
        return self.buffers[value]

    def build_steps(self) -> list[FusedStep]:
        steps: list[FusedStep] = []
        for value in reversed(self.order):
            if value in self.buffers:
                steps += reversed(self._build_write_steps(value, self.buffers[value]))
        return steps[::-1]

    def _build_write_steps(self, root: Value, buffer: Buffer) -> list[FusedStep]:
        steps = []
        pending_writes = [(Operand.from_value(root), View.create_contiguous(root.shape))]
        while pending_writes:
            source, destination = pending_writes.pop()
            if 0 in destination.shape:
                continue
            is_exclusive = source.base is root or (self.reader_counts[source.base] == 1 and source.base.op != P.STORE)
            parts = self._split_write(source, destination) if is_exclusive else None
            if parts is None:
                steps.append(_StepBuilder(self, root, source, destination).build_step(buffer))
            else:
                pending_writes += reversed(parts)
        return steps

    def _split_write(self, source: Operand, destination: View) -> list[tuple[Operand, View]] | None:
        """Return the (source, destination) pairs that replace a write of a copy or a Concat, or otherwise None."""
        value = source.base
        if (
            source.inverse_path is None
            or value not in self.operands
            or not (result_view := _apply_remaps(destination, source.inverse_path))
        ):
            return None
        if value.op in (P.COPY, P.STORE):
            return [(self.operands[value][0], result_view)]
        if not isinstance(value.op, P.Concat) or result_view.get_stride(value.op.axis) is None:
            return None
        if get_complexity(result_view.offset) > MAX_SIZE_COMPLEXITY:
            return None  # Each nested Concat adds terms to the offset. Storing this one restarts it at 0.
        axis = value.op.axis
        extents = [part.shape[axis] for part in value.inputs]
        parts = zip(self.operands[value], compute_prefix_sums(extents), extents, strict=False)
        return [(operand, result_view.slice(axis, start, 1, extent) or result_view) for operand, start, extent in parts]


def _is_computed(value: Value) -> bool:
    return bool(value.inputs) and not value.is_constant


def _is_pointwise(value: Value) -> bool:
    return isinstance(value.op, P.Elementwise | P.Cast)


def _is_anchor(value: Value) -> bool:
    return not isinstance(value.op, P.Elementwise | P.Cast | P.Gather | P.Reduce | P.Concat)


class _StepBuilder:
    """Builds one step by inlining producers, starting from the value that the step writes."""

    def __init__(self, fuser: _Fuser, root: Value, source: Operand, destination: View) -> None:
        self.fuser, self.root, self.destination = fuser, root, destination
        self.reduced_axes: tuple[int, ...] = ()
        self.anchor: Value | None = None
        self.uses: dict[Value, list[Use]] = {}
        self.tables: dict[Value, Use] = {}
        self.inlined: dict[Value, list[Use]] = {}
        self.addresses: dict[tuple[Buffer, Size], int] = {}
        self.queue: list[tuple[int, Value]] = []
        self.result = Use(
            source.base, source.view, source.path, source.inverse_path, any(op.repeats for op in source.path)
        )
        self._enqueue([self.result])
        while self.queue and len(self.uses) < MAX_TERMS:
            self._visit_producer(heapq.heappop(self.queue)[-1])

    def _enqueue(self, uses: list[Use]) -> None:
        for use in uses:
            if use.base not in self.uses and _is_computed(use.base):
                heapq.heappush(self.queue, (-self.fuser.position[use.base], use.base))
            self.uses.setdefault(use.base, []).append(use)

    def _visit_producer(self, value: Value) -> None:
        """Inline `value` into the step if possible. All of its readers must have been visited."""
        use, *others = self.uses[value]
        if value in self.fuser.trivial and all(other.view == use.view for other in others):
            if (operands := _derive_operand_uses(self.fuser.operands[value], use)) is not None:
                self.inlined[value] = operands
                self._enqueue(operands)
            return
        if value is not self.root and (
            value.op == P.STORE
            or 1 + len(others) < self.fuser.reader_counts[value]
            or any(o.view != use.view for o in others)
        ):
            return
        if isinstance(value.op, P.Reduce):
            uses = self._inline_reduction(value, value.op, use)
        elif use.repeats and (value not in self.fuser.reduced_values or self.anchor is not None):
            return  # Inlining would recompute the value for each repetition.
        elif _is_pointwise(value):
            uses = _derive_operand_uses(self.fuser.operands[value], use)
        elif isinstance(value.op, P.Gather):
            uses = self._inline_gather(value, value.op, use)
        else:
            uses = self._inline_anchor(value, use)
        if uses is not None:
            self.inlined[value] = uses
            self._enqueue(uses)

    def _inline_gather(self, value: Value, gather: P.Gather, use: Use) -> list[Use] | None:
        table, *indices = self.fuser.operands[value]
        axes = [
            create_strided_axis(size, 0) if axis in gather.axes else table.view.axes[axis]
            for axis, size in enumerate(value.shape)
        ]
        view, uses = _apply_remaps(View(tuple(axes), table.view.offset), use.path), _derive_operand_uses(indices, use)
        if view is None or uses is None or not _can_compose_steps(table.path, use.path):
            return None
        self.tables[value] = Use(table.base, view, (), None, True)
        return uses

    def _inline_reduction(self, value: Value, reduce: P.Reduce, use: Use) -> list[Use] | None:
        space = value.inputs[0].shape
        broadcast_view = View.create_contiguous(value.shape).broadcast(space)
        if self.anchor is not None:
            return None
        if self.reduced_axes:
            is_compatible = (self.reduced_axes, use.view) == (reduce.axes, broadcast_view)
        elif use.inverse_path is not None:
            is_compatible = self._remap_iteration_space((*use.inverse_path, P.Broadcast(space)))
        else:
            is_same_size = prod(use.view.shape) == prod(space)
            is_compatible = (
                is_same_size
                and use.view.reshape(space) == broadcast_view
                and self._remap_iteration_space((P.Reshape(space),))
            )
        if not is_compatible:
            return None
        self.reduced_axes = reduce.axes
        return _derive_operand_uses(self.fuser.operands[value], Use(value, broadcast_view, (), None, False))

    def _inline_anchor(self, value: Value, use: Use) -> list[Use] | None:
        if self.anchor is not None or self.reduced_axes or use.inverse_path is None or not _is_anchor(value):
            return None
        views = [_apply_remaps(each.view, use.inverse_path) for each in self._list_uses()]
        destination = _apply_remaps(self.destination, use.inverse_path)
        if destination is None or None in views:
            return None
        if value.op.takes_epilogue:
            is_compatible = destination.get_stride(-1) in (0, 1) and all(
                view and view.get_stride(-1) is not None for view in views
            )
        else:
            is_compatible = not self.inlined and destination == View.create_contiguous(
                value.shape, offset=destination.offset
            )
        if not is_compatible or not self._remap_iteration_space(use.inverse_path):
            return None
        self.anchor = value
        return []

    def _list_uses(self) -> list[Use]:
        return [*(use for uses in self.uses.values() for use in uses), *self.tables.values()]

    def _remap_iteration_space(self, path: Path) -> bool:
        """Apply `path` to the step's iteration space if every view can be remapped, and return whether it was."""
        uses = self._list_uses()
        views = [_apply_remaps(view, path) for view in (self.destination, *(use.view for use in uses))]
        if None in views:
            return False
        self.destination, *moved = filter(None, views)
        for use, view in zip(uses, moved, strict=True):
            use.view, use.path, use.inverse_path = view, use.path + path, None
        return True

    def _create_access(self, value: Value | Buffer, view: View) -> Access:
        buffer = value if isinstance(value, Buffer) else self.fuser.get_buffer(value)
        address = self.addresses.setdefault((buffer, view.offset), len(self.addresses))
        return Access(address, buffer.value.dtype, View(view.axes))

    def _create_term(self, use: Use, operands: tuple[int, ...]) -> Term:
        value = use.base
        if value is self.anchor:
            return AnchorResult(value.dtype)
        if value not in self.inlined:
            return _create_virtual_term(value, use.view) or self._create_access(value, use.view)
        if isinstance(value.op, P.Reduce):
            return Reduction(value.op.name, value.dtype, (operands[0],))
        if isinstance(value.op, P.Gather):
            table_view, table = self.fuser.operands[value][0].view, self.tables[value]
            extents = tuple(table_view.shape[axis] for axis in value.op.axes)
            strides = tuple(table_view.axes[axis][0].stride if table_view.axes[axis] else 0 for axis in value.op.axes)
            access = self._create_access(table.base, table.view)
            return Lookup(access.address, access.dtype, access.view, operands, extents, strides)
        return Apply(REQUIRE if isinstance(value.op, P.Require) else value.op, value.dtype, operands)

    def _add_term(self, use: Use, terms: dict[Term, int], term_indices: dict[Value, int]) -> int:
        """Add the term for `use` and those of its operands to `terms`, and return its index."""
        if use.base in term_indices:
            return term_indices[use.base]
        operands = tuple(self._add_term(operand, terms, term_indices) for operand in self.inlined.get(use.base, ()))
        term_index = terms.setdefault(self._create_term(use, operands), len(terms))
        if use.base in self.inlined:
            term_indices[use.base] = term_index
        return term_index

    def build_step(self, buffer: Buffer) -> FusedStep:
        destination = self._create_access(buffer, self.destination)
        terms: dict[Term, int] = {}
        term_indices: dict[Value, int] = {}
        self._add_term(self.result, terms, term_indices)
        error_messages = {
            term_index: v.op.error_message for v, term_index in term_indices.items() if isinstance(v.op, P.Require)
        }
        operands = (
            ()
            if self.anchor is None
            else [self._create_access(x.base, x.view) for x in self.fuser.operands[self.anchor]]
        )
        formula = Formula(self.destination.shape, tuple(terms), destination, self.reduced_axes)
        work = Work(formula, None if self.anchor is None else self.anchor.op, tuple(operands))
        fused = list(reversed(self.inlined)) or [self.root]
        index_checked = [value for value in fused if value in self.tables or value is self.anchor]
        return FusedStep(
            work,
            list(self.addresses),
            _collect_origins(fused),
            _collect_origins(index_checked),
            error_messages,
            self._find_overwritable_buffers(work),
        )

    def _find_overwritable_buffers(self, work: Work) -> list[Buffer]:
        destination, buffers = work.formula.destination, [buffer for buffer, _ in self.addresses]
        if not self.destination.covers_buffer(buffers[0].value.size):
            return []
        reads = [term for term in work.formula.terms if isinstance(term, Access | Lookup)]
        updated_count = int(work.anchor is not None and work.anchor.updates_first_input)
        reads += work.operands[:updated_count]
        aligned = [term for term in reads if isinstance(term, Access) and term.view == destination.view]
        unaligned_buffers = {
            buffers[term.address] for term in (*work.operands[updated_count:], *(set(reads) - set(aligned)))
        }
        same_size_buffers = [
            b for b in buffers[1:] if (b.nbytes, b.value.size) == (buffers[0].nbytes, buffers[0].value.size)
        ]
        return [buffer for buffer in same_size_buffers if buffer not in unaligned_buffers]


def _derive_operand_uses(operands: list[Operand], use: Use) -> list[Use] | None:
    """Return the uses of `operands` when their reader is inlined at `use`, or None if no view can express one."""
    uses = []
    for operand in operands:
        if not _can_compose_steps(operand.path, use.path) or (view := _apply_remaps(operand.view, use.path)) is None:
            return None
        inverse_path = (
            None
            if use.inverse_path is None or operand.inverse_path is None
            else use.inverse_path + operand.inverse_path
        )
        repeats = use.repeats or any(op.repeats for op in operand.path)
        uses.append(Use(operand.base, view, operand.path + use.path, inverse_path, repeats))
    return uses


def _create_virtual_term(value: Value, view: View) -> Term | None:
    """Return the term for `value` if it needs no memory (a scalar constant, an Iota or sizes), or otherwise None."""
    if (scalar := P.get_uniform_scalar(value)) is not None:
        return ScalarConstant(value.dtype, scalar.tobytes())
    if isinstance(value.op, P.Iota | P.Sizes):
        return Position(value.dtype, view, value.op.elements if isinstance(value.op, P.Sizes) else None)
    return None


def _collect_origins(values: Iterable[Value]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for value in values for name in value.origins))
