"""The one thing that pyproject.toml cannot declare: the cffi extension, built for the stable ABI."""

from setuptools import setup

setup(cffi_modules=["csrc/build.py:ffi"], options={"bdist_wheel": {"py_limited_api": "cp314"}})
