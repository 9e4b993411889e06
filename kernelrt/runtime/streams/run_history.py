"""A program's runs on streams: a runner for each stream, and the latest run, which `dump_data` repeats."""

import itertools
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernelrt.errors import DeviceError
from kernelrt.graph import KernelGraph
from kernelrt.memory import DeviceAddress
from kernelrt.runtime.compilation.variants import ProgramContext
from kernelrt.runtime.dump.file_format import Dump, DumpDirectory
from kernelrt.runtime.dump.settings import DumpSettings
from kernelrt.runtime.dump.writer import Dumper, Layouts
from kernelrt.runtime.execution.launch import Queue
from kernelrt.runtime.execution.rng_state import record_rng_states, replay_rng_states
from kernelrt.runtime.execution.runner import RunFunction, Runner
from kernelrt.runtime.streams.stream import Stream


class RunRecord(NamedTuple):
    """The state that is needed to repeat a run bit for bit. It keeps no DeviceAddress alive."""

    iteration: int
    host_feeds: Mapping[str, Any]
    address_feeds: Mapping[str, weakref.ref[DeviceAddress]]
    rng_states: list[np.ndarray]


class RunHistory:
    """The state of one program's runs on streams. The runs on a stream are sequential, so they share one arena."""

    def __init__(self, context: ProgramContext, graph: KernelGraph, layouts: Layouts) -> None:
        """`graph` is the user's, before the device rewrote it."""
        self._context, self._graph, self._layouts = context, graph, layouts
        self._runners: weakref.WeakKeyDictionary[Stream, RunFunction] = weakref.WeakKeyDictionary()
        self._latest: RunRecord | None = None
        self._iterations = itertools.count()
        self._dumpers: list[Dumper | None] = []
        self._directories: dict[Path, DumpDirectory] = {}

    def run(
        self,
        stream: Stream,
        queue: Queue,
        feeds: Mapping[str, Any],
        out: Mapping[str, np.ndarray] | None,
        host_feeds: Mapping[str, Any],
        address_feeds: Mapping[str, DeviceAddress],
    ) -> dict[str, Any]:
        """Submit a run to `queue` and record it. `feeds` has the arrays of both `host_feeds` and `address_feeds`."""
        run = self._runners.get(stream) or self._add_runner(stream)
        references = {name: weakref.ref(address) for name, address in address_feeds.items()}
        self._latest = record = RunRecord(next(self._iterations), host_feeds, references, [])
        with record_rng_states(record.rng_states):
            return run(feeds, None, out, None, queue)

    def _add_runner(self, stream: Stream) -> RunFunction:
        if not self._dumpers:
            self._dumpers.append(Dumper.from_environment(self._graph, self._layouts))
        runner, dumper = Runner(self._context), self._dumpers[0]
        return self._runners.setdefault(stream, dumper.wrap_run(runner.run) if dumper else runner.run)

    def clear(self) -> None:
        """Free the arenas and the latest feeds."""
        self._runners.clear()
        self._latest = None

    def dump_latest(self, settings: DumpSettings) -> Dump:
        """Dump the latest run by repeating it, since temporaries do not outlive a run."""
        if (run := self._latest) is None:
            raise DeviceError("there is no run to dump; call run_task first")
        dumper = Dumper.from_settings(self._graph, self._layouts, settings)
        if not settings.has_iteration(run.iteration):
            return Dump(settings.path, ())
        feeds = dict(run.host_feeds)
        for name, reference in run.address_feeds.items():
            if (address := reference()) is None:
                raise DeviceError(
                    f"the DeviceAddress that fed {name!r} has been freed; keep it until dump_data returns"
                )
            feeds[name] = address.storage
        if (directory := self._directories.get(path := settings.path.resolve())) is None or not directory.exists:
            directory = self._directories[path] = DumpDirectory(path)
        with replay_rng_states(run.rng_states), dumper.record_run(directory, run.iteration, feeds) as get_dump:
            Runner(self._context).run(feeds, None, None, None, None)
        return get_dump()
