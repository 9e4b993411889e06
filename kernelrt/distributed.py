"""Joins the MPI job that `mpiexec` started, and synchronises its ranks before each collective.

>>> session = kernelrt.load("model.onnx", device=f"npu:{kernelrt.distributed.rank()}")

A process that was started without a launcher is rank 0 of 1, and never imports MPI.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelrt.errors import DeviceError, InputError

SIZE_VARIABLES = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"
"""The environment variables in which the launchers of MPICH and Open MPI state the rank count."""

SPIN_SECONDS = 1e-3
"""A waiting rank spins for this long, and then sleeps this long between polls, since others may need its core."""

MONITOR_INTERVAL_SECONDS = 1.0
"""How often a joining rank counts the live ranks. The launcher starts all of them well within one interval."""

LEAVE_OPERATION = "has left the job"

OUTPUT_FORWARDING_SECONDS = 0.5
"""mpiexec discards output that it has not forwarded when a rank aborts, which would truncate the traceback."""

OUTERMOST_FRAME_NAMES = "<module>", "_run_module_as_main"
"""The code names of the outermost frame of a script and of `python -m`."""

_join_lock = threading.Lock()


def rank() -> int:
    """Return this process's zero-based rank. Raises DeviceError if the MPI job cannot be joined."""
    return get_job().rank if _is_launched() else 0


def world_size() -> int:
    """Return the number of ranks in the job. Raises DeviceError if the MPI job cannot be joined."""
    return get_job().size if _is_launched() else 1


def get_launched_size() -> int | None:
    """Return the rank count that the launcher states, without joining the job, or None if only MPI knows it."""
    size_text = next((os.environ[name] for name in SIZE_VARIABLES if name in os.environ), None)
    if size_text is not None:
        return int(size_text) if size_text.isdecimal() else None
    return None if "PMIX_RANK" in os.environ or "PMI_PORT" in os.environ else 1


def _is_launched() -> bool:
    return get_launched_size() != 1


def get_job() -> Job:
    """Return the MPI job. The first call blocks until every rank has called this function."""
    with _join_lock:
        return _join_job()


@functools.cache
def _join_job() -> Job:
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        advice = "install it with `pip install 'kernelrt[mpi]'`"
        raise DeviceError(f"this process is one of several ranks, which needs mpi4py ({error}); {advice}") from error
    if not MPI.Is_initialized():
        with _monitor_local_ranks():
            _initialise_mpi(MPI)
    if (size := MPI.COMM_WORLD.size) != (get_launched_size() or size):
        raise DeviceError(
            f"the launcher started {get_launched_size()} ranks, but MPI_COMM_WORLD has size {size}; "
            "use the mpiexec of the MPI library that mpi4py loads"
        )
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        raise DeviceError(
            f"MPI was initialised with thread level {MPI.Query_thread()}, but collectives run on stream threads "
            f"and require at least MPI_THREAD_SERIALIZED ({MPI.THREAD_SERIALIZED})"
        )
    job = Job(MPI)
    atexit.register(job.leave)
    return job


def _initialise_mpi(mpi: Any) -> None:
    """Initialise MPI as mpi4py would, but without holding the GIL.

    MPI is an optional dependency, so the C core cannot declare MPI_Init_thread.
    """
    import cffi

    ffi = cffi.FFI()
    ffi.cdef("int MPI_Init_thread(int *, char ***, int, int *);")
    library: Any = ffi.dlopen(mpi.__file__)
    library.MPI_Init_thread(ffi.NULL, ffi.NULL, mpi.THREAD_MULTIPLE, ffi.new("int *"))


@contextlib.contextmanager
def _monitor_local_ranks() -> Iterator[None]:
    """Exit the process if another rank on this host ends while the block runs.

    MPICH waits indefinitely for a rank that ended before it joined, and that wait cannot be interrupted.
    """
    joined = threading.Event()

    def poll_ranks() -> None:
        while not joined.wait(MONITOR_INTERVAL_SECONDS):
            if 0 < _count_live_ranks() < int(os.environ.get("MPI_LOCALNRANKS", 0)) and not joined.is_set():
                print("kernelrt: another rank ended before it joined the job", file=sys.stderr, flush=True)
                os._exit(1)

    threading.Thread(target=poll_ranks, daemon=True).start()
    try:
        yield
    finally:
        joined.set()


def _count_live_ranks() -> int:
    """Return the number of live children of MPICH's launcher on this host, or 0 if /proc does not show it."""
    parents, launchers = {}, set()
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            name, _, fields = (path / "stat").read_text().rpartition(")")
            state, parent, *_ = fields.split()
            if state != "Z":
                parents[int(path.name)] = int(parent)
            if name.endswith("(hydra_pmi_proxy"):
                launchers.add(int(path.name))
    ancestor = os.getpid()
    while ancestor in parents and ancestor not in launchers:
        ancestor = parents[ancestor]
    return list(parents.values()).count(ancestor) if ancestor in launchers else 0


class Job:
    """This process's membership of an MPI job.

    The ranks compare their operations before each collective, so that a mismatch cannot hang or overrun a buffer.
    """

    def __init__(self, mpi: Any) -> None:
        self.mpi = mpi
        # A duplicate keeps collectives apart from the application's messages.
        self.communicator = mpi.COMM_WORLD.Dup()
        self.rank: int = self.communicator.rank
        self.size: int = self.communicator.size
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._end_reason: str | None = None

    @contextlib.contextmanager
    def enter_collective(self, operation: str) -> Iterator[None]:
        """Enter the block once every rank has arrived with the same `operation`, such as "has AllGather of float32[2]".

        Raises InputError if the operations differ, and DeviceError if a rank has left the job.
        """
        if os.getpid() != self._pid:
            raise DeviceError(
                f"process {os.getpid()} is a forked child of rank {self.rank}, and cannot run collectives"
            )
        with self._lock:
            if self._end_reason or self.mpi.Is_finalized():
                raise DeviceError(self._end_reason or "MPI has been finalised")
            try:
                if (operations := self._find_mismatched_operations(operation)) is None:
                    yield
                    return
            except BaseException:  # The other ranks are inside the collective and cannot be notified.
                traceback.print_exc()
                self._abort()
                raise
            if LEAVE_OPERATION in operations:
                self._end_reason = f"rank {operations.index(LEAVE_OPERATION)} {LEAVE_OPERATION}"
                raise DeviceError(self._end_reason)
            other_rank = next(index for index, each in enumerate(operations) if each != operations[0])
            raise InputError(f"rank 0 {operations[0]}, but rank {other_rank} {operations[other_rank]}")

    def _find_mismatched_operations(self, operation: str) -> list[str] | None:
        """Return the operation of every rank, or None if all of them equal `operation`."""
        digest = hashlib.sha256(operation.encode()).digest()
        all_digests = bytearray(len(digest) * self.size)
        request, start = self.communicator.Iallgather(digest, all_digests), time.monotonic()
        while not request.Test():
            if time.monotonic() - start > SPIN_SECONDS:
                time.sleep(SPIN_SECONDS)
        return None if all_digests == digest * self.size else self.communicator.allgather(operation)

    def leave(self) -> None:
        """Leave the job at exit. Abort it after an uncaught exception; otherwise fail the others' next collective."""
        if os.getpid() != self._pid or self.mpi.Is_finalized():
            return
        if _has_uncaught_exception():
            self._abort()
        with contextlib.suppress(DeviceError), self.enter_collective(LEAVE_OPERATION):
            self._end_reason = f"rank {self.rank} {LEAVE_OPERATION}"

    def _abort(self) -> None:
        for output in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                output.flush()
        time.sleep(OUTPUT_FORWARDING_SECONDS)
        self.mpi.COMM_WORLD.Abort(1)


def _has_uncaught_exception() -> bool:
    """Return whether the interpreter is exiting because of an uncaught exception.

    Test runners and consoles also set `sys.last_traceback`, but their tracebacks lack the outermost frame.
    """
    trace = getattr(sys, "last_traceback", None)
    return (
        trace is not None and trace.tb_frame.f_back is None and trace.tb_frame.f_code.co_name in OUTERMOST_FRAME_NAMES
    )
