"""A Program: one graph's weights, variants and segments on one device."""

import itertools
from collections.abc import Callable, Sequence

from kernelrt.compiler.constant_packing import ConstantStore
from kernelrt.compiler.stream_assignment import Scheduling
from kernelrt.compiler.task_list import DeviceContext
from kernelrt.errors import InputError
from kernelrt.graph import KernelGraph, TensorSpec
from kernelrt.graph.custom.definition import bind_definitions
from kernelrt.graph.operators import check_supported
from kernelrt.graph.passes import Pass
from kernelrt.graph.sizes import Expr, Size, get_symbols
from kernelrt.graph.weights import Weight
from kernelrt.locks import compile_lock
from kernelrt.runtime.compilation.variants import ProgramContext, Variant
from kernelrt.runtime.execution.context import raise_closed
from kernelrt.runtime.feed_validation import get_required_inputs


class Program:
    """A graph compiled for one device. `str` returns its task listing.

    It compiles on construction if the declared input types allow that, and otherwise at the first run.
    """

    def __init__(
        self,
        graph: KernelGraph,
        device_context: DeviceContext,
        passes: Sequence[Pass],
        host_fallback: bool = True,
        seed: int | None = None,
    ) -> None:
        check_supported(graph, host_fallback)
        self.graph, self.device_context = bind_definitions(graph).copy_with_private_weights(), device_context
        self.output_names = graph.output_names
        self.context = ProgramContext(
            signature=self.graph,
            output_names=self.output_names,
            memory=device_context.memory,
            thread_pool=device_context.thread_pool,
            seed=seed,
            updates=self.graph.updates,
            is_task_by_task=device_context.scheduling is Scheduling.TASK_BY_TASK,
            graph=self.graph,
            device_context=device_context,
            passes=passes,
            host_fallback=host_fallback,
        )
        self.outputs = self._compile_ahead() or list(graph.outputs)

    @property
    def passes(self) -> Sequence[Pass]:
        """The device's passes, which run on each variant."""
        return self.context.passes

    @property
    def variants_compiled(self) -> int:
        """The total number of variants compiled, including evicted ones."""
        return self.context.variants_compiled

    def load(self) -> None:
        """Load the weights into device memory. The model's file is not read afterwards."""
        with compile_lock:
            store = self.context.store or ConstantStore(self.device_context.memory)
            for variant in self.list_variants():
                variant.tasks.load(store)
            for weight in self._list_weights():
                if weight.in_file:
                    weight.detach()
            self.context.store = store

    def unload(self) -> None:
        """Discard the compiled variants and their memory. The weights move to the host, ready for another load."""
        with compile_lock:
            self.context.store, self.context.roots = None, {}
            for weight in self._list_weights():
                weight.detach()

    def close(self) -> None:
        """Release the weights permanently, even if the graph is still referenced. Runs in flight finish."""
        for weight in self._list_weights():
            weight.set_reader(raise_closed)

    def reseed(self, seed: int, run_index: int) -> None:
        """Make the next run use the random numbers of run `run_index` under `seed`."""
        self.context.seed, self.context.rng_counter = seed, itertools.count(run_index)

    def _list_weights(self) -> list[Weight]:
        return [weight for graph in self.graph.walk() for weight in graph.weights.values()]

    def list_variants(self) -> list[Variant]:
        """Return all cached variants, including those of loop bodies."""
        return [variant for root in self.context.roots.values() for variant in root.walk()]

    def __str__(self) -> str:
        def format_variant(variant: Variant) -> str:
            segment = variant.segment
            lines = [f"segment of {len(variant.tasks.tasks)} tasks", *(f"  guard {guard}" for guard in segment.guards)]
            lines.append(str(variant.tasks))
            lines += [f"  {'loop' if c.is_loop else 'host'} {c.node.op_type}  # {c.node.name}" for c in segment.calls]
            return "\n".join([*lines, *(f"  return slot{slot} as {name}" for name, slot in segment.results.items())])

        return "\n".join(map(format_variant, self.list_variants())) or "compiles at its first run"

    def _compile_ahead(self) -> list[TensorSpec] | None:
        """Compile the first segment from the declared inputs.

        Return the output types, or None if that is impossible.
        """
        input_specs = get_required_inputs(self.graph)
        if any(spec.dtype is None or spec.shape is None for spec in input_specs):
            return None
        branch = self.context.get_root_branch(tuple(spec.name for spec in input_specs), self.output_names)
        try:
            segment = branch.lowering.lower_next_segment(None)
        except InputError:
            return None  # The assumed sizes were invalid, so the first run compiles with the real ones.
        self.context.add_variant(branch, [(spec.dtype, len(spec.shape or ())) for spec in input_specs], segment)
        values = {name: segment.outputs.get(slot) for name, slot in segment.results.items()}
        get_size_name = _create_size_namer(input_specs)
        return [
            spec
            if (value := values.get(spec.name)) is None
            else TensorSpec(spec.name, value.dtype, tuple(map(get_size_name, value.shape)))
            for spec in self.graph.outputs
        ]


def _create_size_namer(input_specs: Sequence[TensorSpec]) -> Callable[[Size], int | str | None]:
    """Return a function that maps a size to its literal value, its dimension name in `input_specs`, or None."""
    declared = [size for spec in input_specs for size in spec.shape or ()]

    def get_size_name(size: Size) -> int | str | None:
        if isinstance(size, int):
            return size
        (symbol, *others) = get_symbols(size)
        return declared[symbol.index] if not others and size == Expr.from_atom(symbol) else None

    return get_size_name
