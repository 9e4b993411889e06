"""The two ways to intercept the launch of a segment: an observer that wraps it, and a queue that defers it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from kernelrt.runtime.execution.execution_frame import Frame

if TYPE_CHECKING:
    from kernelrt.runtime.compilation.variants import Variant


@attrs.frozen(eq=False)
class Launch:
    """One segment of a run, ready to execute: `frame` is bound, and holds the addresses of the arrays in `slots`."""

    variant: Variant
    frame: Frame
    slots: Mapping[int, Any]

    def run(self, deadline: float | None = None) -> None:
        observe = OBSERVER.get()
        with observe(self) if observe else nullcontext():
            if self.frame.task_by_task:
                self.frame.run_task_by_task(deadline)
            else:
                self.frame.execute(deadline)


OBSERVER: ContextVar[Callable[[Launch], AbstractContextManager[None]] | None] = ContextVar("observer", default=None)
"""A tool's context manager, which is entered around each launch that this thread runs. No run is then replayed."""


class Queue(Protocol):
    """Receives the last segment of one run, to execute it after earlier work."""

    def wait_for_feeds(self) -> None:
        """Block until the host may read the run's feeds."""

    def submit(self, frame: Frame, arrays: object) -> None:
        """Queue `frame` with its current sizes and addresses, and keep `arrays` alive until it has run."""

    def run_on_caller(self, run: Callable[[], None]) -> None:
        """Wait for earlier work, and call `run` on this thread."""
