"""Shared fixtures of the suite: a private runtime, and graphs whose results are exact even in float16."""

from collections.abc import Iterator

import numpy as np
import pytest

from kernelrt.graph import KernelGraph
from kernelrt.runtime import KernelRuntime, KernelRuntimeManager
from kernelrt.runtime.compilation.program import Program

TABLE_SIZE = 300
TABLE = np.random.default_rng(1).integers(-1, 2, (TABLE_SIZE, TABLE_SIZE)).astype(np.float32)


class DeviceTestBase:
    @pytest.fixture
    def runtime(self, device: str) -> Iterator[KernelRuntime]:
        """A new runtime of the device under test, which nothing else uses."""
        shared = KernelRuntimeManager.instance().get(device)
        private = type(shared)(shared.kind, shared.device_id)
        private.init()
        yield private
        private.release()


def build_lookup_graph() -> KernelGraph:
    """Build `TABLE[rows] @ TABLE`, which fails for a row index that is out of range."""
    graph = KernelGraph()
    graph.output("y", graph.op("Gather", TABLE, graph.input("rows", "i8", ("n",))) @ TABLE)
    return graph


def build_doubling_graph() -> KernelGraph:
    graph = KernelGraph()
    graph.output("y", graph.input("x", "f4", ("n", TABLE_SIZE)) * 2)
    return graph


def load_program(runtime: KernelRuntime, graph: KernelGraph) -> Program:
    runtime.load_task(program := runtime.gen_task(graph))
    return program
