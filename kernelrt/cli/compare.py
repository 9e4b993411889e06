import re
import shlex
import sys
from pathlib import Path
from typing import Any

import click

import kernelrt
from kernelrt.cli.shared import (
    EXIT_FAULT_FOUND,
    ModelArguments,
    add_model_options,
    format_examples,
    json_option,
    print_json,
    print_table,
    print_text,
    show_progress,
)


@click.command(
    epilog=format_examples(
        "kernelrt compare model.onnx --device npu --inputs x.npz",
        "kernelrt compare model.onnx --device npu --precision force_fp16 --against cpu",
        "kernelrt compare model.onnx --against yesterday/ --bisect",
    )
)
@add_model_options
@click.option(
    "--against",
    metavar="DEVICE|DIR",
    default="numpy",
    help="Another device, or a dump directory, whose inputs are then used.  [default: the NumPy reference]",
)
@click.option(
    "--iteration",
    type=click.IntRange(min=0),
    metavar="N",
    help="The iteration of the dump to compare.  [default: its first]",
)
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    metavar="ERROR",
    help="The relative L2 error that one node may add. Outputs may have ten times that.  [default: the device's]",
)
@click.option("--bisect", is_flag=True, help="Find the pass and the rule that change the result.")
@click.option("--remedy/--no-remedy", default=True, help="Search for nodes that fix the fault if run in float32.")
@click.option(
    "--worst", type=click.IntRange(min=0), metavar="N", help="List only the N largest own errors, and faults."
)
@json_option
def command(model_args: ModelArguments, against: str, worst: int | None, as_json: bool, **settings: Any) -> None:
    """Find the first node that is out of tolerance or not finite. Exits with 1 if there is one."""
    reference = _parse_reference(against)
    feeds = model_args.explicit_feeds if isinstance(reference, Path) else model_args.feeds
    load_arguments = model_args.load_arguments
    with show_progress("Comparing") as on_progress:
        comparison = kernelrt.debug.compare(
            model_args.graph, feeds, against=reference, progress=on_progress, **load_arguments, **settings
        )
    if as_json:
        print_json(comparison)
    else:
        _print_rows(comparison, worst)
        _print_conclusion(comparison, settings["bisect"])
    sys.exit(EXIT_FAULT_FOUND if comparison.culprit else 0)


def _parse_reference(against: str) -> Path | list[str] | None:
    """Parse `--against` into a dump directory, a list of device names, or None for the NumPy reference.

    A directory with a device's name, such as `cpu`, counts as a dump only if it contains index.json.
    """
    if against.lower() == "numpy":
        return None
    path, kinds = Path(against), kernelrt.runtime.KernelRuntimeManager.instance().list_kinds()
    is_device = any(kind.startswith(re.split("[:,]", against.lower())[0]) for kind in kinds)
    is_dump = (path / "index.json").exists() or (not is_device and (path.exists() or "/" in against))
    return path if is_dump else against.split(",")


def _print_rows(comparison: kernelrt.debug.Comparison, worst: int | None) -> None:
    largest = set(sorted(comparison.tensors, key=lambda row: -(row.own or 0))[:worst])
    is_split = len({row.device for row in comparison.tensors}) > 1
    columns = ["node", "operator", *["device"] * is_split, "type", ">accumulated", ">own", ">largest diff", ""]
    rows = (
        (
            row.node,
            row.op_type,
            *[row.device] * is_split,
            f"{row.dtype}{list(row.shape)}",
            *map(_format_error, (row.accumulated, row.own, row.largest_difference)),
            "FAULT" * bool(row.problem),
        )
        for row in comparison.tensors
        if row in largest or row.problem
    )
    print_table(columns, rows, f"{comparison.device} against {comparison.reference}")


def _format_error(error: float | None) -> str:
    return "" if error is None else f"{error:.1e}" if error else "0"


def _print_conclusion(comparison: kernelrt.debug.Comparison, bisected: bool) -> None:
    print_text("\n".join(["", *comparison.notes]))
    if (culprit := comparison.culprit) is None:
        error = _format_error(comparison.output_error)
        summary = f"The outputs' error is {error}." if error else "No output is among them."
        print_text(f"All {len(comparison.tensors)} tensors are within tolerance. {summary}", fg="green")
        return
    if comparison.rewrite:
        print_text(f"Rewrite: {comparison.rewrite}.")
    elif bisected and culprit.cause != "model":
        is_kernel = culprit.task and culprit.cause in ("node", "fusion")
        advice = f", so look at the kernel of the task {culprit.task!r}" if is_kernel else ""
        print_text(f"No rewrite changes the result{advice}.")
    if culprit.cause == "fusion" and culprit.fused_with:
        print_text(f"Its task also computes {', '.join(map(repr, culprit.fused_with))}.")
    if remedy := comparison.remedy:
        setting = shlex.quote(f"{remedy.option}={','.join(remedy.nodes)}")
        print_text(f"Remedy: -O {setting}")
        error = _format_error(remedy.error) or "unknown"
        print_text(f"  With it every node is within tolerance, and the outputs' error is {error}.")
    print_text(f"First fault: node {culprit}.", fg="red", bold=True)
