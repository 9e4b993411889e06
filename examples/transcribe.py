"""Transcribe English speech with Whisper: `python examples/transcribe.py RECORDING`.

The decoder is a published ONNX file with a branch inside, for the first token and for those that use its cache.
"""

import sys
from typing import Any

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from numpy.lib.stride_tricks import sliding_window_view
from tokenizer_loader import load_tokenizer

import kernelrt

REPOSITORY = "Xenova/whisper-tiny.en"
RATE, WINDOW, HOP, BANDS = 16000, 400, 160, 80
CLIP = 30 * RATE
MAX_TOKENS = 224


def compute_mel_filters() -> np.ndarray:
    """Return triangular filters of equal area on Slaney's scale, which is linear to 1 kHz and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    return np.array([np.interp(hertz, e, [0, 2 / (e[2] - e[0]), 0]) for e in sliding_window_view(edges, 3)])


def compute_spectrogram(samples: np.ndarray) -> np.ndarray:
    padded = np.pad(np.pad(samples, (0, CLIP - len(samples))), WINDOW // 2, "reflect")
    frames = sliding_window_view(padded, WINDOW)[:CLIP:HOP] * np.hanning(WINDOW + 1)[:-1]
    levels = np.log10(np.maximum(compute_mel_filters() @ abs(np.fft.rfft(frames).T) ** 2, 1e-10))
    return (np.maximum(levels, levels.max() - 8) / 4 + 1).astype(np.float32)


def decode(decoder: kernelrt.Session, encoded_audio: np.ndarray, tokenizer: Any) -> str:
    tokens = tokenizer.encode("<|startoftranscript|><|notimestamps|>", add_special_tokens=False).ids
    cache = [spec.name for spec in decoder.inputs if spec.name.startswith("past_key_values")]
    feeds = {"input_ids": [tokens], "encoder_hidden_states": encoded_audio, "use_cache_branch": [False]}
    feeds |= dict.fromkeys(cache, np.zeros((1, 6, 0, 64), np.float32))
    while len(tokens) < MAX_TOKENS and tokens[-1] != tokenizer.token_to_id("<|endoftext|>"):
        updates = {name.replace("past_key_values", "present"): name for name in cache}
        outputs = decoder.run(feeds, fetch=["logits", *updates])
        tokens = [*tokens, int(outputs["logits"][0, -1].argmax())]
        feeds |= {name: outputs[present] for present, name in updates.items()}
        feeds |= {"input_ids": [tokens[-1:]], "use_cache_branch": [True]}
        # The cache entries of the encoded audio never change, so later steps do not fetch them.
        cache = [name for name in cache if "decoder" in name]
    return tokenizer.decode(tokens).strip()


def main(recording: str) -> None:
    channels, rate = soundfile.read(recording, always_2d=True)
    samples = soxr.resample(channels.mean(axis=1), rate, RATE)
    tokenizer = load_tokenizer(REPOSITORY)
    encoder = kernelrt.load(hf_hub_download(REPOSITORY, "onnx/encoder_model.onnx"))
    decoder = kernelrt.load(hf_hub_download(REPOSITORY, "onnx/decoder_model_merged.onnx"))
    for start in range(0, len(samples), CLIP):
        features = compute_spectrogram(samples[start : start + CLIP])[None]
        (encoded_audio,) = encoder.run({"input_features": features}, fetch=["last_hidden_state"]).values()
        print(decode(decoder, encoded_audio, tokenizer))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
