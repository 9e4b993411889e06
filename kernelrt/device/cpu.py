"""The CPU device, which is the host's processor."""

import resource

from kernelrt.runtime import KernelRuntime
from kernelrt.thread_pool import get_usable_memory_bytes


class CpuRuntime(KernelRuntime):
    """Runs the kernels without device-specific rewrites, in host memory."""

    @property
    def is_plain_host(self) -> bool:
        """True, except in a subclass, which may add passes or decline nodes."""
        return type(self) is CpuRuntime

    def capacity(self) -> int:
        """Return the pool's size in bytes: the usable memory, or half of `ulimit -v` or `ulimit -d` if that is less."""
        limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        return min([get_usable_memory_bytes(), *(limit // 2 for limit in limits if limit != resource.RLIM_INFINITY)])
