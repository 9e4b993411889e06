import runpy
from pathlib import Path

import numpy as np
import onnx
from sklearn.datasets import load_digits

from tests.model_builders import run_onnxruntime


def test_train_digits_reaches_95_percent_and_saved_model_matches_onnxruntime(tmp_path, capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples" / "train_digits.py")["main"]("cpu", tmp_path / "digits.onnx")
    printed = [*map(int, capsys.readouterr().out.split()[-1])]
    digits = load_digits()
    held_out = np.random.default_rng(0).permutation(len(digits.target))[:360]
    images = (digits.images[held_out, None] / 16).astype(np.float32)
    (logits,) = run_onnxruntime(onnx.load(tmp_path / "digits.onnx"), {"images": images})
    assert logits.argmax(1).tolist() == printed
    assert np.mean(printed == digits.target[held_out]) >= 0.95
