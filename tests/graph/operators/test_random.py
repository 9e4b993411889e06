"""Random operators: their distributions, their independence, and seeding."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import kernelrt
from tests.model_builders import assert_same, model, node, run_kernelrt

COUNT = 200_000
FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]

KOLMOGOROV_LIMIT = 2.2 / math.sqrt(COUNT)
"""The Kolmogorov distance of a correct sample exceeds this with probability 1 in 8,000."""

CORRELATION_LIMIT = 4 / math.sqrt(COUNT)


def create_sampler(op_type, dtype=np.float32, load_seed=0, **attributes):
    """Load a model of one `op_type` node, and return a function that runs it to produce a new sample."""
    proto = model([node(op_type, "x", "y", **attributes)], {"x": (dtype, ["rows", "columns"])}, "y", opset=22)
    session = kernelrt.load(proto, seed=load_seed, host_fallback=False)
    return lambda shape=(COUNT // 100, 100), fill=0: session.run({"x": np.full(shape, fill, dtype)})["y"]


def compute_kolmogorov_distance(sample, cdf):
    return abs(cdf(np.sort(sample.astype(float), None)) - np.linspace(0, 1, sample.size)).max()


def get_epsilon(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", FLOATS)
def test_random_uniform_follows_uniform_distribution(dtype):
    unit = create_sampler("RandomUniformLike", dtype)()
    ranged = create_sampler("RandomUniformLike", dtype, low=-3.0, high=5.0)()
    assert unit.dtype == dtype and unit.min() >= 0 and unit.max() < 1
    assert compute_kolmogorov_distance(ranged, lambda x: (x + 3) / 8) < KOLMOGOROV_LIMIT + get_epsilon(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_random_normal_follows_normal_distribution(dtype):
    y = create_sampler("RandomNormalLike", dtype, mean=1.0, scale=2.0)()
    cdf = np.vectorize(lambda x: (1 + math.erf((x - 1) / 2 / math.sqrt(2))) / 2)
    assert y.dtype == dtype and compute_kolmogorov_distance(y, cdf) < KOLMOGOROV_LIMIT + get_epsilon(dtype)


@pytest.mark.parametrize("seed", [{}, {"seed": 3.0}])
def test_elements_and_runs_are_uncorrelated(seed):
    sample = create_sampler("RandomUniformLike", **seed)
    first, second = sample().ravel(), sample().ravel()
    pairs = [(first, np.roll(first, 1)), *((first, np.roll(second, lag)) for lag in (-1, 0, 1))]
    assert max(abs(np.corrcoef(*pair)[0, 1]) for pair in pairs) < CORRELATION_LIMIT


@pytest.mark.parametrize("op_type", ["RandomUniform", "RandomNormal"])
def test_identical_random_nodes_are_uncorrelated(op_type):
    nodes = [node(op_type, "", name, shape=[COUNT], dtype=TensorProto.DOUBLE) for name in "ab"]
    a, b = run_kernelrt(model(nodes, {}, "a b"), {}, seed=0)
    assert a.dtype == np.float64 and abs(np.corrcoef(a, b)[0, 1]) < CORRELATION_LIMIT


def test_seed_attribute_and_load_seed_determine_results():
    def run_twice(**settings):
        sample = create_sampler("RandomNormalLike", **settings)
        return [sample((2, 8)).tolist(), sample((2, 8)).tolist()]

    assert run_twice(load_seed=1) == run_twice(load_seed=1) != run_twice(load_seed=2)
    assert run_twice(load_seed=None) != run_twice(load_seed=None)
    assert run_twice(seed=5.0, load_seed=1) == run_twice(seed=5.0, load_seed=None) != run_twice(seed=6.0, load_seed=1)


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (3, 0)])
def test_random_normal_like_preserves_empty_and_small_shapes(shape):
    assert create_sampler("RandomNormalLike")(shape).shape == shape


def test_random_uniform_like_rejects_integer_dtype():
    with pytest.raises(kernelrt.ModelError, match="floating-point dtype, got int32"):
        create_sampler("RandomUniformLike", np.int32)()


@pytest.mark.parametrize("probability", [0, 0.001, 0.3, 1])
def test_bernoulli_mean_matches_probability(probability):
    y = create_sampler("Bernoulli", np.float16)(fill=probability)
    assert y.dtype == np.float16 and set(np.unique(y)) <= {0, 1}
    assert abs(y.astype(float).mean() - probability) <= 4 * math.sqrt(probability * (1 - probability) / COUNT)


def test_multinomial_frequencies_match_probabilities():
    probabilities = np.array([[0.1, 0, 0.6, 0.3], [0, 0.5, 0.5, 0]])
    with np.errstate(divide="ignore"):
        logits = np.log(probabilities) + 1000
    y = create_sampler("Multinomial", sample_size=COUNT)(probabilities.shape, logits)
    frequencies = np.array([np.bincount(row, minlength=4) for row in y]) / COUNT
    assert y.dtype == np.int32 and not frequencies[probabilities == 0].any()
    np.testing.assert_allclose(frequencies, probabilities, atol=KOLMOGOROV_LIMIT)


def test_multinomial_accepts_zero_rows_and_rejects_zero_classes():
    sample = create_sampler("Multinomial", sample_size=3, dtype=np.float16)
    assert sample((0, 5)).shape == (0, 3)
    with pytest.raises(kernelrt.InputError, match="at least one class"):
        sample((2, 0))


def test_dropout_follows_runtime_training_mode(rng):
    feeds = {"x": rng.standard_normal(COUNT), "ratio": np.array(0.25, np.float32), "training": np.array(True)}
    session = kernelrt.load(model([node("Dropout", "x ratio training", "y mask")], feeds, "y mask"), seed=0)
    y, mask = session.run(feeds).values()
    assert abs(mask.mean() - 0.75) < CORRELATION_LIMIT
    np.testing.assert_allclose(y, feeds["x"] * mask / 0.75, rtol=1e-15)
    y, mask = session.run({**feeds, "training": np.array(False)}).values()
    assert mask.all() and (y == feeds["x"]).all()


@pytest.mark.parametrize(("opset", "mask_dtype"), [(7, np.float32), (10, bool), (13, bool)])
def test_dropout_is_identity_in_inference(opset, mask_dtype):
    x = np.arange(6, dtype=np.float32)
    proto = model([node("Dropout", "x", "y mask")], {"x": x}, "y mask", opset=opset)
    assert_same(run_kernelrt(proto, {"x": x}), [x, np.ones(6, mask_dtype)])
