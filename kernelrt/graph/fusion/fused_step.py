"""Fused steps, which are the output of fusion. Each is compiled to one task."""

from collections.abc import Sequence

import attrs
import numpy as np

from kernelrt.graph.core.value import Primitive, Value
from kernelrt.graph.primitives import Elementwise
from kernelrt.graph.sizes import Shape, Size
from kernelrt.graph.views import View

REQUIRE = Elementwise("require")
"""Replaces every Require in a formula, so that no node name becomes part of a kernel's cache key."""


@attrs.frozen(eq=False)
class Buffer:
    """Contiguous memory for a value: a constant, a slot of the run, or otherwise a block of the arena."""

    value: Value
    slot: int | None = None

    @property
    def nbytes(self) -> Size:
        return self.value.size * self.value.dtype.itemsize


@attrs.frozen
class Access:
    """A view of the elements at index `address` of the step's addresses. As a term, it loads them."""

    address: int
    dtype: np.dtype
    view: View


@attrs.frozen
class Lookup:
    """A gather. Each index in `operands` is checked against its extent, and adds index * stride to the offset."""

    address: int
    dtype: np.dtype
    view: View
    operands: tuple[int, ...]
    extents: Shape
    strides: Shape


@attrs.frozen
class Position:
    """The element offset in `view`, or, if `sizes` is set, the entry of `sizes` at that offset."""

    dtype: np.dtype
    view: View
    sizes: Shape | None = None


@attrs.frozen
class ScalarConstant:
    dtype: np.dtype
    data: bytes


@attrs.frozen
class Apply:
    """An Elementwise or a Cast of earlier terms."""

    op: Primitive
    dtype: np.dtype
    operands: tuple[int, ...]


@attrs.frozen
class Reduction:
    """An earlier term reduced over the formula's `reduced_axes`."""

    name: str
    dtype: np.dtype
    operands: tuple[int]


@attrs.frozen
class AnchorResult:
    """The result of the step's anchor."""

    dtype: np.dtype


type Term = Access | Lookup | Position | ScalarConstant | Apply | Reduction | AnchorResult


@attrs.frozen
class Formula:
    """At each point of `shape`, the last term is written to the destination. Every view has that shape."""

    shape: Shape
    terms: tuple[Term, ...]
    destination: Access
    reduced_axes: tuple[int, ...] = ()


@attrs.frozen
class Work:
    """Everything that determines a step's generated code. With an anchor, the formula is its epilogue."""

    formula: Formula
    anchor: Primitive | None = None
    operands: tuple[Access, ...] = ()
    """The operands of the anchor."""


@attrs.frozen(eq=False)
class FusedStep:
    work: Work
    addresses: list[tuple[Buffer, Size]]
    """Pairs of a buffer and an offset in elements. The first pair is the destination."""
    origins: tuple[str, ...]
    index_check_origins: tuple[str, ...]
    """The names of the nodes that can make the step fail with an out-of-range index."""
    error_messages: dict[int, str]
    """The error message of each Require term, by term index."""
    overwritable: list[Buffer]
    """The buffers that the destination may alias: each element is read only to compute the one at its offset."""
    awaited_readers: tuple[int, ...] | None = None
    """If the step may overwrite an input, the indices of the other steps that read that input."""


def compute_dependencies(steps: Sequence[FusedStep]) -> list[list[int]]:
    """Return, for each of `steps`, the indices of the steps that must finish before it.

    These are its `awaited_readers` and the last writer of each of its buffers. No step reads an incomplete buffer.
    """
    writers: dict[Buffer, int] = {}
    dependencies = []
    for index, step in enumerate(steps):
        dependencies.append(
            sorted(
                {*(step.awaited_readers or ()), *(writers[buffer] for buffer, _ in step.addresses if buffer in writers)}
            )
        )
        writers[step.addresses[0][0]] = index
    return dependencies
