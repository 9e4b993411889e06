"""Device names, and registering a new kind."""

import pytest

import kernelrt
from kernelrt.device.cpu import CpuRuntime
from kernelrt.runtime import KernelRuntimeManager, register_runtime
from kernelrt.testing.fixtures import build_lookup_graph


def test_register_runtime_adds_kind_and_get_resolves_names(monkeypatch):
    manager = KernelRuntimeManager()
    monkeypatch.setattr(KernelRuntimeManager, "instance", lambda: manager)

    @register_runtime("cpx")
    class Tiny(CpuRuntime):
        count = 2

        def capacity(self):
            return 1 << 16

    assert manager.get("CPU:0") is manager.get("auto") is manager.get("cpu", device_id=0)
    assert isinstance(manager.get("cpx:1"), Tiny)
    for name, message in [("tpu", "unknown"), ("cp", "ambiguous"), ("cpx:2", "absent"), ("cpu:x", "number")]:
        with pytest.raises(kernelrt.DeviceError, match=message):
            manager.get(name)
    with pytest.raises(kernelrt.OutOfMemoryError, match="cpx:0 has no memory for a weight"):
        kernelrt.load(build_lookup_graph(), device="cpx")
