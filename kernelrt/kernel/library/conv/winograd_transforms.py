"""Winograd's minimal filtering along one axis, and the routines that apply it along several.

F(m, r) gives m outputs of an r-tap filter from m + r - 1 products: inputs and taps are each transformed as
polynomials at that many points, multiplied there, and the products transformed back.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import attrs
import numpy as np
from numpy.polynomial import polynomial

from kernelrt.dtypes import FLOAT32, INT64
from kernelrt.kernel.language import Builder, Val, Variable
from kernelrt.kernel.routine import Routine

POINTS = {1: (), 3: (1,), 4: (1,), 5: (0.5, 1.25), 6: (0.625, 1.5), 7: (0.375, 0.875, 1.625), 8: (0.5, 1, 2)}
POINTS |= {10: (0.4375, 0.8125, 1.25, 2.25)}
"""The interpolation points, by product count.

Each is used with its negative, which halves the work of a transform. Infinity is always a point, and zero is one when
the count is even. The points are exact in binary and keep the rounding error small.
"""


@attrs.frozen
class Filtering:
    """Winograd's minimal filtering algorithm F(output_count, tap_count)."""

    output_count: int
    tap_count: int
    stride: ClassVar[int] = 1

    @property
    def product_count(self) -> int:
        return self.output_count + self.tap_count - 1

    @property
    def points(self) -> list[float]:
        """The finite interpolation points: the ± pairs, followed by zero if the product count is even."""
        return [sign * point for point in POINTS[self.product_count] for sign in (1, -1)] + [0] * (
            1 - self.product_count % 2
        )

    def _build_vandermonde(self, count: int) -> np.ndarray:
        return np.vstack([np.vander(np.array(self.points, float), count, increasing=True), np.eye(count)[-1]])

    @functools.cached_property
    def input_matrix(self) -> np.ndarray:
        """The input transform, as [product, input]."""
        others = [[other for other in self.points if other != point] for point in (*self.points, math.inf)]
        return np.array([np.pad(polynomial.polyfromroots(r), (0, self.product_count - 1 - len(r))) for r in others])

    @functools.cached_property
    def filter_matrix(self) -> np.ndarray:
        """The filter transform, as [product, tap]."""
        scales = [math.prod(point - other for other in self.points if other != point) for point in self.points]
        return self._build_vandermonde(self.tap_count) / np.c_[[*scales, 1]]

    @functools.cached_property
    def output_matrix(self) -> np.ndarray:
        """The output transform, as [output, product]."""
        return self._build_vandermonde(self.output_count).T

    @functools.cached_property
    def noise(self) -> float:
        """The worst output's rounding error relative to a direct sum's, for independent inputs and taps."""
        gains = np.linalg.norm(self.input_matrix, axis=1) * np.linalg.norm(self.filter_matrix, axis=1)
        return float(np.linalg.norm(self.output_matrix * gains, axis=1).max() / math.sqrt(self.tap_count))

    def transform_inputs(self, inputs: Sequence[Val]) -> list[Val]:
        paired_count, results = 2 * len(POINTS[self.product_count]), []
        for row in self.input_matrix[:paired_count:2]:
            # The row for -p is that for p with every other sign changed.
            top = self.product_count - 2
            same, flipped = (_compute_weighted_sum(row[start::-2], inputs[start::-2]) for start in (top, top - 1))
            results += [same + flipped, same - flipped]
        return results + [_compute_weighted_sum(row, inputs) for row in self.input_matrix[paired_count:]]

    def transform_products(self, products: Sequence[Val]) -> list[Val]:
        paired_count = 2 * len(POINTS[self.product_count])
        pairs = list(zip(products[:paired_count:2], products[1:paired_count:2], strict=True))
        by_parity = [[a + b for a, b in pairs], [a - b for a, b in pairs]]
        return [
            _compute_weighted_sum(
                [*row[:paired_count:2], *row[paired_count:]], [*by_parity[output % 2], *products[paired_count:]]
            )
            for output, row in enumerate(self.output_matrix)
        ]


@attrs.frozen
class StridedFiltering:
    """A strided filter as a sum of stride-1 filters, each over every `stride`-th input and tap.

    As in Filtering, there is one product for each input. A phase with one tap needs no transform.
    """

    output_count: int
    tap_count: int
    stride: int

    @property
    def product_count(self) -> int:
        return self.stride * (self.output_count - 1) + self.tap_count

    @functools.cached_property
    def phases(self) -> list[Filtering]:
        return [
            Filtering(self.output_count, len(range(start, self.tap_count, self.stride))) for start in range(self.stride)
        ]

    @functools.cached_property
    def filter_matrix(self) -> np.ndarray:
        blocks = (
            np.ones((self.output_count, 1)) if phase.tap_count == 1 else phase.filter_matrix for phase in self.phases
        )
        return np.vstack([block @ np.eye(self.tap_count)[start :: self.stride] for start, block in enumerate(blocks)])

    @functools.cached_property
    def noise(self) -> float:
        return math.sqrt(sum(x.tap_count * x.noise**2 if x.tap_count > 1 else 1 for x in self.phases) / self.tap_count)

    def transform_inputs(self, inputs: Sequence[Val]) -> list[Val]:
        parts = ((phase, inputs[start :: self.stride]) for start, phase in enumerate(self.phases))
        return [
            x
            for phase, phase_values in parts
            for x in (phase_values if phase.tap_count == 1 else phase.transform_inputs(phase_values))
        ]

    def transform_products(self, products: Sequence[Val]) -> list[Val]:
        remaining = iter(products)
        parts = [(phase, list(itertools.islice(remaining, phase.product_count))) for phase in self.phases]
        outputs = (
            phase_values if phase.tap_count == 1 else phase.transform_products(phase_values)
            for phase, phase_values in parts
        )
        return [functools.reduce(Val.__add__, terms) for terms in zip(*outputs, strict=True)]


type AxisFiltering = Filtering | StridedFiltering


@functools.lru_cache
def list_filterings(tap_count: int, stride: int) -> list[AxisFiltering]:
    """Return every filtering for which POINTS has an entry. It is cached, because each computes its matrices."""
    if stride == 1:
        return [Filtering(n - tap_count + 1, tap_count) for n in POINTS if (n > tap_count > 1 or n == tap_count == 1)]
    candidates = (
        StridedFiltering(output_count, tap_count, stride)
        for output_count in range(2, max(POINTS))
        if tap_count > stride
    )
    return [
        candidate
        for candidate in candidates
        if all(x.tap_count == 1 or x.product_count in POINTS for x in candidate.phases)
    ]


def _compute_weighted_sum(weights: Sequence[float] | np.ndarray, values: Sequence[Val]) -> Val:
    terms = sorted(((w, v) for w, v in zip(weights, values, strict=True) if w), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for weight, value in terms[1:]:
        total = total + value if weight == 1 else value.k.fma(value, weight, total)
    return total


def transform_grid(
    load: Callable[[int], Val],
    store: Callable[[int, Val], None],
    transforms: Sequence[tuple[int, Callable[..., list[Val]]]],
) -> None:
    """Apply a transform along each axis of a grid. `transforms` has an (input count, function) pair for each axis.

    `load` and `store` take flat indices. Values are loaded as late and stored as early as possible.
    """
    shape = [count for count, _ in transforms]
    grid: dict[tuple[int, ...], Val] = {}
    for axis, (count, transform) in enumerate(transforms):
        results: dict[tuple[int, ...], Val] = {}
        for position in itertools.product(*(range(1 if i == axis else size) for i, size in enumerate(shape))):
            line = [(*position[:axis], i, *position[axis + 1 :]) for i in range(count)]
            outputs = transform(
                [grid[point] if axis else load(int(np.ravel_multi_index(point, shape))) for point in line]
            )
            results |= dict(zip(line, outputs, strict=False))
            for point, output in zip(line, outputs, strict=False) if axis == len(shape) - 1 else ():
                store(int(np.ravel_multi_index(point, [*shape[:-1], len(outputs)])), output)
        grid, shape[axis] = results, len(outputs)


@attrs.frozen
class InputTransform(Routine):
    """Transforms one tile of inputs into the Winograd domain.

    The parameters are a table of each input pixel's address, the first channel, the channel count, the destination, and
    the stride between products.
    """

    axes: tuple[AxisFiltering, ...]

    def emit(self, k: Builder) -> None:
        table = k.add_pointer_parameter(INT64)
        first = k.add_integer_parameter()
        channel_count = k.add_integer_parameter()
        destination, stride = k.add_pointer_parameter(FLOAT32), k.add_integer_parameter()
        lanes = self.target.count_lanes(FLOAT32)
        for start in k.range(0, channel_count, lanes):
            cursor = k.variable(k.minimum(start, channel_count - lanes))  # The last vector may overlap the previous.
            channel = first + cursor.get()

            def load(pixel: int, channel: Val = channel) -> Val:
                return (k.to_pointer((table + pixel).load(), FLOAT32) + channel).load(lanes)

            def store(_: int, vector: Val, cursor: Variable = cursor) -> None:
                (destination + cursor.get()).store(vector)
                cursor.set(cursor.get() + stride)

            transform_grid(load, store, [(axis.product_count, axis.transform_inputs) for axis in self.axes])


@attrs.frozen
class OutputTransform(Routine):
    """Transforms one tile's products into outputs.

    The parameters are the addresses of the products, which are `stride` apart, and of the outputs, `width` apart.
    """

    axes: tuple[AxisFiltering, ...]
    stride: int
    width: int

    def emit(self, k: Builder) -> None:
        products = k.add_pointer_parameter(FLOAT32)
        outputs = k.add_pointer_parameter(FLOAT32)
        lanes = self.target.count_lanes(FLOAT32)
        for column in k.range(0, self.width, lanes):

            def load(product: int, column: Val | int = column) -> Val:
                return (products + column + product * self.stride).load(lanes)

            def store(output: int, vector: Val, column: Val | int = column) -> None:
                (outputs + column + output * self.width).store(vector)

            transform_grid(load, store, [(axis.product_count, axis.transform_products) for axis in self.axes])
