"""Pairwise coupling of class probabilities."""

import attrs

from kernelrt.graph.core.value import Value
from kernelrt.graph.primitives.svm_coupling import MAX_ITERATIONS, TOLERANCE, Couple
from kernelrt.graph.sizes import Size, estimate_size
from kernelrt.kernel.formula_emitter import locate
from kernelrt.kernel.language import Builder, Int, Pointer
from kernelrt.kernel.layout_rules import ensure_contiguous, register_layout_rule
from kernelrt.kernel.routine import KernelInvocation, kernel_for
from kernelrt.kernel.row_kernel import RowKernel
from kernelrt.kernel.target import Target

CYCLES_PER_ENTRY = 40
"""The cost of each matrix entry, over the typical few sweeps."""


@register_layout_rule(Couple)
def store_matrices_contiguously(value: Value, target: Target) -> Value:
    return value.op(ensure_contiguous(value.inputs[0]))


@kernel_for(Couple)
@attrs.frozen
class CoupleKernel(RowKernel):
    """A row is one sample."""

    @property
    def class_count(self) -> int:
        return estimate_size(self.work.formula.shape[1])

    @property
    def row_cycles(self) -> Size:
        return CYCLES_PER_ENTRY * self.class_count**2

    @property
    def scratch_bytes(self) -> Size:
        return self.class_count * self.work.operands[0].dtype.itemsize

    def emit_row(self, call: KernelInvocation, row: Int) -> None:
        q, p = (locate(call, access, row) for access in (self.work.operands[0], self.work.formula.destination))
        self._emit_descent(call.k, q, p, call.scratch.view(q.dtype))

    def _emit_descent(self, k: Builder, q: Pointer, p: Pointer, qp: Pointer) -> None:
        class_count, zero = self.class_count, k.constant(0, q.dtype)
        for i in k.range(class_count):
            (p + i).store(1 / class_count)
        remaining_sweeps, pqp = k.variable(MAX_ITERATIONS), k.variable(zero)
        with k.loop_while(lambda: remaining_sweeps.get() > 0):
            pqp.set(zero)
            for i in k.range(class_count):
                total = k.variable(zero)
                for j in k.range(class_count):
                    total.set(total.get() + (q + (i * class_count + j)).load() * (p + j).load())
                (qp + i).store(total.get())
                pqp.set(pqp.get() + (p + i).load() * total.get())
            error = k.variable(zero)
            for i in k.range(class_count):
                error.set(k.maximum(error.get(), abs((qp + i).load() - pqp.get())))
            is_unconverged = error.get() >= TOLERANCE / class_count
            remaining_sweeps.set(k.select(is_unconverged, remaining_sweeps.get() - 1, 0))
            with k.when(is_unconverged):
                for i in k.range(class_count):
                    row, qp_element = q + i * class_count, (qp + i).load()
                    step = (pqp.get() - qp_element) / (row + i).load()
                    scale = 1.0 / (1.0 + step)
                    (p + i).store((p + i).load() + step)
                    pqp.set((pqp.get() + step * (step * (row + i).load() + 2.0 * qp_element)) * scale * scale)
                    for j in k.range(class_count):
                        (qp + j).store(((qp + j).load() + step * (row + j).load()) * scale)
                        (p + j).store((p + j).load() * scale)
