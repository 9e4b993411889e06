"""Every public name has a docstring: the names that users import, and the members of the classes among them."""

import functools
import importlib
import inspect
from pathlib import Path

import pytest

import kernelrt

PACKAGE = Path(kernelrt.__file__).parent
INTERNAL = {
    "kernelrt.disk_cache",
    "kernelrt.dtypes",
    "kernelrt.locks",
    "kernelrt.cli",
    "kernelrt.diagnostics",
    "kernelrt.atomic_write",
    "kernelrt.kernel",
    "kernelrt.native",
    "kernelrt.thread_pool",
}
MODULES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for pattern in ("[a-z]*.py", "__init__.py", "*/__init__.py", "device/*/__init__.py")
    for path in sorted(PACKAGE.glob(pattern))
]


def is_defined_in_kernelrt(item):
    return getattr(item, "__module__", "").startswith("kernelrt")


def iterate_public_items(module):
    defined = [name for name, item in vars(module).items() if getattr(item, "__module__", None) == module.__name__]
    for name in getattr(module, "__all__", [name for name in defined if not name.startswith("_")]):
        if callable(item := getattr(module, name)) and is_defined_in_kernelrt(item):
            yield name, item
            for member in dir(item) if inspect.isclass(item) else ():
                attribute = inspect.getattr_static(item, member, None)
                is_code = inspect.isroutine(attribute) or isinstance(attribute, property | functools.cached_property)
                owner = next((base for base in item.__mro__ if member in vars(base)), None)
                if is_code and is_defined_in_kernelrt(owner) and not member.startswith(("_", "test_")):
                    yield f"{name}.{member}", getattr(item, member)


def is_documented(item):
    """Return whether `item` has a docstring. A method may inherit one, but a class needs its own."""
    return bool(item.__doc__ if inspect.isclass(item) else inspect.getdoc(item))


@pytest.mark.parametrize("name", [name for name in MODULES if name not in INTERNAL])
def test_every_public_name_has_a_docstring(name):
    module = importlib.import_module(name)
    assert module.__doc__
    assert [label for label, item in iterate_public_items(module) if not is_documented(item)] == []
