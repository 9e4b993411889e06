import itertools

import numpy as np

from kernelrt.graph.views import View


def compute_offsets(view):
    """Return the offset of every element of `view`, computed directly from its modes."""
    axes = [
        [
            sum(i * mode.stride for i, mode in zip(indices, axis, strict=True))
            for indices in itertools.product(*(range(m.extent) for m in axis))
        ]
        for axis in view.axes
    ]
    return view.offset + sum(np.ix_(*axes), np.zeros(view.shape, int))


def sample_factors(rng, count):
    factors = []
    while len(factors) < 3 and rng.random() < 0.8:
        factors.append(int(rng.choice([d for d in range(1, count + 1) if count % d == 0])))
        count //= factors[-1]
    return (*factors, count)


def test_random_view_operations_match_numpy(rng):
    checked_count = 0
    for _ in range(300):
        array = np.arange(144).reshape(sample_factors(rng, 144))
        view = View.create_contiguous(array.shape)
        for kind in rng.integers(4, size=6):
            if kind == 0:
                order = rng.permutation(array.ndim).tolist()
                array, view = array.transpose(order), view.transpose(order)
            elif kind == 1:
                shape = sample_factors(rng, array.size)
                array, view = array.reshape(shape), view.reshape(shape)
            elif kind == 2:
                shape = tuple(2 if size == 1 else size for size in array.shape)
                array, view = np.broadcast_to(array, shape), view.broadcast(shape)
            else:
                start, step = int(rng.integers(len(array))), int(rng.choice([-2, -1, 1, 2]))
                array, view = array[start::step], view.slice(0, start, step, len(array[start::step]))
            if view is None:
                break
            np.testing.assert_array_equal(compute_offsets(view), array)
            checked_count += 1
    assert checked_count > 1400


def test_view_reshape_merges_axes_after_transpose():
    view = View.create_contiguous((2, 3, 4)).transpose((1, 0, 2)).reshape((3, 8))
    np.testing.assert_array_equal(
        compute_offsets(view), np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2).reshape(3, 8)
    )
