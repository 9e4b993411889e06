"""The benchmark scripts, from building a model to the table and the chart."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def run_script(name, *args):
    return subprocess.run([sys.executable, BENCHMARKS / name, *args], capture_output=True, text=True, check=False)


def test_race_script_writes_reports_and_fails_below_target(tmp_path):
    assert run_script("operators.py", tmp_path, "add_row").returncode == 0
    svg_path, json_path = tmp_path / "chart.svg", tmp_path / "results.json"
    options = ["--engines=kernelrt,onnxruntime", "--rounds=1", "--at-least=1e9", "--markdown"]
    process = run_script("race.py", tmp_path, "add_row/small", *options, "--svg", svg_path, "--json", json_path)

    assert (process.returncode, process.stderr) == (1, "")
    assert "| add_row/small |" in process.stdout
    assert process.stdout.endswith("1 of 1 short add_row/small\n")
    (result,) = json.loads(json_path.read_text())
    assert result["timings"]["kernelrt"]["error"] == 0
    assert f"{result['speedup']:.2f}×" in [element.text for element in ElementTree.parse(svg_path).iter()]


def test_baseline_engine_process_does_not_import_kernelrt():
    program = "import sys, race; race.ENGINES['onnxruntime'](); print('kernelrt' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=BENCHMARKS, text=True) == "False\n"
