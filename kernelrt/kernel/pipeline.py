"""The passes that rewrite a lowered graph into one that the kernels can run."""

from collections.abc import Sequence

import attrs

from kernelrt.graph import primitives as P
from kernelrt.graph.passes import FOLD_INTO_WEIGHTS, SIMPLIFY, SINK_TRANSPOSES, Pass, create_decomposition_pass
from kernelrt.graph.passes.atan2 import RECOGNISE_ATAN2
from kernelrt.graph.passes.attention import RECOGNISE_ATTENTION, Attention
from kernelrt.graph.passes.precision import SKIP_ROUNDING, WIDEN
from kernelrt.graph.passes.quantised import RECOGNISE_QUANTISED
from kernelrt.graph.passes.reductions import SPLIT_REDUCTIONS
from kernelrt.graph.primitives.quantised import Dequantize, PackedMatMul
from kernelrt.kernel.layout_rules import create_layout_pass
from kernelrt.kernel.library.conv.channels_first import convolve_planes, pool_planes
from kernelrt.kernel.library.conv.depthwise import create_depthwise_pass
from kernelrt.kernel.library.conv.winograd import create_winograd_pass
from kernelrt.kernel.library.matmul.small_n_gemm import create_small_n_pass
from kernelrt.kernel.target import Target


def create_kernel_passes(target: Target) -> list[Pass]:
    """Return the passes for the host CPU."""
    sinking = attrs.evolve(SINK_TRANSPOSES, rules=[pool_planes, convolve_planes, *SINK_TRANSPOSES.rules])
    return [
        *_COMMON_PASSES,
        RECOGNISE_ATTENTION,
        create_decomposition_pass(P.Softmax),
        sinking,
        FOLD_INTO_WEIGHTS,
        *_create_kernel_selection_passes(target),
    ]


def device_passes(target: Target, custom_passes: Sequence[Pass]) -> list[Pass]:
    """Return the passes for a simulated device.

    `custom_passes` are the device-specific ones, which see every product as a MatMul or a channels-last Conv.
    """
    return [*BEFORE_DEVICE_PASSES, *custom_passes, *_create_kernel_selection_passes(target)]


_COMMON_PASSES = (
    RECOGNISE_ATAN2,
    RECOGNISE_QUANTISED,
    create_decomposition_pass(Dequantize),
    WIDEN,
    SKIP_ROUNDING,
    SIMPLIFY,
)
BEFORE_DEVICE_PASSES = (
    create_decomposition_pass(Attention),
    *_COMMON_PASSES,
    create_decomposition_pass(P.Softmax, PackedMatMul),
    SINK_TRANSPOSES,
    FOLD_INTO_WEIGHTS,
)


def _create_kernel_selection_passes(target: Target) -> list[Pass]:
    convolutions = create_winograd_pass(target), create_depthwise_pass(target), create_decomposition_pass(P.Conv)
    return [*convolutions, SPLIT_REDUCTIONS, create_small_n_pass(target), create_layout_pass(target)]
