"""KernelRuntime: the life cycle that every device shares."""

import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from kernelrt.disk_cache import get_cache_directory
from kernelrt.errors import DeviceError, InputError
from kernelrt.memory import DeviceAddress, MemoryManager
from kernelrt.memory.external_tensors import to_numpy_array
from kernelrt.plan.task_table import ALIGNMENT
from kernelrt.runtime.device_api.pinned_memory import allocate_pinned
from kernelrt.runtime.streams.stream import Stream
from kernelrt.runtime.streams.submission import is_numeric, queue_run
from kernelrt.thread_pool import get_thread_pool

# Methods import the compiler when they need it, because a cached plan runs without it.
if TYPE_CHECKING:
    from kernelrt.compiler.stream_assignment import Scheduling
    from kernelrt.compiler.task_list import DeviceContext
    from kernelrt.graph import KernelGraph, Node
    from kernelrt.graph.layouts import Layout
    from kernelrt.graph.passes import Pass
    from kernelrt.kernel import Target
    from kernelrt.runtime.compilation.program import Program
    from kernelrt.runtime.dump.file_format import Dump
    from kernelrt.runtime.estimate import CostModel
    from kernelrt.runtime.streams.run_history import RunHistory


class KernelRuntime:
    """The runtime of one device. A subclass implements `capacity`, and overrides the other hooks as needed.

    The call order is init, gen_task, load_task, run_task, sync_stream, release; a call out of order raises DeviceError.
    A `task` parameter takes a Program or its graph, which stands for the latest Program compiled from that graph.
    """

    count: ClassVar[int] = 1
    """The number of devices of this kind."""
    simulated: ClassVar[bool] = False
    """Whether the device computes on the host in place of a real chip. It sets the defaults of the properties below."""
    streams_feeds: ClassVar[bool] = False
    """Whether runs read and write host arrays directly, although the device has separate memory."""
    tolerance: ClassVar[float] = 1e-5
    """The expected relative L2 error of a small float32 model under the default options."""
    options_type: ClassVar[type | None] = None
    """The class of the device's options. Calling it with no arguments returns the defaults."""
    precision_option: ClassVar[str | None] = None
    """The attrs field of the options that lists the nodes to keep in full precision. `compare` suggests it."""
    without_alarms: ClassVar[Mapping[str, Any]] = {}
    """The option values that let a run continue after an overflow."""
    alignment: ClassVar[int] = ALIGNMENT
    block_overhead: ClassVar[int] = 0
    """The extra bytes that each allocation uses, before it is rounded up to `alignment`."""
    layouts: ClassVar[Mapping[str, Callable[[int], Layout]]] = {}
    """The device's tensor layouts by name. Each is a function of the tensor's rank."""

    def __init__(self, kind: str, device_id: int = 0) -> None:
        self.kind, self.device_id = kind, device_id
        self._memory: MemoryManager | None = None
        self._default_stream: Stream | None = None
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._latest_programs: weakref.WeakKeyDictionary[KernelGraph, Program] = weakref.WeakKeyDictionary()
        self._histories: weakref.WeakKeyDictionary[Program, RunHistory] = weakref.WeakKeyDictionary()

    # ---- Properties that a device overrides, usually with a class attribute

    @property
    def has_separate_memory(self) -> bool:
        """Whether the host accesses the device's memory only through copies."""
        return self.simulated

    @property
    def checks_races(self) -> bool:
        """Whether unordered accesses by two streams raise RaceError. Otherwise the later run waits."""
        return self.simulated

    @property
    def runs_host_operators(self) -> bool:
        """Whether a program on the device may include operators that run in NumPy."""
        return not self.simulated

    @property
    def is_plain_host(self) -> bool:
        """Whether the device accepts every node and uses only kernelrt's own passes, in host memory.

        Its programs then need no partitioning, and can be kept in a `cache_dir`.
        """
        return False

    # ---- Hooks that a device overrides

    def capacity(self) -> int:
        """Return the device's total memory in bytes."""
        raise NotImplementedError

    def new_memory(self) -> MemoryManager:
        """Return a new, empty memory pool for the device."""
        return MemoryManager(
            self.name, self.capacity(), self.alignment, self.block_overhead, on_host=not self.has_separate_memory
        )

    def passes(self, target: Target, options: Any) -> Sequence[Pass]:
        """Return the passes that run between lowering and fusion, for `target` and `options`."""
        from kernelrt.kernel import create_kernel_passes

        return create_kernel_passes(target)

    def scheduling(self, options: Any) -> Scheduling:
        """Return how the tasks of a task list are launched under `options`."""
        from kernelrt.compiler.stream_assignment import Scheduling

        return Scheduling.SEQUENCE

    def cost_model(self, options: Any) -> CostModel | None:
        """Return the function that estimates a task list's time on the simulated hardware, or None."""
        return None

    def declines(self, node: Node, dtypes: Mapping[str, np.dtype], options: Any) -> str | None:
        """Return the reason why the device cannot run `node` under `options`, or None if it can.

        `dtypes` maps the names of the node's tensors to their dtypes, where those are known.
        """
        return None

    def rewrite(self, graph: KernelGraph, options: Any) -> KernelGraph:
        """Return `graph` with the changes that the device requires before lowering, under `options`."""
        return graph

    def tolerance_with(self, options: Any) -> float:
        """Return the device's `tolerance` under `options`."""
        return self.tolerance

    def check_options(self, graph: KernelGraph, options: Any) -> None:
        """Raise InputError if `options` are invalid for `graph`, which is the unpartitioned model."""

    def resolve_options(self, options: Any) -> Any:
        """Return `options`, or the device's defaults if it is None. Raises InputError if it has the wrong type."""
        if options is None:
            return self.options_type and self.options_type()
        if self.options_type is None or not isinstance(options, self.options_type):
            expected = "no options" if self.options_type is None else self.options_type.__name__
            raise InputError(f"{self.kind} takes {expected}, but was given {options!r}")
        return options

    # ---- The life cycle

    @property
    def name(self) -> str:
        """The device's kind and index, such as "cpu:0"."""
        return f"{self.kind}:{self.device_id}"

    @property
    def is_initialised(self) -> bool:
        """Whether `init` has been called since the last `release`."""
        return self._memory is not None

    @property
    def memory(self) -> MemoryManager:
        """The device's memory pool. Raises DeviceError if the device is not initialised."""
        if self._memory is None:
            raise DeviceError(f"{self.name} is not initialised, or has been released; call init first")
        return self._memory

    def init(self) -> None:
        """Acquire the device. The call has no effect if the device is already initialised."""
        if self._memory is None:
            self._memory = self.new_memory()
            self._default_stream = self.stream()

    def gen_task(
        self,
        graph: KernelGraph,
        options: Any = None,
        *,
        threads: int | None = None,
        host_fallback: bool = True,
        cache_dir: str | os.PathLike[str] | None = None,
        seed: int | None = None,
        is_checked: bool = False,
    ) -> Program:
        """Compile the kernels of `graph`, plan its memory, and return the Program.

        The other parameters are those of `kernelrt.load`. `is_checked` skips `check_options` and `declines`, for a
        graph that derives from a model that has passed them. Raises InputError for an invalid argument, ModelError for
        an invalid graph, and UnsupportedError for an unsupported one or for a node that the device declines.
        """
        from kernelrt.graph import KernelGraph
        from kernelrt.runtime.compilation.program import Program
        from kernelrt.runtime.streams.run_history import RunHistory

        if not isinstance(graph, KernelGraph):
            raise InputError(
                f"gen_task takes a KernelGraph as graph, got {type(graph).__name__}; use KernelGraph.from_onnx"
            )
        device_context, options = self.create_device_context(threads, cache_dir, options), self.resolve_options(options)
        if not is_checked:
            self.check_graph(graph, options)
        host_fallback = host_fallback and self.runs_host_operators
        rewritten, passes = self.rewrite(graph, options), self.passes(device_context.target, options)
        program = self._latest_programs[graph] = Program(rewritten, device_context, passes, host_fallback, seed)
        user_graph = program.graph if rewritten is graph else attrs.evolve(program.graph, nodes=graph.nodes)
        self._histories[program] = RunHistory(program.context, user_graph, self.layouts)
        return program

    def check_graph(self, graph: KernelGraph, options: Any) -> None:
        """Raise InputError if `options` do not suit `graph`, and UnsupportedError unless the device runs every node."""
        from kernelrt.graph.custom.definition import bind_definitions
        from kernelrt.graph.operators import check_supported
        from kernelrt.runtime.device_api.node_assignment import assign_all_nodes

        self.check_options(graph, options)
        if not self.is_plain_host:
            check_supported(graph := bind_definitions(graph))
            assign_all_nodes(graph, {self: options})

    def create_device_context(
        self, threads: int | None = None, cache_dir: str | os.PathLike[str] | None = None, options: Any = None
    ) -> DeviceContext:
        """Return the device state that compilation and execution use with `threads`, `cache_dir` and `options`."""
        from kernelrt.compiler.task_list import DeviceContext
        from kernelrt.kernel import get_host_target

        options = self.resolve_options(options)
        scheduling, cost_model = self.scheduling(options), self.cost_model(options)
        return DeviceContext(
            get_host_target(),
            get_thread_pool(threads),
            self.memory,
            get_cache_directory(cache_dir),
            scheduling,
            self.checks_races,
            cost_model,
        )

    def load_task(self, task: Program | KernelGraph) -> None:
        """Load the weights of `task` into device memory. Raises OutOfMemoryError if they do not fit."""
        self._get_program(task).load()

    def run_task(
        self,
        task: Program | KernelGraph,
        feeds: Mapping[str, Any],
        stream: Stream | None = None,
        out: Mapping[str, DeviceAddress] | None = None,
    ) -> dict[str, Any]:
        """Queue a run of `task` on `stream`, and return its outputs as DeviceAddresses once their shapes are known.

        Each of `feeds` is an array, which is copied, or a DeviceAddress. String and sequence outputs are returned as
        host values. `out` maps output names to addresses to overwrite. One that is also a feed is updated in place,
        and is unchanged if the run fails or is skipped. If another stream writes one of these addresses, or reads one
        of `out`, with no wait or sync since, a device that `checks_races` raises RaceError and any other waits.
        Raises InputError if `feeds` or `out` do not match the model.
        """
        program = self._get_program(task)
        return queue_run(
            program, feeds, stream or self._get_default_stream(), {} if out is None else out, self._histories[program]
        )

    def sync_stream(self, stream: Stream | None = None) -> None:
        """Wait for all work queued on `stream`, or on the default stream, and raise its first error."""
        (stream or self._get_default_stream()).synchronize()

    def dump_data(self, task: Program | KernelGraph, output_directory: str | os.PathLike[str], **settings: Any) -> Dump:
        """Write the tensors of the latest run of `task` to `output_directory`. `settings` are fields of DumpSettings.

        This waits for the device, and then repeats that run with the same feeds and random numbers. Raises DeviceError
        if `task` has not run or a DeviceAddress that fed it was freed, and InputError for an invalid setting or
        directory.
        """
        from kernelrt.runtime.dump.settings import DumpSettings

        program, dump_settings = self._get_program(task), DumpSettings(output_directory, **settings)
        for stream in list(self._streams):
            self.stream().wait_for_end(stream.record())  # An error is left for its own stream to raise.
        return self._histories[program].dump_latest(dump_settings)

    def unload_task(self, task: Program | KernelGraph) -> None:
        """Free the device memory that `task` holds. It can be loaded again."""
        (program := self._get_program(task)).unload()
        self._histories[program].clear()
        self.memory.trim()

    def release(self) -> None:
        """Finish the queued work and release the device. Its programs and addresses become invalid."""
        if self._memory is not None:
            for stream in list(self._streams):
                stream.drain()
            self._latest_programs.clear()
            self._histories.clear()
            self._memory.release()
            self._memory = self._default_stream = None

    def reset(self) -> None:
        """Release the device and acquire it again, with all of its memory free."""
        self.release()
        self.init()

    # ---- Memory and streams

    def to_device(self, array: ArrayLike, layout: str | None = None) -> DeviceAddress:
        """Copy `array` to the device, in row-major order or in the `layout` of that name in `layouts`.

        Raises InputError if `array` is not numeric, or if `layout` is unknown or needs more axes than `array` has.
        """
        if not is_numeric(array := to_numpy_array(array)):
            raise InputError(f"array must have a numeric dtype to be copied to a device, got {array.dtype}")
        if layout is None:
            return DeviceAddress(self.memory, self.memory.copy_array(array))
        if layout not in self.layouts:
            raise InputError(f"{self.kind} has no layout {layout!r}; it has {', '.join(self.layouts) or 'none'}")
        if array.ndim < 2:
            raise InputError(f"layout {layout!r} requires an array of two axes or more, got ndim={array.ndim}")
        device_layout = self.layouts[layout](array.ndim)
        return DeviceAddress(
            self.memory,
            self.memory.copy_array(device_layout.arrange_array(array)),
            stored_layout=(device_layout, array.shape),
        )

    def pinned(self, shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
        """Return an array of `shape` and `dtype` in the device's pool, which Session runs access without a copy.

        Raises InputError for a negative size or a non-numeric `dtype`, and OutOfMemoryError if the array does not fit.
        """
        return allocate_pinned(self.memory, shape, dtype)

    def memory_info(self) -> tuple[int, int]:
        """Return the free and the total bytes of device memory."""
        return self.memory.get_memory_info()

    def stream(self) -> Stream:
        """Create a stream that is independent of the device's other streams."""
        self._streams.add(stream := Stream())
        return stream

    def _get_default_stream(self) -> Stream:
        assert self.memory and self._default_stream
        return self._default_stream

    def _get_program(self, task: Any) -> Program:
        assert self.memory  # It raises if the device has been released.
        program: Program | None = task if task in self._histories else self._latest_programs.get(task)
        if program is None:
            raise DeviceError(f"{self.name} has no program for this graph; call gen_task first")
        return program

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"
