import click

from kernelrt import debug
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
from kernelrt.formatting import format_duration


@click.command(
    epilog=format_examples(
        "kernelrt bench model.onnx --dim batch=8 --threads 4",
        "kernelrt bench model.onnx --inputs x.npz --vs onnxruntime,openvino",
        "kernelrt bench model.onnx --runs 1000 --json",
    )
)
@add_model_options
@click.option("--vs", metavar="ENGINES", multiple=True, help="Also time onnxruntime or openvino, where installed.")
@click.option("--seconds", type=click.FloatRange(min=0), default=2, metavar="S", help="Time per engine.  [default: 2]")
@click.option("--runs", type=click.IntRange(min=1), metavar="N", help="Time N runs instead of --seconds.")
@json_option
def command(model_args: ModelArguments, vs: tuple[str, ...], seconds: float, runs: int | None, as_json: bool) -> None:
    """Time a model: the latency to its first output, and percentiles of later runs."""
    engines = [name.strip().lower() for names in vs for name in names.split(",")]
    arguments = {"model": model_args.path, "feeds": model_args.feeds, **model_args.load_arguments}
    with show_progress(f"Timing {model_args.path.name}") as on_progress:
        result = debug.bench(**arguments, seconds=seconds, runs=runs, vs=engines, on_progress=on_progress)
    print_json(result) if as_json else _print_benchmark(result)


def _print_benchmark(result: debug.Benchmark) -> None:
    columns = ["engine", ">first answer", ">runs", ">min", ">p50", ">p90", ">p99", ">max"]
    columns += [">p50 ÷ kernelrt's", ">difference"] * (len(result.timings) > 1)
    rows = []
    for timing in result.timings:
        row = [
            timing.engine,
            format_duration(timing.first_answer),
            timing.runs,
            *map(format_duration, (timing.min, timing.p50, timing.p90, timing.p99, timing.max)),
        ]
        row += [
            f"{timing.p50 / result.timings[0].p50:.2f}",
            None if timing.difference is None else f"{timing.difference:.1e}",
        ]
        rows.append(row[: len(columns)])
    print_table(columns, rows, f"{', '.join(result.devices)}, {result.threads} thread{'s' * (result.threads > 1)}")
    for engine, reason in result.failures.items():
        print_text(f"{engine}: {reason}", fg="yellow")
    count = result.kernels_generated
    print_text(f"The first answer compiled {count} kernels." if count else "The first answer found its kernels cached.")
    if result.simulated:
        print_text("The device is simulated, so kernelrt's times are the simulation's on this machine.")
    if result.device_seconds is not None:
        print_text(f"A cost model estimates {format_duration(result.device_seconds)} for its tasks on the real device.")
