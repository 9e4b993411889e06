import textwrap
from typing import Any

import click

from kernelrt import debug
from kernelrt.atomic_write import open_atomic_writer
from kernelrt.cli.shared import (
    ModelArguments,
    add_model_options,
    format_examples,
    join_truncated,
    json_option,
    print_json,
    print_note,
    print_table,
    print_text,
    show_progress,
)
from kernelrt.cli.shared.output import escape_unprintable
from kernelrt.formatting import format_byte_count

FORMATS_BY_SUFFIX = {".dot": "dot", ".gv": "dot", ".onnx": "onnx"}


@click.command(
    epilog=format_examples(
        "kernelrt inspect model.onnx --dim seq=128",
        "kernelrt inspect model.onnx --stage list",
        "kernelrt inspect model.onnx --stage simplifying --out simplified.onnx",
        "kernelrt inspect model.onnx --stage tasks --format dot | dot -Tsvg > tasks.svg",
        "kernelrt inspect model.onnx --stage ir --task 3",
    )
)
@add_model_options
@click.option("--stage", metavar="NAME", help="Show model, lowered, a pass, tasks, memory or ir; or list them.")
@click.option("--task", type=click.IntRange(min=0), metavar="N", help="The task whose kernel --stage ir shows.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["text", "dot", "onnx"]),
    help="[default: from the suffix of --out, or text]",
)
@click.option("--out", "-o", metavar="FILE", help="Write the stage to a file.")
@json_option
def command(
    model_args: ModelArguments,
    stage: str | None,
    task: int | None,
    output_format: str | None,
    out: str | None,
    as_json: bool,
) -> None:
    """Describe a model, or show it at any stage of compiling."""
    path = None if out is None else model_args.resolve_output_path(out)
    if stage in (None, "list") and (output_format or path or task is not None):
        raise click.UsageError("--format, --out and --task need a stage, such as --stage tasks")
    if as_json and (output_format or path):
        raise click.UsageError("--json cannot be combined with --format or --out")
    if output_format == "onnx" and path is None:
        raise click.UsageError("--format onnx needs --out")
    arguments = {"model": model_args.graph, "feeds": model_args.explicit_feeds, **model_args.load_arguments}
    with show_progress(f"Compiling {model_args.path.name}"):
        inspection = debug.inspect(**arguments, compile=stage != "model")
    if stage is None:
        print_json(inspection.summary) if as_json else _print_summary(inspection.summary)
        return
    if stage == "list":
        print_json(inspection.stages) if as_json else print_table([">", "stage"], enumerate(inspection.stages))
    elif as_json:
        print_json(_serialise_stage(inspection, inspection.resolve_stage(stage), task))
    elif path is None:
        print_text(str(inspection.show(stage, output_format or "text", task)))
    else:
        content = inspection.show(stage, output_format or FORMATS_BY_SUFFIX.get(path.suffix.lower(), "text"), task)
        with open_atomic_writer(path) as file:
            file.write(content if isinstance(content, bytes) else f"{escape_unprintable(content)}\n".encode())
        print_note(f"wrote {path}")
    if inspection.summary.problem and stage != "model":
        print_note(f"The output is incomplete, because the model failed: {inspection.summary.problem}")


def _serialise_stage(inspection: debug.Inspection, stage: str, task: int | None) -> dict[str, Any]:
    if stage == "ir" or task is not None:
        return {"stage": stage, "task": task, "ir": inspection.show(stage, task=task)}
    if stage == "memory":
        return {"stage": stage, "tensors": inspection.list_allocations()}
    return {"stage": stage, "nodes": inspection.list_nodes(stage)}


def _print_summary(summary: debug.Summary) -> None:
    for kind, specs in ("input", summary.inputs), ("output", summary.outputs):
        print_table([kind, "type"], ((spec.name, spec.type_text) for spec in specs))
        print_text()
    operators = ", ".join(f"{name}\N{NO-BREAK SPACE}{count}" for name, count in summary.operators.items())
    fields = {
        "opsets": ", ".join(f"{domain} {version}" for domain, version in summary.opsets.items()),
        "nodes": f"{sum(summary.operators.values()):,}: {operators}",
        "parameters": f"{summary.parameters:,} in {format_byte_count(summary.weight_bytes)}",
    }
    if (cost := summary.cost) is None:
        fields["cannot run"] = str(summary.problem)
    else:
        fields |= {
            "a run with": join_truncated([f"{name} {kind}" for name, kind in cost.inputs.items()]) or "no inputs",
            "work": f"{_format_flops(cost.flops)}, over {format_byte_count(cost.bytes_moved)} read and written",
            "tasks": f"{cost.tasks:,}, of {cost.kernels} kernels"
            + f", in {cost.segments} segments" * (cost.segments > 1),
            "arena": format_byte_count(cost.arena_bytes),
        }
    for name, text in fields.items():
        lines = textwrap.fill(
            text, 110, initial_indent=f"{name:12}", subsequent_indent=" " * 12, break_long_words=False
        )
        print_text(lines.replace("\N{NO-BREAK SPACE}", " "))


def _format_flops(flops: int) -> str:
    power = min((len(str(flops)) - 1) // 3, 5)
    return f"{flops / 1000**power:.4g} {' kMGTP'[power].strip()}FLOP"
