"""A plan's control flow: the variants of each segment, and the host tasks and branches between them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import attrs
import numpy as np

from kernelrt.dtypes import OBJECT
from kernelrt.plan.task_table import TaskTable
from kernelrt.plan.tensor_spec import TensorSpec

type RootKey = tuple[tuple[str, ...], tuple[str, ...], tuple[tuple[str, str], ...], Any]
"""A run's fed names, fetched names, (output, input) names of in-place updates, and tracing mode or None."""


@attrs.frozen
class ValueQuery:
    """A property of a slot's contents that lowering needs at run time.

    Its result has two parts: a key, which selects the variant, and integers, which become symbols.
    """

    slot: int
    kind: Literal["type", "sizes", "elements"]

    def evaluate(self, content: Any) -> tuple[Any, Sequence[int]]:
        if self.kind == "type":
            if isinstance(content, np.ndarray):
                return (content.dtype, content.ndim), content.shape
            return content is None, ()
        if self.kind == "sizes":
            return None, content.astype(np.int64).ravel().tolist()
        return (content.shape, content.tolist() if content.dtype == OBJECT else content.tobytes()), ()


@attrs.frozen(eq=False)
class HostTask:
    """A call of `function(*body_runners, *inputs)` in Python, which follows a segment's kernels."""

    node_name: str
    op_type: str
    output_names: Sequence[str]
    function: Callable[..., Sequence[Any]]
    input_slots: Sequence[int | None]
    output_slots: Sequence[int]
    bodies: Sequence[BranchPlan]


@attrs.define(eq=False, kw_only=True)
class SegmentPlan:
    """One variant of a segment. It serves the runs whose queries give `key`, and whose sizes pass its guards."""

    key: list[Any]
    tasks: TaskTable
    host_tasks: Sequence[HostTask]
    retained_slots: set[int]
    """The slots that a run keeps for later segments."""
    results: Mapping[str, int]
    """The slot of each fetched tensor, if this is the last segment."""
    borrowed_results: Sequence[str]
    """The results that the segment does not compute, and that may therefore alias a feed."""
    replaced_slots: Mapping[int, int]
    """For each output slot that may overwrite an input, the slot of that input."""
    next_branch: BranchPlan | None
    create_host_values: Callable[[dict[int, Any]], None] | None = None
    """Adds the segment's strings, sequences and optionals to the slots, if it has any."""


@attrs.define(eq=False, kw_only=True)
class BranchPlan:
    """A point before a segment, with that segment's variants, newest first."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    """The declarations of the graph or loop body that the segment belongs to."""
    queries: Sequence[ValueQuery]
    variants: Sequence[SegmentPlan] = ()


@attrs.frozen(eq=False)
class Plan:
    """A compiled program: everything that its runs need, for the feeds and fetches that were compiled."""

    inputs: Sequence[TensorSpec]
    optional_inputs: Collection[str]
    outputs: Sequence[TensorSpec]
    roots: Mapping[RootKey, BranchPlan]
