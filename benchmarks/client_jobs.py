"""Jobs for unmodified packages that use ONNX Runtime. `python client_jobs.py NAME` runs one and prints its result.

No job imports kernelrt: `python -m kernelrt.onnxruntime client_jobs.py NAME` runs the same job on it.
"""

import json
import sys
from pathlib import Path


def magika() -> list:
    """Return the file types that Magika detects for three texts."""
    from magika import Magika

    rows = range(50)
    texts = [
        "import math\n\n" + "".join(f"def area_{n}(r):\n    return math.pi * r ** {n}\n\n" for n in rows),
        json.dumps({f"key{n}": {"count": n, "tags": ["a", "b"]} for n in rows}, indent=2),
        "city,year,people\n" + "".join(f"town{n},{1950 + n},{n * 731}\n" for n in rows),
    ]
    classifier = Magika()
    return [str(classifier.identify_bytes(text.encode()).output.label) for text in texts]


def rapidocr() -> list:
    """Return the text lines that RapidOCR reads from two pages of different sizes, one of them upside down."""
    import rapidocr
    from PIL import Image, ImageDraw, ImageFont

    model_directory = (
        Path(rapidocr.__file__).parent / "models"
    )  # Without explicit paths, RapidOCR may download its models.
    paths = {
        f"{part}.model_path": str(next(model_directory.glob(f"*_{part.lower()}_*.onnx")))
        for part in ("Det", "Cls", "Rec")
    }
    reader, lines = rapidocr.RapidOCR(params=paths), []
    for size, text, angle in ((640, 300), "Order 5821\nSum 94.20\nPaid in full", 0), ((700, 500), "This side up", 180):
        page = Image.new("RGB", size, "white")
        ImageDraw.Draw(page).text((30, 30), text, "black", ImageFont.load_default(36), spacing=44)
        lines.append(reader(page.rotate(angle)).txts)
    return lines


def piper(voice_file: str) -> list:
    """Return the sample count of each sentence. With alignments, Piper edits the model and loads it from bytes."""
    from piper import PiperVoice, SynthesisConfig

    noiseless, lengths = SynthesisConfig(noise_scale=0, noise_w_scale=0), []
    text = "Good morning. A large fawn jumped quickly over the white boxes."
    for aligned in False, True:
        voice = PiperVoice.load(voice_file, include_alignments=aligned)
        for _ in range(2):
            lengths += [len(c.audio_float_array) for c in voice.synthesize(text, noiseless, include_alignments=aligned)]
    return lengths


def scikit_learn() -> list:
    """Train, convert and run two scikit-learn classifiers, and return their predicted labels."""
    import onnxruntime
    from skl2onnx import to_onnx
    from sklearn.datasets import load_wine
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    wine, labels = load_wine(), []
    x, y = wine.data.astype("float32"), wine.target_names[wine.target]
    for model in make_pipeline(StandardScaler(), LogisticRegression()), RandomForestClassifier(20, random_state=0):
        session = onnxruntime.InferenceSession(to_onnx(model.fit(x[::2], y[::2]), x[:1]).SerializeToString())
        labels += [session.run(None, {"X": rows})[0].tolist() for rows in (x[:1], x[1::2])]
    return labels


JOBS = {job.__name__: job for job in (magika, rapidocr, piper, scikit_learn)}

if __name__ == "__main__":
    print(json.dumps(JOBS[sys.argv[1]](*sys.argv[2:])))
