"""kernelrt.testing, over every registered device."""

import pytest

from kernelrt.runtime import KernelRuntimeManager
from kernelrt.testing import DeviceSuite


class TestEveryDevice(DeviceSuite):
    @pytest.fixture(params=KernelRuntimeManager.instance().list_kinds())
    def device(self, request):
        return request.param
