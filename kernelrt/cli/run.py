import click

from kernelrt import debug
from kernelrt.cli.shared import (
    ModelArguments,
    add_model_options,
    format_examples,
    json_option,
    print_json,
    print_note,
    print_table,
    show_progress,
)


@click.command(
    epilog=format_examples(
        "kernelrt run model.onnx --inputs x.npz --out y.npz",
        "kernelrt run model.onnx -i ids=ids.npy -i mask=mask.npy --fetch hidden",
        "kernelrt run model.onnx -i x=image.bin --shape x=1x3x224x224 --device npu",
        "kernelrt run model.onnx --dim seq=128 --save-inputs x.npz",
    )
)
@add_model_options
@click.option("--out", "-o", metavar="FILE", help="Write the results to .npz, or a single one to .npy or .pb.")
@click.option("--fetch", metavar="TENSOR", multiple=True, help="Return this tensor instead of the outputs.")
@click.option("--save-inputs", metavar="FILE", help="Write the inputs too, to run them again or elsewhere.")
@click.option(
    "--timeout", type=click.FloatRange(min=0), metavar="SECONDS", help="Abort the run after this many seconds."
)
@json_option
def command(
    model_args: ModelArguments,
    out: str | None,
    fetch: tuple[str, ...],
    save_inputs: str | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Run a model once, and summarise or save its outputs."""
    from kernelrt.debug.inputs.tensor_io import check_writable

    if out is not None:
        check_writable(model_args.resolve_output_path(out), len(set(fetch) or model_args.graph.outputs))
    if save_inputs is not None:
        if (
            out is not None
            and model_args.resolve_output_path(out).resolve() == model_args.resolve_output_path(save_inputs).resolve()
        ):
            raise click.UsageError(f"--out and --save-inputs must be different files, but both are {out}")
        debug.write_tensors(model_args.resolve_output_path(save_inputs), model_args.feeds)
    feeds = model_args.feeds
    with model_args.load_session() as session, show_progress("Running"):
        results = debug.run(session, feeds, out and model_args.resolve_output_path(out), fetch or None, timeout)
    if as_json:
        print_json({"outputs": results})
        return
    rows = (
        (x.name, f"{x.dtype}{list(x.shape)}", *map(_format_statistic, (x.min, x.mean, x.max)), x.nans, x.infinities)
        for x in results
    )
    print_table(["output", "type", ">min", ">mean", ">max", ">nan", ">inf"], rows)
    if out is not None:
        print_note(f"wrote {out}")


def _format_statistic(value: float | None) -> str | int | None:
    return f"{value:.5g}" if isinstance(value, float) else value
