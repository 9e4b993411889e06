"""An Ascend-like NPU, simulated: it computes on the host, with the chip's layouts, arithmetic and limits."""

from kernelrt.device.npu.options import NpuOptions
from kernelrt.device.npu.runtime import Npu310, Npu910

__all__ = ["Npu310", "Npu910", "NpuOptions"]
