from pathlib import Path
from typing import Any

import click

import kernelrt
from kernelrt.cli.shared import (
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
        "kernelrt dump model.onnx --inputs x.npz --out dump",
        "kernelrt dump model.onnx --out dump --all --nodes '/encoder/layer.0/*' --tensors both",
        "kernelrt dump model.onnx --out dump --device npu --nodes Conv --format raw",
    )
)
@add_model_options
@click.option(
    "--out",
    "-o",
    "output_directory",
    metavar="DIR",
    required=True,
    help="The output directory, which must not contain a dump.",
)
@click.option(
    "--all",
    is_flag=True,
    help="Disable fusion, so that every tensor is dumped. By default, a normal run's tasks are used.",
)
@click.option(
    "--nodes", "-n", metavar="PATTERN", multiple=True, help="Nodes, operators or tensors, by name or shell pattern."
)
@click.option("--iterations", metavar="0|5-8", default="0", help="Which runs to dump.", show_default=True)
@click.option(
    "--tensors",
    type=click.Choice(["outputs", "inputs", "both"]),
    default="outputs",
    help="Which tensors of the selected nodes to dump.",
)
@click.option(
    "--format",
    type=click.Choice(["host", "raw"]),
    default="host",
    help="host uses the model's shape and dtype; raw uses the device's layout and dtype.",
)
@json_option
def command(
    model_args: ModelArguments, output_directory: str, nodes: tuple[str, ...], as_json: bool, **settings: Any
) -> None:
    """Write a run's intermediate tensors to .npy files, with an index."""
    feeds, session = model_args.feeds, model_args.load_session()
    with show_progress("Dumping") as on_progress:
        dump = kernelrt.debug.dump(
            session, feeds, output_directory, on_progress, nodes=_split_patterns(model_args, nodes), **settings
        )
    if as_json:
        print_json(dump)
        return
    columns = ["file", "node", "tensor", "type", "stored as"]
    print_table(
        columns, ((e.file, e.node or e.kind, e.tensor, _format_type(e), _format_storage(e)) for e in dump.entries)
    )
    print_text(f"Wrote {len(dump.entries)} tensors and index.json to {dump.folder}.")
    if fused_away := dump.fused_away:
        print_text(f"Fusion eliminated {len(fused_away)} more, such as {fused_away[0]!r}. --all dumps them.")


def _split_patterns(model_args: ModelArguments, arguments: tuple[str, ...]) -> list[str]:
    """Split each of `arguments` at commas, unless it matches a node, operator or tensor as it is."""
    from kernelrt.runtime.dump.settings import DumpSettings

    _, unmatched = DumpSettings(Path(), arguments).select_nodes(
        node for graph in model_args.graph.walk() for node in graph.nodes
    )
    return [pattern for text in arguments for pattern in (text.split(",") if text in unmatched else [text])]


def _format_type(entry: kernelrt.debug.DumpEntry) -> str:
    return f"{entry.dtype}{list(entry.shape)}"


def _format_storage(entry: kernelrt.debug.DumpEntry) -> str:
    return f"{entry.stored_dtype} {entry.layout}" if entry.layout or entry.stored_dtype != entry.dtype else ""
