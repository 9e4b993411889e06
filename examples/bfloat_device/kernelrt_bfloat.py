"""A simulated accelerator whose products take bfloat16 and sum in float32. It has no float64."""

from ml_dtypes import bfloat16

from kernelrt.graph import primitives as P
from kernelrt.graph.passes import Pass, rule
from kernelrt.kernel.pipeline import device_passes
from kernelrt.runtime import KernelRuntime
from kernelrt.runtime.counting import StepCounter
from kernelrt.runtime.estimate import Estimate

LAUNCH_SECONDS, FLOPS_PER_SECOND, BYTES_PER_SECOND = 5e-6, 20e12, 400e9


def round_to_bfloat16(x):
    is_rounded = isinstance(x.op, P.Cast) and x.inputs[0].dtype == bfloat16
    return x if is_rounded else x.astype(bfloat16).astype("float32")


@rule(P.MatMul, P.Conv, may_repeat_work=True)
def round_operands(product):
    return product.op(*map(round_to_bfloat16, product.inputs)) if product.dtype == "float32" else None


def estimate_time(segment, steps, schedule, symbols):
    """Estimate each task as one launch plus the longer of its arithmetic time and its memory transfer time."""
    workloads = map(StepCounter(symbols).workload, steps)
    seconds = [LAUNCH_SECONDS + max(work.flops / FLOPS_PER_SECOND, work.bytes / BYTES_PER_SECOND) for work in workloads]
    return Estimate(tuple(seconds), sum(seconds))


class BfloatRuntime(KernelRuntime):
    count = 2
    simulated = True
    tolerance = 1e-2  # bfloat16 has 8 significant bits.

    def capacity(self):
        return 4 << 30

    def declines(self, node, dtypes, options):
        return "it has no float64" if "float64" in dtypes.values() else None

    def passes(self, target, options):
        return device_passes(target, [Pass("rounding to bfloat16", [round_operands])])

    def cost_model(self, options):
        return estimate_time
