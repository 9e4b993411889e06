"""Prints tables and JSON to standard output, and notes and progress to standard error.

Names come from an untrusted model file, so they are never interpreted as markup, and their control characters are
escaped.
"""

import contextlib
import enum
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import click

UNPRINTABLE = re.compile("[\0-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""Characters that a terminal would interpret or could not encode, except the line feed."""

MAX_LISTED_NAMES = 5
"""The maximum number of names printed on one line. JSON output is never truncated."""


def escape_unprintable(text: str) -> str:
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def print_text(text: str = "", **style: Any) -> None:
    """Print `text`, escaped. `style` holds keywords of `click.style`, and applies only on a terminal."""
    encoding = sys.stdout.encoding or "utf-8"
    text = escape_unprintable(text).encode(encoding, "backslashreplace").decode(encoding)
    click.echo(click.style(text, **style) if style else text)


def print_note(text: str) -> None:
    """Print `text` to standard error, apart from the command's result."""
    click.echo(escape_unprintable(text), err=True)


def print_table(columns: Sequence[str], rows: Iterable[Iterable[object]], title: str | None = None) -> None:
    """Print `rows` under `columns`. A ">" prefix right-aligns a column. Cells are never truncated; None is blank."""
    from rich.cells import cell_len

    lines = [[column.removeprefix(">") for column in columns]]
    lines += [
        ["" if cell is None else escape_unprintable(str(cell)).replace("\n", r"\n") for cell in row] for row in rows
    ]
    widths = [max(map(cell_len, cells)) for cells in zip(*lines, strict=True)]

    # rich's Table takes seconds for a few thousand rows, and wraps long names, which users need to copy intact.
    def format_row(cells: Sequence[str]) -> str:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True))
        parts = zip(columns, cells, gaps, strict=True)
        return "  ".join(gap + cell if column.startswith(">") else cell + gap for column, cell, gap in parts).rstrip()

    if title:
        print_text(title, bold=True)
    print_text(format_row(lines[0]), dim=True)
    if lines[1:]:
        print_text("\n".join(map(format_row, lines[1:])))


def print_json(result: object) -> None:
    """Print `result` as strict JSON: attrs instances as objects, and non-finite floats as "nan", "inf" or "-inf"."""
    click.echo(json.dumps(_to_json_value(result), indent=2, allow_nan=False))


def _to_json_value(value: Any) -> Any:
    import attrs
    import numpy as np

    match value:
        case float() if not math.isfinite(value):
            return str(value)
        case enum.Enum():
            return value.name.lower()
        case None | str() | int() | float():
            return value
        case np.ndarray() | np.generic():
            return _to_json_value(value.tolist())
        case Mapping():
            return {str(key): _to_json_value(item) for key, item in value.items()}
        case list() | tuple() | set() | frozenset():
            return [*map(_to_json_value, value)]
        case os.PathLike():
            return os.fspath(value)
        case _ if attrs.has(type(value)):
            return {
                field.name: _to_json_value(getattr(value, field.name))
                for field in attrs.fields(type(value))
                if field.repr
            }
    return str(value)


@contextlib.contextmanager
def show_progress(description: str) -> Iterator[Callable[[float, float], None]]:
    """Show a progress bar on a terminal while the block runs. Yield a callback that takes (done, total)."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import progress as bars
    from rich.console import Console

    label = bars.TextColumn("{task.description}", markup=False)
    columns = label, bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn()
    # Redrawing takes the GIL and could disturb a measurement, so the refresh rate is low.
    with bars.Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=2, redirect_stdout=False
    ) as bar:
        task = bar.add_task(escape_unprintable(description), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def join_truncated(names: Sequence[str]) -> str:
    """Join the first MAX_LISTED_NAMES of `names`, as in "a, b, c, d, e and 7 more"."""
    return ", ".join(names[:MAX_LISTED_NAMES]) + f" and {len(names) - MAX_LISTED_NAMES} more" * (
        len(names) > MAX_LISTED_NAMES
    )
