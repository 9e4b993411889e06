#!/usr/bin/env bash
# Builds the wheel, installs it for another Python outside the checkout, and runs the core's tests there with
# warnings as errors. Tests that compare with onnxruntime are skipped, since it is not installed.
#
#     tools/test_wheel.sh BUILD_PYTHON TEST_PYTHON
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT

"$1" -m build --no-isolation --outdir "$work_directory" "$checkout" >"$work_directory/build.log" 2>&1 ||
    { cat "$work_directory/build.log"; exit 1; }
cd "$work_directory"
"$2" -m venv environment
environment/bin/pip install --quiet kernelrt-*.whl cloudpickle psutil pytest pytest-timeout pytest-xdist
cp -r "$checkout"/{benchmarks,docs,tests,pyproject.toml} .
environment/bin/pytest -q -n auto -W error tests/graph tests/compiler tests/memory tests/runtime \
    --ignore tests/graph/operators --ignore tests/runtime/test_collectives.py \
    --ignore tests/runtime/test_external_tensors.py
