"""Collective operations between ranks. They have no NumPy reference, since they depend on other ranks' inputs."""

from typing import ClassVar

import attrs
import numpy as np

from kernelrt.graph.core.value import Primitive, Type, Value
from kernelrt.graph.sizes import Shape


@attrs.frozen
class Collective(Primitive):
    """A collective on a matrix. An optional second input is the previous collective, which only orders the two."""

    stream: ClassVar[str] = "collective"
    has_effect: ClassVar[bool] = True

    rank_count: int
    index: int
    """The position of this collective among those of the run."""
    dtype: np.dtype = attrs.field(repr=False)
    shape: Shape = attrs.field(repr=False)
    """The shape of the node's original input. All ranks must agree on it, and on `dtype` and `axis`."""
    axis: int | None = attrs.field(repr=False)

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, inputs[0].shape


@attrs.frozen
class AllReduce(Collective):
    reduction: str


@attrs.frozen
class ReduceScatter(Collective):
    """Each rank gets its own row of the reduction."""

    reduction: str

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, (1, inputs[0].shape[1])


@attrs.frozen
class AllGather(Collective):
    """Gathers one row from each rank, and gives the stacked rows to every rank."""

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].dtype, (self.rank_count, inputs[0].shape[1])


@attrs.frozen
class Broadcast(Collective):
    root: int
