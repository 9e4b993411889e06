"""Rounding to float16, for the simulated chips that compute in it."""

import numpy as np

from kernelrt.dtypes import FLOAT16, FLOAT32
from kernelrt.graph import primitives as P
from kernelrt.graph.core import functions as F
from kernelrt.graph.core.value import Value
from kernelrt.graph.passes import Pass, rule
from kernelrt.graph.sizes import is_never_negative

MAX_FLOAT16 = float(np.finfo(FLOAT16).max)
OVERFLOW_THRESHOLD = 65520
"""Any smaller magnitude rounds to at most MAX_FLOAT16."""

MASK_THRESHOLD = float(np.finfo(FLOAT32).max)
"""A constant of at least this magnitude is taken to be a mask, and saturates without an error."""

WHERE = P.Elementwise("where")


def to_saturated_float16(x: Value) -> Value:
    """Round the float32 tensor `x` to the nearest finite float16. NaN becomes 0."""
    return F.where(F.equal(x, x), F.minimum(F.maximum(x, -MAX_FLOAT16), MAX_FLOAT16), 0).astype(FLOAT16)


def to_checked_float16(x: Value, subject: str, advice: str) -> Value:
    """Round the float32 tensor `x` to float16. Overflow or NaN fails the run with `subject` and `advice`."""
    if x.is_constant:
        x = F.where(abs(x) >= MASK_THRESHOLD, F.where(x < 0, np.float32(-MAX_FLOAT16), MAX_FLOAT16), x)
    message = f"{subject} overflows float16, or is NaN: {advice}"
    return P.Require("require", message)(abs(x) < OVERFLOW_THRESHOLD, x).astype(FLOAT16)


def is_float_product(value: Value) -> bool:
    """Whether the product `value` may be rounded, which excludes integer convolutions that compute in float32."""
    return value.dtype == FLOAT32 and not (isinstance(value.op, P.Conv) and value.op.is_exact)


@rule(P.Elementwise, may_repeat_work=True)
def clear_discarded_rows(value: Value) -> Value | None:
    """Zero the operand rows whose products a Where discards, so that they cannot cause an overflow error.

    Attention's fully masked rows are an example.
    """
    if value.op != WHERE:
        return None
    discarded, fill_value, selected = value.inputs
    product, view = selected.inputs[0] if isinstance(selected.op, P.Reshape) else selected, P.get_view(discarded)
    if (
        not isinstance(product.op, P.MatMul)
        or product.inputs[0].op == WHERE
        or product.shape[-1:] != selected.shape[-1:]
    ):
        return None
    if view is None or view.get_stride(-1) != 0 or not is_never_negative(selected.shape[-1] - 1):
        return None
    left, right = product.inputs
    cleared = F.where(F.narrow(discarded, selected.ndim - 1, 0, 1).reshape(*left.shape[:-1], 1), 0, left)
    return WHERE(discarded, fill_value, product.op(cleared, right).reshape(*selected.shape))


PREPARE_FOR_FLOAT16 = Pass("preparing for float16", [clear_discarded_rows])
