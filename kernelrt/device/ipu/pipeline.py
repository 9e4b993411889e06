"""Shards loaded on their chips, and the order in which micro-batches pass through them."""

import collections
import copy
import gc
import itertools
import secrets
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from kernelrt.device.ipu import chips
from kernelrt.device.ipu.micro_batching import Arrays
from kernelrt.device.ipu.runtime import IpuOptions, IpuRuntime
from kernelrt.device.ipu.strategy import IpuStrategy
from kernelrt.errors import DeviceError, InputError, OutOfMemoryError
from kernelrt.graph import KernelGraph
from kernelrt.memory import DeviceAddress
from kernelrt.runtime import KernelRuntimeManager, Program
from kernelrt.runtime.streams.stream import Event

LIGHTLY_USED_BYTES = chips.CHIP_BYTES // 16
"""A chip on which sessions have allocated more than this is attached only if no other is free."""


@attrs.frozen(eq=False)
class Phase:
    """One program of a shard. A micro-batch reaches it `tick` ticks after it enters the pipeline."""

    shard: int
    graph: KernelGraph
    tick: int


class Chip:
    """An attached chip. It runs one shard of one replica on a private stream."""

    def __init__(self, device: IpuRuntime, seed: int) -> None:
        self.device, self.stream, self.seed = device, device.stream(), seed
        self.programs: dict[Phase, Program] = {}
        self.state: dict[str, DeviceAddress] = {}
        """The inputs that remain on the chip between runs."""

    def enqueue_phase(self, phase: Phase, tensors: Mapping[str, Any], batch_index: int) -> dict[str, Any]:
        """Enqueue `phase` on `tensors`, and return its results.

        Equal `batch_index` values give equal random numbers.
        """
        graph, program = phase.graph, self.programs[phase]
        feeds = {x.name: self.state.get(x.name) or self._receive_tensor(tensors[x.name]) for x in graph.inputs}
        out = {x.name: self.state[graph.updates[x.name]] for x in graph.outputs if x.name in graph.updates}
        program.reseed(self.seed, batch_index)
        results = self.device.run_task(program, feeds, self.stream, out)
        return {name: result for name, result in results.items() if name not in out}

    def _receive_tensor(self, tensor: Any) -> Any:
        """Simulate a transfer from another chip by waiting for `tensor`. Results are immutable, so it is not copied."""
        if not isinstance(tensor, DeviceAddress) or tensor.memory is self.device.memory:
            return tensor
        assert isinstance(tensor.ready_event, Event)
        self.stream.wait(tensor.ready_event)
        return DeviceAddress(self.device.memory, tensor.storage, tensor.ready_event)


_attached_chips: weakref.WeakValueDictionary[str, Chip] = weakref.WeakValueDictionary()
_attach_lock = threading.Lock()


def get_ipu_runtime(strategy: IpuStrategy) -> IpuRuntime:
    if ":" in str(strategy.device):
        raise InputError(
            f"device must be a kind without an index, not {strategy.device!r}; the back end selects free chips"
        )
    if not isinstance(device := KernelRuntimeManager.instance().get(strategy.device), IpuRuntime):
        raise InputError(f"device must be a kind of IPU, not {strategy.device!r}")
    return device


def _find_free_devices(strategy: IpuStrategy) -> list[IpuRuntime]:
    kind, lightly_used, heavily_used = get_ipu_runtime(strategy).kind, list[IpuRuntime](), list[IpuRuntime]()
    for index in range(IpuRuntime.count):
        if f"{kind}:{index}" not in _attached_chips and len(lightly_used) < strategy.num_ipus:
            device = KernelRuntimeManager.instance().get(kind, index)
            assert isinstance(device, IpuRuntime)
            (heavily_used if chips.CHIP_BYTES - device.memory_info()[0] > LIGHTLY_USED_BYTES else lightly_used).append(
                device
            )
    return (lightly_used + heavily_used)[: strategy.num_ipus]


def _attach_chips(strategy: IpuStrategy) -> list[Chip]:
    seed = secrets.randbits(64) if strategy.seed is None else strategy.seed
    with _attach_lock:
        if len(devices := _find_free_devices(strategy)) < strategy.num_ipus:
            # An unreachable back end may still own chips through a reference cycle.
            gc.collect()
            devices = _find_free_devices(strategy)
        if len(devices) < strategy.num_ipus:
            raise DeviceError(
                f"num_ipus is {strategy.num_ipus}, but only {len(devices)} chips are free; detach another back end"
            )
        attached = [Chip(device, seed + index) for index, device in enumerate(devices)]
        _attached_chips.update({chip.device.name: chip for chip in attached})
    return attached


class Pipeline:
    """The chips of one back end. No other back end can attach them until the pipeline is closed."""

    def __init__(self, strategy: IpuStrategy) -> None:
        self.strategy, self.chips = strategy, _attach_chips(strategy)

    def get_shard_chips(self, shard: int) -> list[Chip]:
        """Return the chip that runs `shard` in each replica."""
        return self.chips[shard :: self.strategy.shard_count]

    def load_phase(self, phase: Phase) -> None:
        options, shard_count = IpuOptions(enable_fp16=self.strategy.enable_fp16), self.strategy.shard_count
        for chip in self.get_shard_chips(phase.shard):
            try:
                # The device caches a program for as long as its graph lives, so it gets a temporary copy.
                chip.programs[phase] = chip.device.gen_task(copy.copy(phase.graph), options, is_checked=True)
                chip.device.load_task(chip.programs[phase])
            except OutOfMemoryError as error:
                prefix = f"in shard {phase.shard} of {shard_count}, " if shard_count > 1 else ""
                raise OutOfMemoryError(f"{prefix}{error}") from None

    def run(
        self, phases: Sequence[Phase], batches: Sequence[Arrays], fetch: Sequence[str], first_index: int
    ) -> list[Arrays]:
        """Run `batches`, indexed from `first_index`, through `phases`, and return the tensors in `fetch` for each.

        Micro-batches go to the replicas round-robin. The host enqueues one tick ahead of what it waits for, so the
        chips stay busy and few tensors are in flight.
        """
        replica_count, is_pipelined = self.strategy.replicas, self.strategy.pipelining
        interval = 1 if is_pipelined else phases[-1].tick + 1
        ticks = collections.defaultdict(list)
        for index, phase in itertools.product(range(len(batches)), phases):
            ticks[index // replica_count * interval + phase.tick].append((index, phase))
        live_names, required = {}, set(fetch)
        for phase in reversed(phases):
            live_names[phase], required = required, required | {spec.name for spec in phase.graph.inputs}
        tensors: list[dict[str, Any]] = [dict(batch) for batch in batches]
        pending: collections.deque[tuple[int, int, Event]] = collections.deque()

        def collect_results(last_tick: float) -> None:
            while pending and pending[0][0] <= last_tick:
                _, index, event = pending.popleft()
                event.synchronize()
                tensors[index] = {name: tensors[index][name].to_host() for name in fetch}

        try:
            for tick in sorted(ticks):
                for index, phase in ticks[tick]:
                    chip = self.get_shard_chips(phase.shard)[index % replica_count]
                    tensors[index] |= chip.enqueue_phase(phase, tensors[index], first_index + index)
                    tensors[index] = {
                        name: tensor for name, tensor in tensors[index].items() if name in live_names[phase]
                    }
                    if phase is phases[-1]:
                        pending.append((tick, index, chip.stream.record()))
                collect_results(tick - is_pipelined)
            collect_results(float("inf"))
            self.synchronize()
        except BaseException:
            # The traceback would otherwise keep these tensors allocated on the chips.
            tensors.clear()
            self._drain_streams()
            raise
        return tensors

    def synchronize(self) -> None:
        for chip in self.chips:
            chip.stream.synchronize()

    def _drain_streams(self) -> None:
        for chip in self.chips:
            chip.stream.drain()

    def close(self) -> None:
        self._drain_streams()
        while self.chips:
            chip = self.chips.pop()
            chip.programs.clear()
            chip.state.clear()
            del _attached_chips[chip.device.name]
            if chip.device.is_initialised:
                chip.device.memory.trim()
