"""Writes the tensors of selected runs to a dump, as their tasks complete them."""

import contextlib
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

from kernelrt.diagnostics import DUMP_VARIABLE
from kernelrt.errors import InputError
from kernelrt.graph import KernelGraph, Node
from kernelrt.graph.layouts import Layout
from kernelrt.graph.sizes import prod
from kernelrt.graph.weights import Weight
from kernelrt.locks import compile_lock
from kernelrt.runtime.dump.file_format import (
    Dump,
    DumpDirectory,
    DumpEntry,
    sanitise_directory_name,
    sanitise_file_name,
)
from kernelrt.runtime.dump.settings import DumpSettings
from kernelrt.runtime.dump.tensor_observer import ObservedTensor, TensorObserver, map_results_to_nodes
from kernelrt.runtime.execution.launch import OBSERVER, Queue
from kernelrt.runtime.execution.rng_state import record_rng_states
from kernelrt.runtime.execution.runner import Feeds, RunFunction
from kernelrt.runtime.feed_validation import validate_host_feeds

type Layouts = Mapping[str, Callable[[int], Layout]]
"""The layouts of the devices in use, by name. Each is a function of a tensor's rank."""


class Dumper:
    """Writes one model's dump. The inputs and RNG states are always included, so that a run can be reproduced."""

    def __init__(self, graph: KernelGraph, layouts: Layouts, settings: DumpSettings) -> None:
        self.graph, self.settings = graph, settings
        self._layouts = layouts
        self._nodes = map_results_to_nodes(graph)
        selected, self.unmatched_patterns = settings.select_nodes(dict.fromkeys(self._nodes.values()))
        self._writers = set() if settings.tensors == "inputs" else set(selected)
        self._readers: dict[str, list[str]] = {}
        for node in () if settings.tensors == "outputs" else selected:
            for name in dict.fromkeys(node.reads):
                self._readers.setdefault(name, []).append(node.name)
        self._weights: dict[tuple[DumpDirectory, Weight], DumpEntry] = {}
        """The entry of each weight, which is written once and listed in every iteration."""
        self._iterations = itertools.count()
        self._directories: dict[int, DumpDirectory] = {}
        """The directories by process ID, since a forked child must not write to its parent's."""

    @staticmethod
    def from_settings(graph: KernelGraph, layouts: Layouts, settings: DumpSettings) -> Dumper:
        """Create a Dumper for `graph`. Raises InputError if a pattern in `settings.nodes` matches nothing."""
        if (dumper := Dumper(graph, layouts, settings)).unmatched_patterns:
            raise InputError(f"no node, operator or tensor of the model matches {dumper.unmatched_patterns[0]!r}")
        return dumper

    @staticmethod
    def from_environment(graph: KernelGraph, layouts: Layouts) -> Dumper | None:
        """Create a Dumper from the file that KERNELRT_DUMP names. Return None if it is unset or selects nothing.

        An unmatched pattern only warns, because an application may load models that the settings are not meant for.
        """
        if not (file := os.environ.get(DUMP_VARIABLE)):
            return None
        dumper = Dumper(graph, layouts, settings := DumpSettings.read(file))
        if dumper.unmatched_patterns:
            patterns = ", ".join(map(repr, dumper.unmatched_patterns))
            warnings.warn(f"{file}: in the model {graph.name!r}, 'nodes' matches nothing with {patterns}", stacklevel=2)
        return None if settings.nodes and not dumper._writers and not dumper._readers else dumper

    def wrap_run(
        self, run: RunFunction, state: Mapping[str, np.ndarray] = {}, validate: Callable[[Feeds], Feeds] = lambda x: x
    ) -> RunFunction:
        """Return `run` with the selected iterations dumped. `state` and `validate` are those of its Runner."""

        def run_and_dump(feeds: Feeds, fetch: Any, out: Any, deadline: Any, queue: Queue | None) -> dict[str, Any]:
            if OBSERVER.get() or not self.settings.has_iteration(iteration := next(self._iterations)):
                return run(feeds, fetch, out, deadline, queue)
            if queue is not None:
                queue.wait_for_feeds()
            backups = [array.copy() for array in state.values()]
            try:
                with self._record_to_unique_directory(iteration, {**validate(feeds), **state} if state else feeds):
                    return run(feeds, fetch, out, deadline, queue)
            except BaseException:
                # A dump can fail between any two tasks. One C call restores the state, so Ctrl-C cannot split it.
                list(map(np.copyto, state.values(), backups, strict=True))
                raise

        return run_and_dump

    @contextlib.contextmanager
    def _record_to_unique_directory(self, iteration: int, feeds: Mapping[str, Any]) -> Iterator[None]:
        """Dump the run in the block to a per-process subdirectory, since other models and processes share `path`."""
        with compile_lock:
            if os.getpid() not in self._directories:
                name = (
                    sanitise_directory_name(self.settings.net_name)
                    if self.settings.net_name
                    else sanitise_file_name(self.graph.name)
                )
                self._directories[os.getpid()] = DumpDirectory.create_unique(self.settings.path, name)
        with self.record_run(self._directories[os.getpid()], iteration, feeds) as get_dump:
            yield
        if self.settings.nodes and (fused_away := get_dump().fused_away):
            advice = 'set "all": true in the dump settings to store such tensors'
            message = f"fusion eliminated {len(fused_away)} selected tensors, like {fused_away[0]!r}; {advice}"
            warnings.warn(message, stacklevel=2)

    @contextlib.contextmanager
    def record_run(
        self, directory: DumpDirectory, iteration: int, feeds: Mapping[str, Any]
    ) -> Iterator[Callable[[], Dump]]:
        """Dump the run in the block to `directory`, even if it fails partway.

        Yield a function that returns the Dump.
        """
        validated_feeds = validate_host_feeds(self.graph, feeds)
        entries: list[DumpEntry] = []
        rng_states: list[np.ndarray] = []
        stored_results = set()

        def save_entry(array: np.ndarray, raw: np.ndarray | None = None, **fields: Any) -> None:
            readers = tuple(self._readers.get(fields["tensor"], ()))
            entry = DumpEntry(
                iteration=iteration, dtype=array.dtype.name, shape=array.shape, input_of=readers, **fields
            )
            entries.append(directory.save(entry, array if raw is None else raw))

        def save_observed(observed: ObservedTensor) -> None:
            stored_results.add(observed.key.result)
            node, raw = self._nodes[observed.key.result], observed.raw
            is_named = self.settings.all or self.settings.nodes or observed.key.tensor in self._readers
            if not self._is_selected(node, observed.key.tensor) or not (observed.is_computed or is_named):
                return
            array = observed.read()
            fields: dict[str, Any] = observed.key._asdict()
            fields |= {"kind": "result", "op_type": node.op_type, "device": observed.device}
            fields["stored_dtype"] = (array if raw is None else raw).dtype.name
            if self.settings.format == "raw" and raw is not None:
                save_entry(array, raw, format="raw", layout=_identify_layout(array, raw, self._layouts), **fields)
            else:
                save_entry(array, **fields)

        def get_dump() -> Dump:
            fused_away = [
                x.tensor
                for x in observer.evaluation_counts
                if x not in stored_results and self._is_selected(self._nodes[x], x.tensor)
            ]
            return Dump(directory.path, tuple(entries), tuple(fused_away))

        observer = TensorObserver(self.graph, save_observed, self.settings.all)
        try:
            for name, feed in validated_feeds.items():
                if isinstance(feed, np.ndarray):
                    save_entry(feed, kind="input", tensor=name)
            for graph in self.graph.walk():
                for name, weight in graph.weights.items():
                    if existing_entry := self._weights.get((directory, weight)):
                        entries.append(attrs.evolve(existing_entry, iteration=iteration))
                    elif name in self._readers and name not in validated_feeds:
                        save_entry(weight.read(), kind="weight", tensor=name)
                        self._weights[directory, weight] = entries[-1]
            with observer.activate(), record_rng_states(rng_states):
                yield get_dump
        finally:
            if rng_states:
                save_entry(np.stack(rng_states), kind="draws", tensor="draws")
            directory.append_to_index(entries)

    def _is_selected(self, node: Node, tensor: str) -> bool:
        return node in self._writers or tensor in self._readers


def _identify_layout(array: np.ndarray, raw: np.ndarray, layouts: Mapping[str, Callable[[int], Layout]]) -> str:
    """Return the name of the layout in which `raw` stores `array`, or "other".

    Lowering reduces a layout to unnamed remaps, so each of `layouts` is tried in sequence.
    """
    with np.errstate(all="ignore"):
        stored = array.astype(raw.dtype)
    for name, create_layout in layouts.items() if array.ndim > 1 else ():
        layout = create_layout(array.ndim)
        has_matching_shape = (
            raw.size == prod(shape := layout.get_stored_shape(array.shape)) and raw.shape[-1:] == shape[-1:]
        )
        if (
            has_matching_shape
            and raw.shape != array.shape
            and layout.restore_array(raw, array.shape).tobytes() == stored.tobytes()
        ):
            return name
    if raw.tobytes() == stored.tobytes():
        return "ND"
    return "NHWC" if array.ndim > 2 and raw.tobytes() == np.moveaxis(stored, 1, -1).tobytes() else "other"
