"""Worker thread pools, and the CPU and memory limits of the process's container.

Programs that request the same thread count share one pool.
"""

import contextlib
import itertools
import math
import os
import weakref
from numbers import Integral
from pathlib import Path

from kernelrt.errors import InputError
from kernelrt.limits import MAX_THREADS
from kernelrt.native import attach_destructor, lib

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


class ThreadPool:
    """A pool of worker threads, which exit when the last program that uses the pool is garbage collected."""

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self.handle = attach_destructor(
            lib.krt_thread_pool_create(thread_count), lib.krt_thread_pool_destroy, "worker threads"
        )


_thread_pools: weakref.WeakValueDictionary[int, ThreadPool] = weakref.WeakValueDictionary()


def get_thread_pool(threads: int | None) -> ThreadPool:
    if threads is None:
        threads = count_usable_cores()
    if not isinstance(threads, int | Integral) or not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be an integer from 1 to {MAX_THREADS}, not {threads!r}")
    return _thread_pools.get(threads) or _thread_pools.setdefault(threads, ThreadPool(int(threads)))


def _find_cgroups(root: Path, controller: str) -> list[Path]:
    """Return the directories of the process's cgroups for `controller` and of their ancestors, in versions 1 and 2."""
    directories = [root, root / controller]
    with contextlib.suppress(OSError):
        for line in os.fsdecode(CGROUP_MEMBERSHIP_FILE.read_bytes()).splitlines():
            _, controllers, name = line.split(":", 2)
            if (not controllers or controller in controllers.split(",")) and ".." not in Path(name).parts:
                hierarchy, group = root / controller if controllers else root, Path(name.lstrip("/"))
                directories += [hierarchy / ancestor for ancestor in (group, *group.parents)]
    return directories


def count_usable_cores(cgroup: Path = CGROUP_ROOT) -> int:
    """Return the number of cores that this process may run on, within its container's CPU quota."""
    cores = os.process_cpu_count() or 1
    versions = ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    for group, names in itertools.product(_find_cgroups(cgroup, "cpu"), versions):
        with contextlib.suppress(OSError, ValueError):  # This cgroup version is absent, or the quota is "max".
            quota, period = map(int, " ".join((group / name).read_text(encoding="ascii") for name in names).split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return min(cores, MAX_THREADS)


def get_usable_memory_bytes(cgroup: Path = CGROUP_ROOT) -> int:
    """Return the host's memory in bytes, capped at the container's limit, above which the process would be killed."""
    nbytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for group, name in itertools.product(_find_cgroups(cgroup, "memory"), ["memory.max", "memory.limit_in_bytes"]):
        with contextlib.suppress(OSError, ValueError):
            nbytes = min(nbytes, int((group / name).read_text(encoding="ascii")))
    return nbytes
