"""Tests of the example device, installed like a third-party package."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from kernelrt.graph import KernelGraph
from tests.isolated_install import install_package, run_python
from tests.model_builders import normal

PACKAGE = Path(__file__).parents[2] / "examples" / "bfloat_device"

CLIENT_SCRIPT = """
import json, numpy as np, kernelrt
session, feeds = kernelrt.load("model.onnx", ["bfloat:1", "cpu"]), {"x": np.load("x.npy")}
outputs = {name: array.tolist() for name, array in session.run(feeds).items()}
seconds = kernelrt.debug.profile(session, feeds).device_seconds
print(json.dumps([outputs, [(part.device, *part.declined.values()) for part in session.placement], seconds]))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("device")
    return install_package(shutil.copytree(PACKAGE, directory / "source"), directory / "site")


def test_example_device_has_under_100_lines():
    assert sum(len(path.read_bytes().splitlines()) for path in PACKAGE.glob("*.*") if path.is_file()) < 100


def test_example_device_passes_device_suite(site):
    shutil.copy(PACKAGE / "test_bfloat.py", site)
    assert re.search(
        r"^\d\d+ passed in", run_python("-m", "pytest", "-q", "test_bfloat.py", directory=site), re.MULTILINE
    )


def test_example_device_rounds_operands_declines_float64_and_estimates_time(site, rng):
    graph, x, weights = KernelGraph(), normal(rng, 5, 8), normal(rng, 8, 3)
    graph.output("y", graph.op("CastLike", graph.input("x", "float32", ("n", 8)) @ weights, np.float64(0)))
    graph.save(site / "model.onnx")
    np.save(site / "x.npy", x)
    outputs, placement, seconds = json.loads(run_python("-c", CLIENT_SCRIPT, directory=site))
    expected = x.astype(bfloat16).astype(float) @ weights.astype(bfloat16).astype(float)
    np.testing.assert_allclose(outputs["y"], expected, atol=1e-5)
    assert (placement[0], placement[1][:2]) == (["bfloat:1"], ["cpu:0", "bfloat:1: it has no float64"])
    assert 5e-6 < seconds < 5e-5
