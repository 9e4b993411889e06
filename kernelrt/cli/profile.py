from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import kernelrt
from kernelrt.cli.shared import (
    ModelArguments,
    add_model_options,
    format_examples,
    json_option,
    print_json,
    print_note,
    print_table,
    print_text,
)
from kernelrt.cli.shared.profile_options import add_repeat_options, profile_model
from kernelrt.formatting import format_duration

if TYPE_CHECKING:
    from kernelrt.debug import Cost, OperatorProfile, Profile, TaskProfile

MAX_LISTED_NODES = 3
"""The maximum number of node names printed per task. A fused norm alone has nine nodes."""


@click.command(
    epilog=format_examples(
        "kernelrt profile model.onnx --dim seq=128",
        "kernelrt profile model.onnx --inputs x.npz --all",
        "kernelrt profile model.onnx --device npu --trace trace.json",
    )
)
@add_model_options
@add_repeat_options
@click.option(
    "--top", type=click.IntRange(min=1), metavar="N", default=15, help="How many of the slowest tasks to list."
)
@click.option("--all", "list_all", is_flag=True, help="List every task in order, with all its nodes.")
@click.option("--trace", metavar="FILE", help="Write Chrome trace JSON for Perfetto, a lane per stream and worker.")
@json_option
def command(
    model_args: ModelArguments, warmup: int, repeats: int, top: int, list_all: bool, trace: str | None, as_json: bool
) -> None:
    """Show where the time goes, per operator and per task."""
    trace_path = None if trace is None else model_args.resolve_output_path(trace)
    _, profile = profile_model(model_args, warmup, repeats)
    if trace_path:
        kernelrt.debug.write_trace(profile, trace_path)
    if as_json:
        print_json(_serialise_profile(profile))
    else:
        _print_operators(profile)
        _print_tasks(profile, None if list_all else top)
        _print_totals(profile)
    if trace_path:
        print_note(f"wrote {trace_path}; open it in Perfetto")


def _serialise_profile(profile: Profile) -> dict[str, Any]:
    import attrs

    def add_rates(_owner: object, _field: object, value: Any) -> Any:
        if not isinstance(value, kernelrt.debug.Cost):
            return value
        rates = {"gflops_per_second": value.gflops_per_second, "gigabytes_per_second": value.gigabytes_per_second}
        return attrs.asdict(value) | rates

    clocks = "run", "accounted", "host", "outside", "device", "unprofiled", "repeat"
    totals = *(f"{clock}_seconds" for clock in clocks), "measured", "estimated"
    result = {key: add_rates(None, None, getattr(profile, key)) for key in totals} | {
        "cautions": profile.list_warnings()
    }
    for key in "operators", "tasks":
        result[key] = [attrs.asdict(row, value_serializer=add_rates) for row in getattr(profile, key)]
    return result


def _get_cost_columns(profile: Profile) -> list[str]:
    return [*([">host", ">estimate"] if profile.estimated else [">time"]), ">share", ">GFLOP/s", ">GB/s"]


def _format_cost_cells(profile: Profile, rows: Sequence[TaskProfile | OperatorProfile]) -> list[list[str | None]]:
    """Format the time, percentage and rates of each of `rows`, using the device estimate if there is one."""

    def get_primary_cost(row: TaskProfile | OperatorProfile) -> Cost | None:
        return row.estimated if profile.estimated else row.measured

    task_seconds = sum(cost.seconds for cost in map(get_primary_cost, profile.tasks) if cost)
    total_seconds = task_seconds if profile.estimated else profile.accounted_seconds
    cells = []
    for row in rows:
        cost_cells: list[str | None] = [None] * 4
        if (cost := get_primary_cost(row)) and cost.seconds:
            rates = (f"{rate:.1f}" if rate else None for rate in (cost.gflops_per_second, cost.gigabytes_per_second))
            cost_cells = [format_duration(cost.seconds), f"{cost.seconds / total_seconds:.1%}", *rates]
        cells.append([format_duration(row.measured.seconds), *cost_cells] if profile.estimated else cost_cells)
    return cells


def _print_operators(profile: Profile) -> None:
    cells = _format_cost_cells(profile, profile.operators)
    rows = [[row.operator, row.tasks, *cost_cells] for row, cost_cells in zip(profile.operators, cells, strict=True)]
    percentage = None if profile.estimated else f"{profile.outside_seconds / profile.accounted_seconds:.1%}"
    outside: list[Any] = ["outside kernels", None, format_duration(profile.outside_seconds), percentage, None, None]
    rows.append(outside + [None] * bool(profile.estimated))
    print_table(["operator", ">tasks", *_get_cost_columns(profile)], rows, "By operator")


def _print_tasks(profile: Profile, top: int | None) -> None:
    from kernelrt.debug.performance.profiler import get_sort_key

    listed_tasks, title = list(enumerate(profile.tasks)), "Every task"
    if top is not None:
        listed_tasks = sorted(listed_tasks, key=lambda item: get_sort_key(item[1]), reverse=True)[:top]
        title = f"The slowest {len(listed_tasks)} of {len(profile.tasks)} tasks"
    rows = []
    for (index, task), cells in zip(
        listed_tasks, _format_cost_cells(profile, [task for _, task in listed_tasks]), strict=True
    ):
        nodes = task.nodes if top is None else task.nodes[:MAX_LISTED_NODES]
        more = f" and {len(task.nodes) - len(nodes)} more" * (nodes != task.nodes)
        operator = task.operator + f" ×{task.runs}" * (task.runs > 1)
        rows.append([index, *cells, operator, task.result, ", ".join(nodes) + more])
    print_text()
    print_table([">task", *_get_cost_columns(profile), "operator", "result", "nodes"], rows, title)


def _print_totals(profile: Profile) -> None:
    measured, *estimate = profile.format_totals()
    print_text(f"\n{measured}")
    if profile.unprofiled_seconds is not None:
        runs = profile.repeat_seconds
        print_text(
            f"The runs took from {format_duration(min(runs))} to {format_duration(max(runs))}. "
            f"Without profiling, a run took {format_duration(profile.unprofiled_seconds)}."
        )
    for line in profile.list_warnings():
        print_text(line)
    for line in estimate:
        print_text(line)
        print_text("The device is simulated: shares and rates are of the estimate, and host times of the simulation.")
