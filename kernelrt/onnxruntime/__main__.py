"""Runs an unmodified program, with `import onnxruntime` redirected to kernelrt.onnxruntime."""

import runpy
import sys
from pathlib import Path

from kernelrt.onnxruntime import install

match sys.argv[1:]:
    case ["-m", module, *_]:
        install()
        del sys.argv[:2]
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    case [script, *_] if Path(script).exists():
        del sys.argv[0]
        sys.path.insert(0, str(Path(script).resolve().parent))
        install()
        runpy.run_path(script, run_name="__main__")
    case [script, *_] if not script.startswith("-"):
        sys.exit(f"{script!r} does not exist")
    case _:
        sys.exit("usage: python -m kernelrt.onnxruntime (SCRIPT | -m MODULE) [ARGUMENT ...]")
