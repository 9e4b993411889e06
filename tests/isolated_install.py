"""Installs a package into its own directory, and runs Python with it, outside the checkout."""

import os
import subprocess
import sys


def run_python(*arguments, directory):
    """Run Python with `arguments` in `directory`, which comes first on its path, and return its stdout."""
    path = os.pathsep.join([str(directory), *filter(None, [os.environ.get("PYTHONPATH")])])
    settings = {"cwd": directory, "env": os.environ | {"PYTHONPATH": path}, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, *map(str, arguments)], **settings)
    assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]
    return result.stdout


def install_package(package, directory):
    """Install `package` into `directory` offline, since its build and runtime dependencies are already installed."""
    directory.mkdir()
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir"
    run_python("-m", "pip", "install", *offline, "--target", directory, package, directory=directory)
    return directory
