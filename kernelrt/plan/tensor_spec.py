"""The declaration of a model's input or output."""

import attrs
import numpy as np

from kernelrt.lazy_imports import onnx


@attrs.frozen
class TensorSpec:
    """The declaration of an input or output. A variable size is a name or None; an unknown shape or dtype is None."""

    name: str
    dtype: np.dtype | None = None
    shape: tuple[int | str | None, ...] | None = None
    container: onnx.TypeProto | None = attrs.field(default=None, repr=False, eq=False)
    """The type of a sequence, map or optional."""
    denotations: tuple[str, ...] = attrs.field(default=(), repr=False, eq=False)
    """ONNX's denotation of each axis, such as "DATA_BATCH", if the model declares any."""

    @property
    def type_text(self) -> str:
        """The dtype and shape as text, such as "float32[batch, 4]"."""
        sizes = "..." if self.shape is None else ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{'?' if self.dtype is None else self.dtype}[{sizes}]"

    def __str__(self) -> str:
        return f"{self.name}: {self.type_text}"
