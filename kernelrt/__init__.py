"""kernelrt compiles an ONNX model to machine code, plans its memory, and runs it from a small C core.

>>> session = kernelrt.load("model.onnx")
>>> outputs = session.run({"x": x})
"""

import importlib
import sys
from pathlib import Path

import lazy_loader

# __init__.pyi lists the public names. Each is imported at its first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Import the runtime now, so that an application's first request does not pay for it. Only the CLI defers the import.
if Path("".join(sys.argv[:1])).name not in ("kernelrt", "-m"):
    importlib.import_module("kernelrt.runtime.session")
