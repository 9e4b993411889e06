"""Installs kernelrt.onnxruntime in a worker process that inherited `sys.path`, when it imports `onnxruntime`."""

import sys

from kernelrt.onnxruntime import install

# The import statement returns whatever `sys.modules` holds after this module has run.
del sys.modules[__name__]
install()
