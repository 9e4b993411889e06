"""Time a new process from its first import of the engine to its first outputs, for models that zoo.py built in DIR.

    python benchmarks/startup.py DIR [NAME ...]

NumPy is imported and the feeds are read before the clock starts. Each figure but the first is a median of three.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

DEFAULT_MODELS = "minilm", "resnet50", "bert_base", "piper"

SCRIPT = """
import sys, time
import numpy as np
model, feeds, cache_dir = sys.argv[1], dict(np.load(sys.argv[2])), sys.argv[3]
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""
DEFAULT_LOAD = "import kernelrt; kernelrt.load(model).run(feeds)"
CACHED_LOAD = "import kernelrt; kernelrt.load(model, cache_dir=cache_dir).run(feeds)"
ONNXRUNTIME_LOAD = "import onnxruntime; onnxruntime.InferenceSession(model).run(None, feeds)"


def measure_model(directory: Path) -> list[float]:
    """Return the seconds with an empty cache, with kernels cached, with `cache_dir`, and on ONNX Runtime."""
    feeds = min(directory.glob("*.npz"), key=lambda path: path.stat().st_size)
    with tempfile.TemporaryDirectory() as cache_dir:
        environment = os.environ | {"KERNELRT_CACHE_DIR": cache_dir, "ORT_DISABLE_TELEMETRY": "1"}

        def time_process(code: str) -> float:
            command = [sys.executable, "-c", SCRIPT.format(code), directory / "model.onnx", feeds, cache_dir]
            return float(subprocess.check_output(command, env=environment))

        cold_seconds = time_process(DEFAULT_LOAD)
        time_process(CACHED_LOAD)  # This writes the entry.
        loads = DEFAULT_LOAD, CACHED_LOAD, ONNXRUNTIME_LOAD
        return [cold_seconds, *(statistics.median(time_process(code) for _ in range(3)) for code in loads)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, metavar="DIR")
    parser.add_argument("names", nargs="*", metavar="NAME", default=DEFAULT_MODELS)
    args = parser.parse_args()
    print("| Model | Empty cache | Kernels cached | `cache_dir=` | ONNX Runtime |\n|---|---:|---:|---:|---:|")
    for name in args.names:
        print(f"| {name} | {' | '.join(f'{x:.2f}' for x in measure_model(args.root / name))} |", flush=True)


if __name__ == "__main__":
    main()
