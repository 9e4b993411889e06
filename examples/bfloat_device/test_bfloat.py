import pytest

from kernelrt.testing import DeviceSuite


class TestBfloat(DeviceSuite):
    @pytest.fixture
    def device(self):
        return "bfloat"
