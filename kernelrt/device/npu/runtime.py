"""The NPU device: its supported operators, rewrites and memory."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from kernelrt.compiler.stream_assignment import Scheduling
from kernelrt.device.float16_rounding import PREPARE_FOR_FLOAT16
from kernelrt.device.npu.chips import ASCEND_310, ASCEND_910, Chip
from kernelrt.device.npu.cost_model import NpuCostModel
from kernelrt.device.npu.cube import create_cube_pass
from kernelrt.device.npu.layouts import (
    EXPAND_CONVERSIONS,
    create_fractal_nz_layout,
    create_fractal_z_layout,
    create_nc1hwc0_layout,
)
from kernelrt.device.npu.options import NpuOptions
from kernelrt.device.npu.precision_modes import CUBE_OPS, apply_precision_mode
from kernelrt.device.unsupported_operators import get_unsupported_reason
from kernelrt.dtypes import FLOAT32
from kernelrt.errors import InputError
from kernelrt.graph import KernelGraph, Node
from kernelrt.graph.passes import Pass
from kernelrt.kernel import Target
from kernelrt.kernel.pipeline import device_passes
from kernelrt.runtime import KernelRuntime

SEQUENTIAL_OPS = {"If", "Loop", "Scan", "LSTM", "GRU", "RNN"}


class NpuRuntime(KernelRuntime):
    chip: ClassVar[Chip]

    count = 8
    simulated = True
    tolerance = 2e-3  # a few roundings to float16
    options_type = NpuOptions
    precision_option = "keep_fp32"
    without_alarms: ClassVar = {"on_overflow": "saturate"}
    alignment = 512
    block_overhead = 32
    layouts: ClassVar = {
        "NC1HWC0": create_nc1hwc0_layout,
        "FRACTAL_Z": create_fractal_z_layout,
        "FRACTAL_NZ": create_fractal_nz_layout,
    }

    def capacity(self) -> int:
        return self.chip.dram_bytes

    def scheduling(self, options: Any) -> Scheduling:
        return Scheduling.TASK_BY_TASK if options.task_by_task else Scheduling.STREAMS

    def declines(self, node: Node, dtypes: Mapping[str, np.dtype], options: Any) -> str | None:
        used_dtypes = {dtypes.get(name) for name in (*node.inputs, *node.outputs)}
        if reason := get_unsupported_reason("NPU", node, used_dtypes, SEQUENTIAL_OPS):
            return reason
        if options.precision == "must_keep_origin_dtype" and node.op_type in CUBE_OPS and FLOAT32 in used_dtypes:
            reason = "the cube does not support float32, and precision='must_keep_origin_dtype' forbids rounding it"
            return None if node.name in options.keep_fp32 else reason
        return None

    def rewrite(self, graph: KernelGraph, options: Any) -> KernelGraph:
        return apply_precision_mode(graph, options)

    def passes(self, target: Target, options: Any) -> Sequence[Pass]:
        return device_passes(target, [PREPARE_FOR_FLOAT16, create_cube_pass(options), EXPAND_CONVERSIONS])

    def cost_model(self, options: Any) -> NpuCostModel:
        return NpuCostModel(self.chip, options)

    def check_options(self, graph: KernelGraph, options: Any) -> None:
        names = {node.name for node in graph.nodes}
        if unknown := [name for name in options.keep_fp32 if name not in names]:
            raise InputError(f"keep_fp32 has {', '.join(map(repr, unknown))}, but the model has no such node")


class Npu310(NpuRuntime):
    """A simulation of an Ascend 310."""

    chip = ASCEND_310


class Npu910(NpuRuntime):
    """A simulation of an Ascend 910."""

    chip = ASCEND_910
