"""The click options that specify a model, its device and its inputs."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import click

from kernelrt.cli.shared.model_arguments import ModelArguments

json_option = click.option("--json", "as_json", is_flag=True, help="Print machine-readable JSON.")


def format_examples(*lines: str) -> str:
    """Format example command `lines` as an epilog that click does not rewrap."""
    return "\n  ".join(["\b\nExamples:", *lines])


def _parse_size(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", digits := text.strip().replace("_", "")):
        raise click.BadParameter(f"{text!r} is not a size; expected a non-negative integer of at most 18 digits")
    return int(digits)


def _parse_assignments(texts: Sequence[str], example: str) -> Iterator[tuple[str, str]]:
    """Yield each (name, value) pair in `texts`, such as "a=1,2,b=3". `example` is shown in the error message."""
    for text in (part for argument in texts for part in re.split(r"(?<=[0-9]),(?=[^,]+=)", argument)):
        name, _, value = text.strip().rpartition("=")
        if not name:
            raise click.BadParameter(f"expected NAME=VALUE, such as {example}, got {text!r}")
        yield name, value


def _parse_dims(_context: click.Context, _parameter: click.Parameter, texts: Sequence[str]) -> dict[str, int]:
    return {name: _parse_size(size) for name, size in _parse_assignments(texts, "seq=128")}


def _parse_shapes(
    _context: click.Context, _parameter: click.Parameter, texts: Sequence[str]
) -> dict[str, tuple[int, ...]]:
    pairs = _parse_assignments(texts, "x=1x3x224x224")
    return {name: tuple(map(_parse_size, re.split("[xX×,_]", sizes))) if sizes else () for name, sizes in pairs}


_MODEL_OPTIONS = [
    click.argument("model"),
    click.option(
        "--device",
        "-d",
        "devices",
        metavar="NAME",
        multiple=True,
        help="A device such as npu:1, or several in order of preference, such as npu,cpu.  [default: cpu]",
    ),
    click.option("--option", "-O", "settings", metavar="KEY=VALUE", multiple=True, help="A device-specific option."),
    click.option("--precision", metavar="MODE", help="Short for -O precision=MODE."),
    click.option("--keep-fp32", metavar="NODES", multiple=True, help="Short for -O keep_fp32=NODE,NODE."),
    click.option("--threads", type=click.IntRange(min=1), metavar="N", help="[default: every core]"),
    click.option(
        "--inputs",
        "-i",
        metavar="[NAME=]FILE",
        multiple=True,
        help="An .npz, .npy, ONNX .pb or raw file. Without any, valid inputs are generated.",
    ),
    click.option("--make-missing", is_flag=True, help="Generate the inputs that the files lack."),
    click.option(
        "--dim", "dims", metavar="NAME=N", multiple=True, callback=_parse_dims, help="A named size, such as seq=128."
    ),
    click.option(
        "--shape",
        "shapes",
        metavar="NAME=AxB",
        multiple=True,
        callback=_parse_shapes,
        help="An input's complete shape, such as x=1x3x224x224.",
    ),
    click.option(
        "--seed",
        type=click.IntRange(min=0),
        metavar="N",
        default=0,
        help="Seeds generated inputs and random operators.",
    ),
]


def add_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add MODEL and the device and input options to `command`, which receives them as one `ModelArguments`."""

    @functools.wraps(command)
    def invoke_command(precision: str | None, keep_fp32: Sequence[str], **parameters: Any) -> None:
        parameters["settings"] += (f"precision={precision}",) * (precision is not None)
        parameters["settings"] += tuple(f"keep_fp32={nodes}" for nodes in keep_fp32)
        parameters["devices"] = [name for names in parameters["devices"] for name in names.split(",")] or None
        command(
            ModelArguments(**{name: parameters.pop(name) for name in attrs.fields_dict(ModelArguments)}), **parameters
        )

    return functools.reduce(lambda function, option: option(function), reversed(_MODEL_OPTIONS), invoke_command)
