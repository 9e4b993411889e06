"""The processor that code is generated for. Kernels take their vector width, register count and cache size from it."""

import functools
import os
from pathlib import Path

import attrs
import llvmlite.binding as llvm
import numpy as np

from kernelrt.errors import DeviceError

DEFAULT_L2_BYTES = 512 << 10
"""The L2 size to assume if the system does not report one. It is small enough for any recent core."""


@attrs.frozen
class Target:
    name: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    register_count: int
    """The number of vector registers."""
    l2_bytes: int = DEFAULT_L2_BYTES

    def count_lanes(self, dtype: np.dtype) -> int:
        return self.vector_bytes // dtype.itemsize

    def has_feature(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
"""The triples on every system, since the linker reads only ELF."""

TARGETS = {
    target.name: target
    for target in [
        Target("avx512", X86, "x86-64-v4", "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx2,+fma,+f16c", 64, 32),
        Target("avx2", X86, "x86-64-v3", "+avx2,+fma,+f16c", 32, 16),
        Target("sse", X86, "x86-64-v2", "+sse4.2", 16, 16),
        Target("neon", ARM, "generic", "+neon,+reserve-x18", 16, 32),
    ]
}
"""The baseline target of each instruction set, fastest first."""


def get_host_target() -> Target:
    """Return the host's target, or the baseline target that KERNELRT_TARGET names."""
    return _resolve_host_target(os.environ.get("KERNELRT_TARGET", "").lower() or "native")


@functools.cache
def _resolve_host_target(name: str) -> Target:
    triple = llvm.get_process_triple()
    if triple.startswith("x86_64"):
        features = llvm.get_host_cpu_features()
        supported = [t for t in TARGETS.values() if all(features.get(f[1:]) for f in t.features.split(","))]
        native = features.flatten()
    else:
        supported = [TARGETS["neon"]] if triple.startswith(("aarch64", "arm64")) else []
        native = TARGETS["neon"].features  # macOS reserves the register x18.
    if not supported:
        raise DeviceError(f"kernelrt needs x86-64 with SSE4.2, or AArch64; this machine is {triple}")
    if name == "native":
        return attrs.evolve(supported[0], cpu=llvm.get_host_cpu_name(), features=native, l2_bytes=_read_l2_bytes())
    if TARGETS.get(name) not in supported:
        choices = ", ".join(["native", *(target.name for target in supported)])
        raise DeviceError(f"KERNELRT_TARGET is {name!r}, but this machine runs only {choices}")
    return attrs.evolve(TARGETS[name], l2_bytes=_read_l2_bytes())


def _read_l2_bytes() -> int:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text(encoding="ascii")
        return int(size.strip().removesuffix("K")) << 10
    except OSError, ValueError:
        return DEFAULT_L2_BYTES
