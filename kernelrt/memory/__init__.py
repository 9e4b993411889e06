"""Memory management: the static planner, each device's pool, and addresses in a pool."""

from kernelrt.memory.address import DeviceAddress
from kernelrt.memory.manager import MemoryManager
from kernelrt.memory.planner import Lifetime, MemoryPlan, plan_memory

__all__ = ["DeviceAddress", "Lifetime", "MemoryManager", "MemoryPlan", "plan_memory"]
