"""Finds the rewrite that changes a result.

Many rewrites cannot be disabled, because no kernel supports the graph without them. But both sides of a rewrite can be
evaluated in NumPy, so each rewrite is checked in isolation, on the tensors of the run.
"""

import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs

from kernelrt.debug.numerics.error_metrics import compute_difference, get_epsilon
from kernelrt.debug.numerics.fault_analysis import ROUNDING_FACTOR
from kernelrt.debug.numerics.references import Reference
from kernelrt.errors import Error
from kernelrt.graph import primitives as P
from kernelrt.graph.core import constant_folding
from kernelrt.graph.core.rewrite_log import Rewrite
from kernelrt.graph.core.value import sort_topologically
from kernelrt.graph.sizes import create_size_evaluator
from kernelrt.runtime import Session
from kernelrt.runtime.dump.tensor_observer import TensorObserver
from kernelrt.runtime.execution.launch import Launch
from kernelrt.runtime.execution.rng_state import replay_rng_states


@attrs.frozen
class WrongRewrite:
    """A rewrite whose replacement is not equivalent to the value that it replaced."""

    pass_name: str
    rule: str
    nodes: tuple[str, ...]
    error: float

    def __str__(self) -> str:
        location = f"at {', '.join(map(repr, self.nodes))}"
        return f"rule {self.rule} of the pass {self.pass_name!r}, {location}, changes the result by {self.error:.1e}"


class _WrongRewriteFound(Exception):
    pass


def find_wrong_rewrite(
    session: Session, feeds: Mapping[str, Any], reference: Reference, suspects: Collection[str], tolerance: float
) -> WrongRewrite | None:
    """Return the first wrong rewrite, or None.

    The rewrites of the `suspects` nodes are checked first, fused and then unfused, followed by all other rewrites.
    """

    def is_suspect(rewrite: Rewrite) -> bool:
        return any(node in suspects for node in rewrite.origins)

    for unfused, is_selected in (
        (False, is_suspect),
        (True, is_suspect),
        (False, lambda rewrite: not is_suspect(rewrite)),
    ):
        if wrong_rewrite := _search_run(session, feeds, reference, unfused, is_selected, tolerance):
            return wrong_rewrite
    return None


def _search_run(
    session: Session,
    feeds: Mapping[str, Any],
    reference: Reference,
    unfused: bool,
    is_selected: Callable[[Rewrite], bool],
    tolerance: float,
) -> WrongRewrite | None:
    def check_launch(launch: Launch) -> None:
        rewrite_log = launch.variant.segment.scope.rewrite_log
        assert rewrite_log is not None
        for _, rewrites in itertools.groupby(
            filter(is_selected, rewrite_log.rewrites), lambda rewrite: rewrite.pass_name
        ):
            if wrong_rewrite := _check_rewrites(list(rewrites), launch, tolerance):
                raise _WrongRewriteFound(wrong_rewrite)

    try:
        observer = TensorObserver(session.graph, lambda _: None, unfused, check_launch)
        with contextlib.suppress(Error), observer.activate(), replay_rng_states(reference.rng_states):
            session.run(feeds)
    except _WrongRewriteFound as wrong_rewrite:
        return wrong_rewrite.args[0]
    return None


def _check_rewrites(rewrites: Sequence[Rewrite], launch: Launch, tolerance: float) -> WrongRewrite | None:
    """Return the first wrong one of `rewrites`, which belong to one pass and are evaluated together.

    Both sides of a rewrite read the same inputs, so errors in those inputs do not affect the comparison.
    """
    roots = [value for rewrite in rewrites for value in (rewrite.old, rewrite.new)]
    inputs = [(value, value.op.slot) for value in sort_topologically(roots) if isinstance(value.op, P.Input)]
    input_contents = {value: launch.slots[slot] for value, slot in inputs if slot in launch.slots}
    try:
        arrays = constant_folding.evaluate(roots, input_contents, create_size_evaluator(launch.frame.symbols))
    except NotImplementedError:  # a primitive has no NumPy implementation; earlier rewrites can still be checked
        return _check_rewrites(rewrites[: len(rewrites) // 2], launch, tolerance)
    for rewrite, old, new in zip(rewrites, arrays[::2], arrays[1::2], strict=True):
        if (error := compute_difference(new, old).error) > max(tolerance, ROUNDING_FACTOR * get_epsilon(old.dtype)):
            return WrongRewrite(rewrite.pass_name, rewrite.rule, rewrite.origins, error)
    return None
