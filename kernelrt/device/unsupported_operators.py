"""The operators and dtypes that no simulated chip supports."""

from collections.abc import Collection

import numpy as np

from kernelrt.dtypes import FLOAT16, FLOAT32, OBJECT, is_float
from kernelrt.graph import Node

DATA_DEPENDENT_SHAPE_OPS = {"NonZero", "Compress", "Unique", "NonMaxSuppression"}


def _is_unsupported_dtype(dtype: np.dtype | None) -> bool:
    return dtype is not None and (dtype.kind == "c" or (is_float(dtype) and dtype not in (FLOAT16, FLOAT32)))


def get_unsupported_reason(
    chip: str, node: Node, dtypes: Collection[np.dtype | None], unsupported_ops: Collection[str] = ()
) -> str | None:
    """Return why `chip` cannot run `node` on `dtypes`, or None. `unsupported_ops` lists further operators to reject."""
    if node.op_type in DATA_DEPENDENT_SHAPE_OPS:
        return "the size of its result depends on the data"
    if node.op_type in unsupported_ops or node.domain == "ai.onnx.ml":
        return f"the {chip} has no operator for {node.op_type}"
    if OBJECT in dtypes:
        return f"the {chip} has no strings or sequences"
    if unsupported_dtypes := sorted(str(dtype) for dtype in dtypes if _is_unsupported_dtype(dtype)):
        return f"the {chip} has no {' or '.join(unsupported_dtypes)}"
    return None
