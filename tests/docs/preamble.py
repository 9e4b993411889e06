"""The names that a page may use without defining them. It is copied into the page's working directory."""

import multiprocessing
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np

import kernelrt

__all__ = ["_run_command", "_save_file", "feeds", "kernelrt", "model", "np", "session", "x"]

model = "model.onnx"
x = np.load("x.npy")
feeds = {"x": x}
session = kernelrt.load(model)


def _save_file(name, text):
    Path(name).write_text(text, encoding="utf-8")


def _run_kernelrt(command):
    sys.argv = shlex.split(command.replace("\\\n", ""), comments=True)
    runpy.run_module("kernelrt", run_name="__main__")


def _run_command(command, expected_status):
    # This command needs no shell, and a fork avoids importing everything again.
    if re.fullmatch(r"kernelrt [^<>|&;$*`]*", command):
        child = multiprocessing.get_context("fork").Process(target=_run_kernelrt, args=[command])
        child.start()
        child.join()
        status = child.exitcode
    else:
        status = subprocess.run(["bash", "-o", "pipefail", "-c", command]).returncode
    assert status == expected_status, f"`{command}` exited with {status}"
