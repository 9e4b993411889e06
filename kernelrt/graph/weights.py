"""A model's stored tensors, as handles that are read only when needed."""

import functools
from collections.abc import Callable

import numpy as np


class Weight:
    """A handle on a stored tensor. `read()` returns its elements, and `set_reader` redirects it to another copy."""

    def __init__(
        self, dtype: np.dtype, shape: tuple[int, ...], read: Callable[[], np.ndarray], in_file: bool = False
    ) -> None:
        self.dtype, self.shape, self.read, self.in_file = dtype, shape, read, in_file

    @staticmethod
    def from_array(array: np.ndarray) -> Weight:
        return Weight(array.dtype, array.shape, functools.partial(np.asarray, array))

    def copy(self) -> Weight:
        """Return another handle on the same elements."""
        return Weight(self.dtype, self.shape, self.read, self.in_file)

    def set_reader(self, read: Callable[[], np.ndarray]) -> None:
        self.read, self.in_file = read, False

    def detach(self) -> None:
        """Copy the elements into memory, so that their source may be modified or deleted."""
        self.set_reader(Weight.from_array(np.array(self.read())).read)

    def __reduce__(self) -> tuple[Callable[[np.ndarray], Weight], tuple[np.ndarray]]:
        return Weight.from_array, (self.read(),)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"
