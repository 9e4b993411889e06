"""The FLOPs and bytes of a task and of a model. `kernelrt.runtime.counting` says how they are counted."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from kernelrt.runtime.counting import StepCounter, Workload
from kernelrt.runtime.execution.launch import OBSERVER, Launch
from kernelrt.runtime.execution.runner import Feeds
from kernelrt.runtime.session import Session


def run_with_observer(
    session: Session, feeds: Feeds, observe_launch: Callable[[Launch], AbstractContextManager[None]]
) -> None:
    """Run `session` on `feeds`, with each launch wrapped in the context manager that `observe_launch` returns."""
    with OBSERVER.set(observe_launch):
        session.run(feeds)


def count_task_workloads(launch: Launch) -> list[Workload]:
    """Return the FLOPs and bytes of each task of `launch`."""
    counter = StepCounter(launch.frame.symbols)
    return [counter.workload(task.step) for task in launch.variant.tasks.tasks]


def model_workload(session: Session, feeds: Feeds) -> Workload:
    """Return the total FLOPs and bytes of one run of `session` on `feeds`.

    The model is run, because data can determine sizes and branches. Errors of `Session.run` propagate.
    """
    workloads: list[Workload] = []

    @contextlib.contextmanager
    def observe_launch(launch: Launch) -> Iterator[None]:
        workloads.extend(count_task_workloads(launch))
        yield

    run_with_observer(session, feeds, observe_launch)
    return sum(workloads, Workload())
