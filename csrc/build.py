"""Describes the `kernelrt._core` extension to cffi, which setup.py points here."""

from pathlib import Path

from cffi import FFI

SOURCES = Path("csrc")
header = (SOURCES / "kernelrt.h").read_text(encoding="utf-8")

ffi = FFI()
ffi.cdef("\n".join(line for line in header.splitlines() if not line.startswith("#")))
ffi.set_source(
    "kernelrt._core",
    '#include "kernelrt.h"',
    sources=sorted(map(str, SOURCES.glob("*.c"))),
    depends=sorted(map(str, SOURCES.glob("*.h"))),
    include_dirs=[str(SOURCES)],
    extra_compile_args=["-std=c11", "-O2", "-pthread"],
    extra_link_args=["-pthread"],
)
