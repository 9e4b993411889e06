"""The options and the profiling run that the `profile` and `report` commands share."""

from collections.abc import Callable

import click

import kernelrt
from kernelrt.cli.shared.model_arguments import ModelArguments
from kernelrt.cli.shared.output import show_progress


def add_repeat_options(command: Callable[..., None]) -> Callable[..., None]:
    warmup = click.option(
        "--warmup", type=click.IntRange(min=0), metavar="N", default=2, show_default=True, help="Untimed warm-up runs."
    )
    repeats_help = "Runs to time. Each task gets its median."
    repeats = click.option(
        "--repeats", type=click.IntRange(min=1), metavar="N", default=9, show_default=True, help=repeats_help
    )
    return warmup(repeats(command))


def profile_model(
    model_args: ModelArguments, warmup: int, repeats: int
) -> tuple[kernelrt.Session, kernelrt.debug.Profile]:
    feeds, session = model_args.feeds, model_args.load_session()
    with show_progress("Profiling") as on_progress:
        return session, kernelrt.debug.profile(session, feeds, warmup=warmup, repeats=repeats, progress=on_progress)
