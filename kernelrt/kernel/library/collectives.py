"""The collective kernel, which passes its buffers to MPI through a Python callback. With one rank it copies."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from kernelrt.distributed import get_job, world_size
from kernelrt.dtypes import INT32, INT64
from kernelrt.errors import DeviceError, InputError
from kernelrt.graph.core.value import Value
from kernelrt.graph.fusion.fused_step import Access
from kernelrt.graph.primitives.collectives import AllGather, AllReduce, Broadcast, Collective, ReduceScatter
from kernelrt.graph.sizes import Size, prod
from kernelrt.kernel.layout_rules import ensure_contiguous, register_layout_rule
from kernelrt.kernel.routine import Kernel, KernelInvocation, kernel_for
from kernelrt.kernel.target import Target
from kernelrt.native import ffi
from kernelrt.plan.status import register_callback_error

LATENCY_CYCLES = 100_000
"""The approximate cost of synchronising the ranks."""


@register_layout_rule(Collective)
def send_contiguously(value: Value, target: Target) -> Value | None:
    rows, *predecessors = value.inputs
    return None if (stored := ensure_contiguous(rows)) is rows else value.op(stored, *predecessors)


def _count_bytes(access: Access) -> Size:
    return prod(access.view.shape) * access.dtype.itemsize


@kernel_for(AllGather)
@kernel_for(AllReduce)
@kernel_for(Broadcast)
@kernel_for(ReduceScatter)
@attrs.frozen
class CollectiveKernel(Kernel):
    @property
    def collective(self) -> Collective:
        assert isinstance(self.work.anchor, Collective)
        return self.work.anchor

    @property
    def chunk_count(self) -> Size:
        return 1  # Even an empty tensor needs a chunk, because another rank's may not be empty.

    @property
    def cycles(self) -> Size:
        return LATENCY_CYCLES + _count_bytes(self.work.operands[0])

    @property
    def imports(self) -> Mapping[str, Any]:
        if self.collective.rank_count == 1:
            return {}
        integers = ", ".join(["int64_t"] * (4 + len(self.collective.shape)))
        exchange = functools.partial(_handle_exchange_callback, self.collective, self.work.operands[0].dtype.char)
        return {"exchange": ffi.callback(f"int32_t({integers})", exchange)}

    def emit_chunk(self, call: KernelInvocation) -> None:
        k, sent, received = call.k, self.work.operands[0], self.work.formula.destination
        source, destination = (call.get_address(access.address, access.dtype) for access in (sent, received))
        sizes = (_count_bytes(sent), _count_bytes(received), *self.collective.shape)
        size_arguments = [k.constant(call.size(size), INT64) for size in sizes]
        if self.collective.rank_count == 1:
            k.call("memmove", None, destination, source, size_arguments[0])
        else:
            k.emit_return(
                k.call("exchange", (INT32, 1), source.to_integer(), destination.to_integer(), *size_arguments)
            )


def _handle_exchange_callback(
    op: Collective, typecode: str, source: int, destination: int, sent_bytes: int, received_bytes: int, *shape: int
) -> int:
    try:
        if op.rank_count != world_size():
            raise DeviceError(f"the program was compiled for {op.rank_count} ranks, but the job has {world_size()}")
        buffers = get_job().mpi.buffer
        with get_job().enter_collective(f"has {_describe_collective(op, shape)}"):
            _exchange_buffers(
                op, typecode, buffers.fromaddress(source, sent_bytes), buffers.fromaddress(destination, received_bytes)
            )
    except BaseException as error:  # An exception cannot propagate through the kernel.
        return register_callback_error(
            error if isinstance(error, DeviceError | InputError) else DeviceError(repr(error))
        )
    return 0


def _describe_collective(op: Collective, shape: Sequence[int]) -> str:
    attributes = {name: getattr(op, name, None) for name in ("reduction", "axis", "root")}
    parameters = ", ".join(f"{name}={value}" for name, value in attributes.items() if value is not None)
    return f"{type(op).__name__}({parameters}) of {op.dtype}{list(shape)} as collective {op.index}"


def _exchange_buffers(op: Collective, typecode: str, sent: Any, received: Any) -> None:
    mpi, communicator = get_job().mpi, get_job().communicator
    if isinstance(op, AllReduce | ReduceScatter):
        reduce = communicator.Allreduce if isinstance(op, AllReduce) else communicator.Reduce_scatter_block
        reduce([sent, typecode], [received, typecode], getattr(mpi, op.reduction.upper()))
    elif isinstance(op, Broadcast):
        if op.root == get_job().rank:
            received[:] = sent
        communicator.Bcast([received, mpi.BYTE], op.root)
    else:
        communicator.Allgather([sent, mpi.BYTE], [received, mpi.BYTE])
