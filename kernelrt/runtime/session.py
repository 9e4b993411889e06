"""Session: runs a loaded model on NumPy arrays."""

import contextlib
import contextvars
import os
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelrt.diagnostics import DUMP_VARIABLE, DebugLevel, is_debug_enabled, is_guard_mode_enabled
from kernelrt.distributed import get_launched_size
from kernelrt.errors import DeviceError
from kernelrt.locks import compile_lock
from kernelrt.memory import DeviceAddress
from kernelrt.plan.tensor_spec import TensorSpec
from kernelrt.runtime.device_api.device_selection import Devices, resolve_devices
from kernelrt.runtime.device_api.kernel_runtime import KernelRuntime
from kernelrt.runtime.device_api.pinned_memory import find_pinned_memory
from kernelrt.runtime.execution.context import CompilerRequiredError, RunContext, raise_closed
from kernelrt.runtime.execution.executor import Destinations
from kernelrt.runtime.execution.runner import Feeds, RunFunction, Runner
from kernelrt.runtime.feed_validation import (
    copy_content,
    get_required_inputs,
    normalise_fetch,
    resolve_device_addresses,
    validate_feeds,
)
from kernelrt.runtime.program_cache import CacheEntry, ProgramCache
from kernelrt.thread_pool import get_thread_pool

# Methods import the compiler when they need it, because a cached plan runs without it.
if TYPE_CHECKING:
    from kernelrt.graph import KernelGraph
    from kernelrt.graph.model.kernel_graph import ModelSource
    from kernelrt.runtime.compilation.program import Program
    from kernelrt.runtime.model_loader import LoadedModel
    from kernelrt.runtime.partitioning.placement import Placement


def load(
    model: ModelSource | KernelGraph,
    device: Devices = None,
    threads: int | None = None,
    host_fallback: bool = True,
    options: Any = None,
    cache_dir: str | os.PathLike[str] | None = None,
    seed: int | None = None,
) -> Session:
    """Compile a model, load its weights onto a device, and return the Session.

    `model` is a path, bytes, an onnx.ModelProto or a KernelGraph. `device` defaults to the current device; with a list,
    each node is assigned to the first device that accepts it. `threads` defaults to the number of cores that the
    process may use. If `host_fallback` is false, a model that needs Python between its kernels is rejected. `options`
    apply to the devices whose options type they have, and `cache_dir` replaces the default directory for compiled
    kernels. With a `seed`, random operators produce the same sequence in every session.

    Raises ModelError for an invalid model, UnsupportedError for an unsupported one, InputError for an invalid argument,
    and DeviceError if the device does not exist or is out of memory.
    """
    return Session(model, device, threads, host_fallback, options, cache_dir, seed)


class Session:
    """A loaded model, which any number of threads may run concurrently. `kernelrt.load` creates one."""

    def __init__(
        self,
        model: ModelSource | KernelGraph,
        device: Devices = None,
        threads: int | None = None,
        host_fallback: bool = True,
        options: Any = None,
        cache_dir: str | os.PathLike[str] | None = None,
        seed: int | None = None,
    ) -> None:
        self._devices = assign_options(resolve_devices(device), options)
        self._arguments = [each.name for each in self._devices], threads, host_fallback, options, cache_dir, seed
        self._settings = {"threads": threads, "host_fallback": host_fallback, "cache_dir": cache_dir, "seed": seed}
        self._executors: dict[int, ThreadPoolExecutor] = {}
        self._model: LoadedModel | None = None
        self._cache: ProgramCache | None = None
        self._cached: tuple[CacheEntry, RunContext] | None = None
        """The plan that the session runs until it needs the compiler."""
        self.run_function: RunFunction
        """What `run` calls, with a deadline for its timeout. A tool may replace it with a wrapper."""
        first_device = next(iter(self._devices))
        if first_device.is_plain_host and cache_dir and isinstance(model, str | os.PathLike):
            self._open_cache(Path(model).absolute(), first_device)
        loaded = self._cached[0].plan if self._cached else self._load_model(model)
        self.inputs: list[TensorSpec] = get_required_inputs(self._cached[0].plan if self._cached else self.graph)
        self.outputs: list[TensorSpec] = list(loaded.outputs)
        weakref.finalize(self, first_device.memory.trim).atexit = False  # The pool retains the pages of freed outputs.

    def _open_cache(self, path: Path, device: KernelRuntime) -> None:
        settings: dict[str, Any] = self._settings
        thread_pool = get_thread_pool(settings["threads"])
        key = device.name, thread_pool.thread_count, settings["host_fallback"], get_launched_size()
        self._cache = ProgramCache.from_model_path(path, settings["cache_dir"], key)
        is_debugging = is_guard_mode_enabled() or is_debug_enabled(DebugLevel.TIMINGS) or os.environ.get(DUMP_VARIABLE)
        if not is_debugging and (entry := self._cache.read()):
            context = RunContext(
                signature=entry.plan,
                output_names=tuple(dict.fromkeys(spec.name for spec in entry.plan.outputs)),
                roots=entry.plan.roots,
                memory=device.memory,
                thread_pool=thread_pool,
                seed=settings["seed"],
            )
            self._cached, self.run_function = (entry, context), Runner(context).run

    def _load_model(self, model: ModelSource | KernelGraph) -> LoadedModel:
        from kernelrt.runtime.model_loader import load_model

        # A tool may be tracing the run that caused this load, which an empty context hides.
        loaded = contextvars.Context().run(load_model, model, self._devices, self._settings, self._cache)
        if self._cached:
            loaded.programs[0].context.rng_counter = self._cached[1].rng_counter
        self._model, self._cached, self.run_function = loaded, None, loaded.run
        return loaded

    def get_loaded_model(self) -> LoadedModel:
        """Return the model's programs, compiling them if the session has run only a cached plan.

        Raises DeviceError if the session is closed or its device has been released.
        """
        if self._cached:
            with compile_lock:
                if cached := self._cached:
                    cached[1].memory.check_not_released()
                    self._load_model(_import_graph(cached[0]))
        if (model := self._model) is None:
            raise_closed()
        for program in model.programs:
            program.device_context.memory.check_not_released()
        return model

    @property
    def programs(self) -> list[Program]:
        """The Program of each partition, in execution order. Raises DeviceError if the session is closed."""
        return self.get_loaded_model().programs

    @property
    def program(self) -> Program:
        """The model's only Program, which prints as its task listing. Raises DeviceError if there are several."""
        program, *others = self.programs
        if others:
            raise DeviceError(f"the model is split into {1 + len(others)} parts; `programs` has one for each")
        return program

    @property
    def graph(self) -> KernelGraph:
        """The user's graph, before any device rewrote it."""
        return _import_graph(cached[0]) if (cached := self._cached) else self.get_loaded_model().graph

    @property
    def placement(self) -> list[Placement]:
        """The device of each group of nodes in execution order, and why earlier devices declined them.

        A model that runs unpartitioned on the CPU has an entry for each segment that has been compiled so far.
        """
        return self.get_loaded_model().list_placements()

    def run(
        self,
        feeds: Feeds,
        fetch: Sequence[str] | None = None,
        out: Destinations | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Run the model on `feeds`, and return its outputs by name in the model's order. The caller owns the arrays.

        A feed may be a DeviceAddress, which is waited for, and copied only if it is on another device. `fetch` names
        the tensors to return instead of the outputs, and `out` maps result names to arrays to write them into.

        Raises InputError if `feeds`, `fetch` or `out` do not match the model, TimeoutError if the run takes more than
        `timeout` seconds, and DeviceError if the device fails or the session is closed.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            return self.run_function(feeds, fetch, out, deadline, None)
        except CompilerRequiredError:
            pass
        return self.get_loaded_model().run(feeds, fetch, out, deadline, None)

    def submit(
        self, feeds: Feeds, fetch: Sequence[str] | None = None, timeout: float | None = None
    ) -> Future[dict[str, Any]]:
        """Start a run in the background, and return a Future of its outputs. The parameters are those of `run`.

        Arrays in `feeds` are copied, so the caller may reuse them. A pinned array is not copied, and must not change
        until the run is done. `timeout` counts from the start of the run. Raises InputError for invalid `feeds`, and
        DeviceError if the session is closed; the Future raises the errors of the run itself.
        """
        signature = cached[0].plan if (cached := self._cached) else self.graph
        validated = validate_feeds(signature, resolve_device_addresses(feeds, only_types=True))
        copies = {name: _snapshot_feed(feeds.get(name), feed) for name, feed in validated.items()}
        pid = os.getpid()  # A forked child has none of its parent's threads.
        executor = self._executors.get(pid) or self._executors.setdefault(pid, ThreadPoolExecutor(1, "kernelrt"))
        try:
            return executor.submit(self.run, copies, None if fetch is None else normalise_fetch(fetch), None, timeout)
        except RuntimeError as error:
            raise DeviceError(f"the session is closed, or no thread can start: {error}") from None

    def close(self) -> None:
        """Release the session's memory, code and threads. Runs in flight finish, and outputs stay valid."""
        if executor := self._executors.pop(os.getpid(), None):
            with contextlib.suppress(RuntimeError):  # In a Future's callback, the thread cannot join itself.
                executor.shutdown()
        with compile_lock:
            programs = self._model.programs.copy() if self._model else []
            self._model, self._cached, self.run_function = None, None, raise_closed
        memories = {device.memory for device in self._devices if device.is_initialised}
        while programs:
            programs.pop().close()
        for memory in memories:
            memory.trim()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[..., Session], tuple[Any, ...]]:
        return Session, (self.graph, *self._arguments)


def assign_options(devices: Sequence[KernelRuntime], options: Any) -> dict[KernelRuntime, Any]:
    """Map each of `devices` to `options` if they have its options type, and otherwise to its default options."""
    matching = [device for device in devices if device.options_type and isinstance(options, device.options_type)]
    matching = matching or [devices[0]]  # The first device rejects options that match no device.
    return {device: device.resolve_options(options if device in matching else None) for device in devices}


def _import_graph(entry: CacheEntry) -> KernelGraph:
    from kernelrt.runtime.compilation.plan_export import import_graph

    return import_graph(entry.graph, entry.files)


def _snapshot_feed(feed: Any, validated: Any) -> Any:
    if isinstance(feed, DeviceAddress):
        return feed
    return validated if find_pinned_memory(validated) else copy_content(validated)
