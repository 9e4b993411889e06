"""Unmodified packages and programs, with kernelrt in ONNX Runtime's place."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from skl2onnx import to_onnx
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

import kernelrt.onnxruntime
from tests.model_builders import model, node, normal

ROOT = Path(__file__).parents[2]


def run_python(*arguments):
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "benchmarks")))
    process = subprocess.run([sys.executable, *arguments], env=os.environ | {"PYTHONPATH": paths}, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    return process.stdout


def test_magika_classifies_files_and_second_start_uses_only_cached_kernels():
    output = run_python("-m", "kernelrt.onnxruntime", ROOT / "benchmarks" / "client_jobs.py", "magika")
    assert json.loads(output) == ["python", "json", "csv"]
    second_program = """
import client_jobs, kernelrt.onnxruntime
kernelrt.onnxruntime.install()
assert client_jobs.magika() == ["python", "json", "csv"]
assert kernelrt.stats().cache_hits == kernelrt.stats().kernels_compiled > 0
"""
    run_python("-c", second_program)


def test_install_redirects_import_find_spec_and_metadata():
    program = """
import importlib.metadata, importlib.util, warnings
import onnxruntime as real, kernelrt.onnxruntime as replacement
with warnings.catch_warnings(record=True) as caught:
    replacement.install()
    replacement.install()
assert ["imported before" in str(warning.message) for warning in caught] == [True]

import onnxruntime
from onnxruntime.capi._pybind_state import get_available_providers
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
assert onnxruntime is replacement and InferenceSession is replacement.InferenceSession is not real.InferenceSession
assert importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("onnxruntime.absent") is None
assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
try:
    InferenceSession("absent.onnx", providers=get_available_providers())
except NoSuchFile as error:
    print(error)
"""
    assert run_python("-c", program) == b"absent.onnx does not exist\n"


@pytest.mark.parametrize("estimator", [LogisticRegression(max_iter=500), RandomForestClassifier(5, random_state=0)])
def test_scikit_learn_classifier_matches_estimator_labels_and_probabilities(estimator):
    iris = load_iris()
    x, labels = iris.data.astype(np.float32), iris.target_names[iris.target]
    data = to_onnx(estimator.fit(x, labels), x[:1]).SerializeToString()
    session, reference = (ort.InferenceSession(data) for ort in (kernelrt.onnxruntime, onnxruntime))
    assert [*map(str, session.get_inputs() + session.get_outputs())] == [
        *map(str, reference.get_inputs() + reference.get_outputs())
    ]
    predicted, probabilities = session.run(None, {"X": x})
    assert predicted.tolist() == estimator.predict(x).tolist()
    expected = [dict(zip(estimator.classes_, row, strict=True)) for row in estimator.predict_proba(x)]
    assert probabilities == [pytest.approx(row, abs=1e-5) for row in expected]


@pytest.mark.parametrize("calls_install", [False, True])
def test_workers_of_every_start_method_use_kernelrt(tmp_path, calls_install):
    (tmp_path / "app.py").write_text(f"""
import importlib.metadata, multiprocessing, sys
if __name__ == "__main__" and {calls_install}:
    import kernelrt.onnxruntime
    kernelrt.onnxruntime.install()
from onnxruntime import InferenceSession

def get_module_name():
    return InferenceSession.__module__

if __name__ == "__main__":
    assert sys.path[0] == {str(tmp_path)!r}
    for method in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply(get_module_name))
""")
    output = run_python(*([] if calls_install else ["-m", "kernelrt.onnxruntime"]), tmp_path / "app.py")
    assert output.split() == [b"kernelrt.onnxruntime.session"] * 3


def test_real_quantisation_tools_give_the_same_model(rng, tmp_path):
    proto = model([node("MatMul", "x w", "y")], {"x": ("f4", [2, 32])}, "y", {"w": normal(rng, 32, 8)})
    onnx.save(onnx.shape_inference.infer_shapes(proto), tmp_path / "m.onnx")
    (tmp_path / "app.py").write_text("""
import sys, numpy as np, onnx
from onnxruntime import quantization
from onnxruntime.capi._pybind_state import quantize_matmul_4bits
from onnxruntime.transformers.io_binding_helper import TypeHelper

class Reader(quantization.CalibrationDataReader):
    batches = iter([{"x": np.eye(2, 32, dtype=np.float32)}])
    def get_next(self):
        return next(self.batches, None)

quantization.quantize_static(sys.argv[1], sys.argv[2], Reader())
print(sorted((x.name, onnx.numpy_helper.to_array(x).tolist()) for x in onnx.load(sys.argv[2]).graph.initializer))
packed, scales, zero_points = np.zeros((1, 1, 8), "u1"), np.zeros(1, "f4"), np.zeros(1, "u1")
quantize_matmul_4bits(packed, np.arange(16, dtype="f4")[:, None], scales, zero_points, 16, 1, 16, False)
print(packed, scales, TypeHelper.ort_type_to_numpy_type("tensor(float)"))
""")
    arguments = tmp_path / "app.py", tmp_path / "m.onnx", tmp_path / "quantised.onnx"
    assert run_python("-m", "kernelrt.onnxruntime", *arguments) == run_python(*arguments)
