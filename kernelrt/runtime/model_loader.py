"""Compiles and loads a session's model. A session that starts from a cached plan imports this only if it must."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from kernelrt.errors import Error
from kernelrt.graph import KernelGraph, TensorSpec
from kernelrt.graph.custom.definition import bind_definitions
from kernelrt.graph.model.kernel_graph import ModelSource
from kernelrt.locks import compile_lock
from kernelrt.plan.serialisation import NotStorableError
from kernelrt.runtime.compilation.plan_export import export_graph, export_plan
from kernelrt.runtime.compilation.program import Program
from kernelrt.runtime.device_api.kernel_runtime import KernelRuntime
from kernelrt.runtime.dump.writer import Dumper
from kernelrt.runtime.execution.runner import RunFunction, Runner
from kernelrt.runtime.partitioning.partitioned_program import PartitionedProgram
from kernelrt.runtime.partitioning.placement import Placement, list_segment_placements
from kernelrt.runtime.partitioning.transfers import get_separate_memory
from kernelrt.runtime.program_cache import CacheEntry, ProgramCache

MAX_CACHE_WRITES = 4
"""The maximum number of writes by one session. Each delays the run that compiled a variant by writing all weights."""


@attrs.frozen(eq=False)
class LoadedModel:
    """A model's programs on their devices."""

    graph: KernelGraph
    """The user's graph, before any device rewrote it."""
    outputs: list[TensorSpec]
    programs: list[Program]
    runner: Runner | None
    """The runner of the only program, or None if runs copy tensors between memories or programs."""
    run: RunFunction
    list_placements: Callable[[], list[Placement]]


def load_model(
    model: ModelSource | KernelGraph,
    devices: Mapping[KernelRuntime, Any],
    settings: Mapping[str, Any],
    cache: ProgramCache | None,
) -> LoadedModel:
    """Load `model` on `devices`, which maps each to its options. `settings` go to `gen_task`."""
    # The graph is private, so that a device's weak reference to it ends with the session.
    graph = copy.copy(model) if isinstance(model, KernelGraph) else KernelGraph.from_onnx(model)
    for device, options in devices.items():
        device.check_options(graph, options)
    if next(iter(devices)).is_plain_host:
        loaded = _load_unpartitioned(bind_definitions(graph), devices, settings, cache)
    else:
        loaded = _load_partitioned(bind_definitions(graph), devices, settings)
    layouts = {name: layout for device in devices for name, layout in device.layouts.items()}
    dumper = Dumper.from_environment(loaded.graph, layouts)
    return attrs.evolve(loaded, run=dumper.wrap_run(loaded.run)) if dumper else loaded


def _load_unpartitioned(
    graph: KernelGraph, devices: Mapping[KernelRuntime, Any], settings: Mapping[str, Any], cache: ProgramCache | None
) -> LoadedModel:
    device, options = next(iter(devices.items()))
    if cache:
        cache.hash_sources(graph.files)
    device.load_task(program := device.gen_task(graph, options, is_checked=True, **settings))
    update_cache = _CacheWriter(cache, program).write if cache else None
    if update_cache and all(variant.next_branch is None for variant in program.list_variants()):
        update_cache()
    runner = Runner(program.context, on_compiled=update_cache)
    return LoadedModel(
        program.graph, program.outputs, [program], runner, runner.run, lambda: list_segment_placements(program)
    )


def _load_partitioned(
    graph: KernelGraph, devices: Mapping[KernelRuntime, Any], settings: Mapping[str, Any]
) -> LoadedModel:
    split = PartitionedProgram(graph, devices, **settings)
    programs, (first, *others) = [partition.program for partition in split.partitions], split.partitions
    runner = None if others or get_separate_memory(first.device) else Runner(first.program.context)
    run = runner.run if runner else split.run
    return LoadedModel(split.graph, split.outputs, programs, runner, run, lambda: split.placement)


@attrs.define(eq=False)
class _CacheWriter:
    cache: ProgramCache
    program: Program
    remaining_writes: int = MAX_CACHE_WRITES

    def write(self) -> None:
        """Write the program's plan. One that cannot be stored, or a full disk, only costs the next process time."""
        with compile_lock, contextlib.suppress(OSError, NotStorableError, RecursionError, Error):
            if self.remaining_writes and self.program.variants_compiled:
                self.remaining_writes -= 1
                graph = self.program.graph
                self.cache.write(CacheEntry(export_plan(self.program), export_graph(graph), graph.files))
