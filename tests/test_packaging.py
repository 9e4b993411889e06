"""The wheel is built from the sdist, so a file that the sdist lacks fails this test."""

import shutil
import zipfile
from pathlib import Path

from tests.isolated_install import install_package, run_python

ROOT = Path(__file__).parents[1]
IGNORE_BUILD_OUTPUTS = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "*.so", "build", "dist", "zoo")

CLIENT_SCRIPT = """
import kernelrt, kernelrt._core
from kernelrt.graph import KernelGraph

graph = KernelGraph()
graph.output("y", graph.input("x", "float32", ("n",)) * 2)
graph.save("model.onnx")
for device in "cpu", "npu":
    print(kernelrt.load("model.onnx", device).run({"x": [1, 2]})["y"])
print(kernelrt._core.__file__)
"""


def test_wheel_contains_every_file_and_runs_outside_checkout(tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=IGNORE_BUILD_OUTPUTS)
    expected = {str(path.relative_to(source)) for path in source.glob("kernelrt/**/*") if path.is_file()}
    run_python("-m", "build", "--no-isolation", "--outdir", tmp_path, source, directory=tmp_path)
    (wheel,) = tmp_path.glob("kernelrt-*-cp314-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        actual = {name for name in archive.namelist() if not name.startswith("kernelrt-")}
    assert actual == expected | {"kernelrt/py.typed", "kernelrt/_core.abi3.so"}

    site = install_package(wheel, tmp_path / "site")
    assert run_python("-c", CLIENT_SCRIPT, directory=site).splitlines() == [
        "[2. 4.]",
        "[2. 4.]",
        str(site / "kernelrt/_core.abi3.so"),
    ]
    assert "npu-310" in run_python(site / "bin/kernelrt", "devices", directory=site)
