import sys
from collections.abc import Sequence

import attrs
import click

from kernelrt import debug
from kernelrt.cli.shared import (
    EXIT_FAULT_FOUND,
    ModelArguments,
    add_model_options,
    format_examples,
    join_truncated,
    json_option,
    print_json,
    print_table,
    print_text,
    show_progress,
)
from kernelrt.formatting import format_byte_count


@click.command(
    epilog=format_examples(
        "kernelrt check model.onnx --device npu",
        "kernelrt check model.onnx --device npu,cpu --precision must_keep_origin_dtype",
        "kernelrt check model.onnx --device ipu --dim batch=64",
    )
)
@add_model_options
@json_option
def command(model_args: ModelArguments, as_json: bool) -> None:
    """List every obstacle to running a model on a device.

    Operators, dtypes, placement and memory are all checked at once, and whatever can run is run once.
    The exit status is 1 if there is an obstacle.
    """
    arguments = {"model": model_args.graph, "feeds": model_args.explicit_feeds, **model_args.load_arguments}
    with show_progress(f"Checking {model_args.path.name}"):
        result = debug.check(**arguments)
    if as_json:
        print_json({"ok": result.ok} | attrs.asdict(result, recurse=False))
    else:
        _print_check_result(result)
    sys.exit(0 if result.ok else EXIT_FAULT_FOUND)


def _print_check_result(result: debug.Verdict) -> None:
    def format_memory(nbytes: int | None) -> str | None:
        return None if nbytes is None else format_byte_count(nbytes)

    if result.shares:
        rows = (
            (usage.device, usage.nodes, format_memory(usage.memory_used), format_memory(usage.memory))
            for usage in result.shares
        )
        print_table(["device", ">nodes", ">memory held", ">of"], rows)
        print_text()
    for reason, nodes in result.fallbacks.items():
        _print_entry("falls back", reason, nodes, "yellow")
    for blocker in result.obstacles:
        _print_entry(blocker.kind, blocker.message, blocker.nodes if blocker.kind != "node" else (), "red")
    if any(blocker.kind == "placement" for blocker in result.obstacles):
        print_text("To run the declined nodes on the CPU, add --device cpu after the others.")
    for skipped_check in result.unchecked:
        print_text(f"Not checked: {skipped_check}.")
    count = len(result.obstacles)
    input_types = join_truncated([f"{name} {input_type}" for name, input_type in result.inputs.items()])
    summary = f"{count or 'No'} obstacle{'s' * (count != 1)}{f', with {input_types}' * bool(input_types)}."
    print_text(summary, fg="green" if result.ok else "red", bold=True)


def _print_entry(kind: str, message: str, nodes: Sequence[str], colour: str) -> None:
    first, *rest = message.splitlines()
    print_text(f"{kind}: {first}", fg=colour)
    for line in [*rest, *[f"at {join_truncated([*map(repr, nodes)])}"] * bool(nodes)]:
        print_text(f"    {line}")
