"""Chooses the loop nest of a formula: the fewest and longest axes that its views allow, and the axis to vectorise."""

from collections.abc import Callable

import attrs

from kernelrt.graph.fusion.fused_step import Access, Formula, Lookup, Position
from kernelrt.graph.sizes import Shape, estimate_size
from kernelrt.graph.views import View, coalesce_modes
from kernelrt.kernel.formula_emitter import collect_views, compute_varying_axes, estimate_term_cycles
from kernelrt.kernel.language import MAX_SHUFFLED_STRIDE

STRIDED_CYCLES = 1
"""The cost of each element that is loaded or stored individually."""

SHUFFLED_STRIDES = [-1, *range(2, MAX_SHUFFLED_STRIDE + 1)]

NESTED_CYCLES = 8
"""The cost of each element whose address requires a division."""

HORIZONTAL_CYCLES = 8
"""The cost of reducing the lanes of a vector to a scalar."""


def _map_views(formula: Formula, transform: Callable[[View], View | None], is_reduced: list[bool]) -> Formula | None:
    """Return `formula` with `transform` applied to every view, or None if it returns None for any of them.

    `is_reduced` has a flag for each axis of the result.
    """
    views = {view: transformed for view in collect_views(formula) if (transformed := transform(view)) is not None}
    if len(views) < len(collect_views(formula)):
        return None
    terms = [
        attrs.evolve(t, view=views[t.view]) if isinstance(t, Access | Lookup | Position) else t for t in formula.terms
    ]
    destination = attrs.evolve(formula.destination, view=views[formula.destination.view])
    return Formula(destination.view.shape, tuple(terms), destination, tuple(i for i, f in enumerate(is_reduced) if f))


def _regroup_axes(formula: Formula, start: int, stop: int, extents: Shape) -> Formula | None:
    """Return `formula` with the axes in [`start`, `stop`) reshaped to `extents`, or None if a view prevents it."""

    def reshape_view(view: View) -> View | None:
        part = View(view.axes[start:stop]).reshape(extents)
        return part and View(view.axes[:start] + part.axes + view.axes[stop:], view.offset)

    is_reduced = [axis in formula.reduced_axes for axis in range(len(formula.shape))]
    is_reduced[start:stop] = [start in formula.reduced_axes] * len(extents)
    return _map_views(formula, reshape_view, is_reduced)


def _split_nested_axes(formula: Formula) -> Formula:
    axis = 0
    while axis < len(formula.shape):
        nests = (tuple(mode.extent for mode in view.axes[axis]) for view in collect_views(formula))
        splits = (_regroup_axes(formula, axis, axis + 1, extents) for extents in nests if len(extents) > 1)
        if split := next(filter(None, splits), None):
            formula = split
        else:
            axis += 1
    return formula


def _sort_axes_by_stride(formula: Formula) -> Formula:
    """Put the reduced axes last, and order each group by descending stride in the destination, or else the operands."""

    def compute_sort_key(axis: int) -> tuple[bool, int]:
        strides = (abs(estimate_size(view.axes[axis][-1].stride)) for view in collect_views(formula))
        return axis in formula.reduced_axes, -next(filter(None, strides), 0)

    order = sorted((axis for axis, size in enumerate(formula.shape) if size != 1), key=compute_sort_key)
    result = _map_views(formula, lambda view: view.transpose(order), [axis in formula.reduced_axes for axis in order])
    return result or formula


def _merge_axes(formula: Formula) -> Formula:
    for axis in reversed(range(len(formula.shape) - 1)):
        is_same_kind = (axis in formula.reduced_axes) == (axis + 1 in formula.reduced_axes)
        if is_same_kind and all(
            len(coalesce_modes(view.axes[axis] + view.axes[axis + 1])) <= 1 for view in collect_views(formula)
        ):
            formula = (
                _regroup_axes(formula, axis, axis + 2, (formula.shape[axis] * formula.shape[axis + 1],)) or formula
            )
    return formula


def simplify_loop_nest(formula: Formula) -> Formula:
    """Return an equivalent formula with the simplest loop nest, which has at least one axis."""
    if 0 in formula.shape:
        return formula
    formula = _merge_axes(_sort_axes_by_stride(_split_nested_axes(formula)))
    return formula if formula.shape else _regroup_axes(formula, 0, 0, (1,)) or formula


def estimate_vector_cycles(formula: Formula, axis: int, lanes: int) -> int:
    """Estimate the cycles that `formula` takes for one vector of `lanes` lanes along `axis`."""
    varying = compute_varying_axes(formula)
    total = 0
    for term in (*formula.terms, formula.destination):
        total += estimate_term_cycles(term)
        if isinstance(term, Access | Lookup):
            stride = term.view.get_stride(axis)
            is_gather = isinstance(term, Lookup) and any(axis in varying[index] for index in term.operands)
            if (
                isinstance(stride, int)
                and stride in SHUFFLED_STRIDES
                and not is_gather
                and term is not formula.destination
            ):
                total += 2 * abs(stride)
            elif is_gather or stride not in (0, 1):
                total += lanes * (NESTED_CYCLES if stride is None else STRIDED_CYCLES)
    return total


def choose_lane_axis(formula: Formula, lanes: int) -> int:
    def estimate_element_cycles(axis: int) -> float:
        extent = max(estimate_size(formula.shape[axis]), 1)
        used_lanes = min(extent, lanes)
        horizontal = HORIZONTAL_CYCLES / extent if axis in formula.reduced_axes else 0
        return estimate_vector_cycles(formula, axis, used_lanes) / used_lanes + horizontal

    return min(reversed(range(len(formula.shape))), key=estimate_element_cycles)
