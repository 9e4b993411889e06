import numpy as np
import pytest

import kernelrt
from tests.model_builders import assert_same, model, node, normal, run_kernelrt, to_symbolic_types


def to_complex(x):
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def to_pairs(z, dtype="f4"):
    return np.stack([z.real, z.imag], -1).astype(dtype)


@pytest.mark.parametrize("length", [1, 12, 513, 521, 2 * 523, 65536])
@pytest.mark.parametrize(("parts", "inverse", "onesided"), [(1, 0, 1), (2, 1, 0)])
def test_dft_of_direct_factored_and_prime_lengths_matches_numpy(rng, length, parts, inverse, onesided):
    feeds = {"x": normal(rng, 2, length, parts)}
    proto = model([node("DFT", "x", "y", inverse=inverse, onesided=onesided)], to_symbolic_types(feeds, x=[0]), "y")
    expected = (np.fft.ifft if inverse else np.fft.rfft)(to_complex(feeds["x"].astype(float)))
    assert_same(run_kernelrt(proto, feeds), [to_pairs(expected)], atol=3e-6 * abs(expected).max())


@pytest.mark.parametrize("length", [5, 12, 17, 600])
def test_onesided_inverse_dft_crops_or_pads_to_length(rng, length):
    feeds = {"x": normal(rng, 7, 3, 2, dtype="f8")}
    proto = model([node("DFT", "x n", "y", axis=0, inverse=1, onesided=1)], feeds, "y", {"n": length}, opset=17)
    expected = np.fft.irfft(to_complex(feeds["x"]), length, 0)[..., None]
    assert_same(run_kernelrt(proto, feeds), [expected], rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("length", [20, 1024])
def test_stft_of_any_signal_length_matches_numpy(rng, length):
    constants = {"step": length // 4, "window": np.hanning(length).astype("f4")}
    session = kernelrt.load(model([node("STFT", "x step window", "y")], {"x": ("f4", ["n", "t", 1])}, "y", constants))
    for samples in length, 3 * length + 1:
        x = normal(rng, 2, samples, 1)
        frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], length, 1)[:, :: length // 4]
        y = session.run({"x": x})["y"]
        assert_same([y], [to_pairs(np.fft.rfft(frames.astype(float) * constants["window"]))], atol=5e-5)
        assert not y[:, :, [0, -1], 1].any()
    assert len(list(session.program.list_variants())) == 1


@pytest.mark.parametrize("length", [0, -3, 1 << 40])
def test_dft_rejects_length_out_of_range(rng, length):
    feeds = {"x": normal(rng, 1, 4, 1), "n": np.array(length)}
    with pytest.raises(kernelrt.InputError, match="requires a transform"):
        run_kernelrt(model([node("DFT", "x n", "y")], feeds, "y"), feeds)


@pytest.mark.parametrize("length", [20, 521, 2 * 523, 1024])
def test_stft_real_bins_have_imaginary_part_positive_zero(rng, length):
    feeds = {"x": np.stack([normal(rng, length, 1), *np.full((2, length, 1), [[[-0.25]], [[0]]], "f4")])}
    (y,) = run_kernelrt(model([node("STFT", "x step _ length", "y")], feeds, "y", {"step": 5, "length": length}), feeds)
    assert not y[:, :, [0] if length % 2 else [0, -1], 1].view("i4").any()
