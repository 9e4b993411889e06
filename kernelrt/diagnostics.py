"""The KERNELRT_DEBUG levels and the process-wide counters."""

import enum
import os
import sys

import attrs

DUMP_VARIABLE = "KERNELRT_DUMP"


class DebugLevel(enum.IntEnum):
    """A value of KERNELRT_DEBUG. Each level also prints the output of the lower levels."""

    TIMINGS = 1
    GRAPHS = 2
    IR = 3
    ASSEMBLY = 4


def is_debug_enabled(level: DebugLevel) -> bool:
    setting = os.environ.get("KERNELRT_DEBUG", "")
    return setting.isdecimal() and int(setting) >= level


def print_debug_section(title: str, text: str) -> None:
    print(f"== {title}\n{text}", file=sys.stderr)


@attrs.define
class Stats:
    """Compilation counters since the start of the process."""

    kernels_compiled: int = 0
    """The number of kernels that were generated or read from the disk cache."""
    cache_hits: int = 0
    """The number of `kernels_compiled` that were read from the disk cache."""


COUNTERS = Stats()


def stats() -> Stats:
    """Return a snapshot of the process-wide counters."""
    return attrs.evolve(COUNTERS)


def is_guard_mode_enabled() -> bool:
    return os.environ.get("KERNELRT_GUARD", "") not in ("", "0")
