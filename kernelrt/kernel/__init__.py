"""The kernel language, its compiler, and the kernels written in it."""

from kernelrt.kernel.pipeline import create_kernel_passes
from kernelrt.kernel.routine import Kernel, choose_kernel
from kernelrt.kernel.target import Target, get_host_target

__all__ = ["Kernel", "Target", "choose_kernel", "create_kernel_passes", "get_host_target"]
