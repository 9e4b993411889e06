"""Loading and unloading under the limits that a service manager sets."""

import subprocess
import sys

import numpy as np
import psutil
import pytest

import kernelrt
from tests.model_builders import model, node

LOAD = """
import kernelrt
from kernelrt.graph import KernelGraph

graph = KernelGraph()
graph.output("y", graph.input("x", "float32", ("n",)) * 2)
print(kernelrt.load(graph, {device!r}).run({{"x": [1, 2]}})["y"])
"""
PR_SET_MDWE, SKIP_STATUS = 65, 77


def run_script(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


@pytest.mark.parametrize("device", ["cpu", "npu-910"])
def test_load_succeeds_under_a_data_limit(device):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (4 << 30,) * 2)"
    result = run_script(limit + LOAD.format(device=device))
    assert result.stdout == "[2. 4.]\n", result.stderr


def test_load_raises_device_error_if_executable_memory_is_denied():
    deny = f"import ctypes, sys; ctypes.CDLL(None).prctl({PR_SET_MDWE}, 1, 0, 0, 0) and sys.exit({SKIP_STATUS})"
    result = run_script(deny + LOAD.format(device="cpu"))
    if result.returncode == SKIP_STATUS:
        pytest.skip("this kernel has no PR_SET_MDWE")
    assert result.returncode == 1 and "DeviceError: this process may not make memory executable" in result.stderr


def test_dropped_session_returns_its_memory_to_the_system():
    x = np.ones(16 << 20, np.float32)
    nodes = [node("CumSum", "x axis", "sums"), node("MatMul", "sums w", "y")]
    session = kernelrt.load(model(nodes, {"x": x}, "y", {"w": x, "axis": np.int64(0)}))
    session.run({"x": x})
    resident_bytes = psutil.Process().memory_info().rss
    del session
    assert resident_bytes - psutil.Process().memory_info().rss > 1.9 * x.nbytes
