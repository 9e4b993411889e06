import json
import shlex

import onnx
import pytest
from click.testing import CliRunner

from kernelrt.cli import main
from tests.docs import fixtures


class Shell:
    def __call__(self, command, status=0):
        result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def run_json(self, command, status=0):
        def reject_constant(constant):
            raise ValueError(f"{constant} is not JSON")

        return json.loads(self(f"{command} --json", status).stdout, parse_constant=reject_constant)

    def run_failing(self, command):
        result = self(command, status=2)
        (line,) = (line for line in result.stderr.splitlines() if not line.startswith("generated inputs"))
        assert line.startswith("error: ") and "bug in kernelrt" not in line and not result.stdout
        return line

    def save_model(self, model, name="other.onnx"):
        onnx.save(model, name)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """A runner of `kernelrt ...` commands, in a directory with the documentation's model.onnx, x.npy and inputs.npz."""
    fixtures.write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KERNELRT_DEBUG", raising=False)
    return Shell()
