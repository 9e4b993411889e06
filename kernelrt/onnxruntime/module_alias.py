"""Redirects `import onnxruntime` to this package."""

import functools
import importlib.util
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

PACKAGE_NAME = "onnxruntime"
CAPI_NAME = f"{PACKAGE_NAME}.capi"

REDIRECT_DIRECTORY = str(Path(__file__).with_name("redirect"))
"""Contains a module named `onnxruntime` that calls `install`, and the version that `importlib.metadata` reports.

Spawned and forkserver workers inherit `sys.path`, and no imported modules, so this entry redirects them too.
"""


def install() -> None:
    """Make `import onnxruntime` load this package, in this process and its workers. Call it before that import."""
    package = sys.modules[__name__.rpartition(".")[0]]
    if sys.modules.get(PACKAGE_NAME) not in (None, package):
        warnings.warn(
            f"{PACKAGE_NAME} was imported before install(); the modules that imported it still use it", stacklevel=2
        )
        for name in [name for name in sys.modules if name.startswith(f"{PACKAGE_NAME}.")]:
            del sys.modules[name]
    sys.modules[PACKAGE_NAME], sys.modules[CAPI_NAME] = package, package.capi
    if REDIRECT_DIRECTORY not in sys.path:
        # Scripts read sys.path[0] as their own directory, so the entry is inserted as late as possible.
        indices = (index for index, entry in enumerate(sys.path) if _find_package_directory([entry]))
        sys.path.insert(next(indices, len(sys.path)), REDIRECT_DIRECTORY)
    if ToolFinder not in sys.meta_path:
        sys.meta_path.append(ToolFinder)


def _find_package_directory(search_path: Sequence[str]) -> Path | None:
    """Return the directory of the real package, if `search_path` has it."""
    spec = PathFinder.find_spec(PACKAGE_NAME, [entry for entry in search_path if entry != REDIRECT_DIRECTORY])
    return Path(spec.origin).parent if spec and spec.origin else None


class ToolFinder:
    """Finds the submodules that this package lacks, such as `onnxruntime.quantization`, in the real package."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        parent = name.rpartition(".")[0]
        if parent not in (PACKAGE_NAME, CAPI_NAME) or (directory := _find_package_directory(sys.path)) is None:
            return None
        return PathFinder.find_spec(name, [str(directory.joinpath(*parent.split(".")[1:]))])


def import_tool(name: str) -> ModuleType:
    """Import the real package's submodule `name`, or raise AttributeError.

    This is the package's `__getattr__`. `from onnxruntime import quantization` needs it, because that statement looks
    for a submodule of the package's `__name__`, which is not "onnxruntime".
    """
    if ToolFinder in sys.meta_path and not name.startswith("_") and ToolFinder.find_spec(f"{PACKAGE_NAME}.{name}"):
        return importlib.import_module(f"{PACKAGE_NAME}.{name}")
    raise AttributeError(f"module 'kernelrt.onnxruntime' has no attribute {name!r}")


def get_native_function(name: str) -> object:
    """Return the function `name` of the real extension module, which the real package's weight quantisers call.

    This is the `__getattr__` of the modules in `capi`, so it raises AttributeError for any other name.
    """
    if name.startswith("quantize_") and (extension := _load_extension_module()):
        return getattr(extension, name)
    raise AttributeError(f"module 'kernelrt.onnxruntime.capi' has no attribute {name!r}")


@functools.cache
def _load_extension_module() -> ModuleType | None:
    spec = ToolFinder.find_spec(f"{CAPI_NAME}.onnxruntime_pybind11_state")
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
