"""Other inference engines, which kernelrt imports only to benchmark them.

Each function imports its engine and returns a loader, so that the first-output latency excludes the import.
"""

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

type RunFunction = Callable[[Mapping[str, Any]], list[Any]]
type LoadFunction = Callable[[str, int], RunFunction]
"""Takes a model path and a thread count, and returns a function that runs the model."""


def import_onnxruntime() -> LoadFunction:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = importlib.import_module("onnxruntime")

    def load_model(path: str, threads: int) -> RunFunction:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return lambda feeds: session.run(None, feeds)

    return load_model


def import_openvino() -> LoadFunction:
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)  # makes its import fail, which disables telemetry
    openvino = importlib.import_module("openvino")

    def load_model(path: str, threads: int) -> RunFunction:
        config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
        return lambda feeds: list(request.infer(feeds, share_inputs=True).values())

    return load_model


BASELINE_ENGINES = {"onnxruntime": import_onnxruntime, "openvino": import_openvino}
