"""The conformance suite for devices. It needs pytest."""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{part}" for part in ("lifecycle", "memory", "numerics", "streams")))

from kernelrt.testing.lifecycle import LifeCycleTests  # noqa: E402
from kernelrt.testing.memory import MemoryTests  # noqa: E402
from kernelrt.testing.numerics import NumericTests  # noqa: E402
from kernelrt.testing.streams import OrderingTests  # noqa: E402


class DeviceSuite(LifeCycleTests, MemoryTests, OrderingTests, NumericTests):
    """The conformance tests.

    Subclass it under a name that pytest collects, with a `device` fixture of a device name.
    """


__all__ = ["DeviceSuite"]
