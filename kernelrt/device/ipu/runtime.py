"""The IPU device. It runs the CPU's kernels, and separately tracks the memory of each tile."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from kernelrt.compiler.task_list import DeviceContext
from kernelrt.device.float16_rounding import PREPARE_FOR_FLOAT16, is_float_product, to_checked_float16
from kernelrt.device.ipu import chips
from kernelrt.device.ipu.footprint import TileFootprint, estimate_cost
from kernelrt.device.ipu.memory import TileMemory
from kernelrt.device.unsupported_operators import get_unsupported_reason
from kernelrt.dtypes import FLOAT32
from kernelrt.graph import KernelGraph, Node
from kernelrt.graph import primitives as P
from kernelrt.graph.core.value import Value
from kernelrt.graph.passes import Pass, rule
from kernelrt.kernel import Target, create_kernel_passes
from kernelrt.kernel.pipeline import device_passes
from kernelrt.memory import DeviceAddress
from kernelrt.runtime import KernelRuntime
from kernelrt.runtime.compilation.program import Program
from kernelrt.runtime.estimate import CostModel
from kernelrt.runtime.streams.stream import Stream


@attrs.frozen(kw_only=True)
class IpuOptions:
    """Settings of a program on the IPU. Pass it as `options` to `kernelrt.load` or `gen_task`."""

    enable_fp16: bool = False
    """Keep float32 weights and activations on the tiles as float16. Feeds and results keep their dtypes."""


def _round_to_float16(x: Value, subject: str) -> Value:
    # Rounding precedes a remap, so that it is done before any broadcast and is shared by all views of the tensor.
    if isinstance(x.op, P.Remap):
        return x.op(_round_to_float16(x.inputs[0], subject))
    advice = "turn enable_fp16 off or, in training, lower the loss scaling"
    return to_checked_float16(x, subject, advice).astype(FLOAT32)


@rule(P.Conv, P.MatMul, may_repeat_work=True)
def multiply_in_float16(value: Value) -> Value | None:
    if not is_float_product(value):
        return None
    nodes = " or ".join(map(repr, value.origins))
    sums = value.op(*(_round_to_float16(x, f"an input of node {nodes}") for x in value.inputs))
    return _round_to_float16(sums, f"the result of node {nodes}")


class IpuRuntime(KernelRuntime):
    hertz: ClassVar[float]

    count = 16
    simulated = True
    streams_feeds = True
    options_type = IpuOptions

    def capacity(self) -> int:
        return chips.CHIP_BYTES

    def new_memory(self) -> TileMemory:
        return TileMemory(self.name, self.alignment)

    @property
    def tile_memory(self) -> TileMemory:
        """The device's memory manager, typed as TileMemory."""
        assert isinstance(self.memory, TileMemory)
        return self.memory

    def declines(self, node: Node, dtypes: Mapping[str, np.dtype], options: Any) -> str | None:
        return get_unsupported_reason("IPU", node, {dtypes.get(name) for name in (*node.inputs, *node.outputs)})

    def passes(self, target: Target, options: Any) -> Sequence[Pass]:
        if not options.enable_fp16:
            return create_kernel_passes(target)
        return device_passes(target, [PREPARE_FOR_FLOAT16, Pass("rounding products to float16", [multiply_in_float16])])

    def tolerance_with(self, options: Any) -> float:
        return 2e-3 if options.enable_fp16 else self.tolerance  # a few roundings to float16

    def cost_model(self, options: Any) -> CostModel:
        return functools.partial(estimate_cost, self.hertz, options.enable_fp16)

    def create_device_context(
        self, threads: int | None = None, cache_dir: Any = None, options: Any = None
    ) -> DeviceContext:
        create_footprint = functools.partial(
            TileFootprint, self.tile_memory, self.hertz, self.resolve_options(options).enable_fp16
        )
        return attrs.evolve(
            super().create_device_context(threads, cache_dir, options), compute_footprint=create_footprint
        )

    # ---- Tensors that remain on the chip between runs count against its tile memory.

    def to_device(self, array: ArrayLike, layout: str | None = None) -> DeviceAddress:
        self.tile_memory.require_free_bytes(array := np.asarray(array))
        return super().to_device(array, layout)

    def pinned(self, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
        self.tile_memory.require_free_bytes(array := super().pinned(shape, dtype))
        self.tile_memory.track_allocation(array)
        return array

    def run_task(
        self,
        task: Program | KernelGraph,
        feeds: Mapping[str, Any],
        stream: Stream | None = None,
        out: Mapping[str, DeviceAddress] | None = None,
    ) -> dict[str, Any]:
        results = super().run_task(task, feeds, stream, out)
        for result in results.values():
            if isinstance(result, DeviceAddress):
                self.tile_memory.track_allocation(result.storage)
        return results


class IpuGc200(IpuRuntime):
    """A simulated IPU with the clock rate of a GC200."""

    hertz = chips.GC200_HERTZ


class IpuBow(IpuRuntime):
    """A simulated IPU with the clock rate of a Bow."""

    hertz = chips.BOW_HERTZ
