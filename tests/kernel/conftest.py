import pytest

import kernelrt
from kernelrt.kernel import get_host_target


@pytest.fixture(autouse=True, params=["native", "avx2", "sse"])
def target(request, monkeypatch, guarded):
    """Run every kernel test with guard pages, once for each instruction set that the host supports."""
    if request.param == get_host_target().name:
        pytest.skip("the native target covers this instruction set")
    monkeypatch.setenv("KERNELRT_TARGET", request.param)
    try:
        return get_host_target()
    except kernelrt.DeviceError as error:
        pytest.skip(str(error))
