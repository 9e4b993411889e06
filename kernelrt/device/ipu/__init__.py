"""A simulated IPU-like device. It computes on the host, and enforces the memory limits of the chip's tiles."""

from kernelrt.device.ipu.backend import IpuBackend
from kernelrt.device.ipu.runtime import IpuBow, IpuGc200, IpuOptions
from kernelrt.device.ipu.strategy import IpuStrategy

__all__ = ["IpuBackend", "IpuBow", "IpuGc200", "IpuOptions", "IpuStrategy"]
