import click

import kernelrt
from kernelrt.cli.shared import (
    ModelArguments,
    add_model_options,
    format_examples,
    json_option,
    print_json,
    print_text,
    show_progress,
)
from kernelrt.cli.shared.profile_options import add_repeat_options, profile_model


@click.command(
    epilog=format_examples(
        "kernelrt report model.onnx --out report.html",
        "kernelrt report model.onnx --device npu,cpu --inputs x.npz --out report.html",
    )
)
@add_model_options
@add_repeat_options
@click.option("--out", "-o", metavar="FILE", required=True, help="The HTML file to write.")
@json_option
def command(model_args: ModelArguments, warmup: int, repeats: int, out: str, as_json: bool) -> None:
    """Write one page with the timeline, memory map, roofline, placement and tasks.

    The page is self-contained, and makes no network requests.
    """
    output_path = model_args.resolve_output_path(out)
    session, profile = profile_model(model_args, warmup, repeats)
    with show_progress("Measuring the host's peak rates"):
        kernelrt.debug.report(session, model_args.feeds, output_path, title=model_args.model, profile=profile)
    if as_json:
        totals = {key: getattr(profile, key) for key in ("run_seconds", "outside_seconds", "device_seconds")}
        print_json({"report": output_path, "tasks": len(profile.tasks), **totals, "cautions": profile.list_warnings()})
    else:
        print_text("\n".join([*profile.format_totals(), *profile.list_warnings(), f"wrote {output_path}"]))
