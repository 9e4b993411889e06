"""Dumps a session's runs."""

import os
from collections.abc import Callable
from typing import Any

from kernelrt.errors import InputError
from kernelrt.runtime.device_api.device_selection import resolve_devices
from kernelrt.runtime.dump.file_format import Dump, DumpDirectory, DumpEntry
from kernelrt.runtime.dump.settings import DumpSettings
from kernelrt.runtime.dump.writer import Dumper
from kernelrt.runtime.execution.runner import Feeds
from kernelrt.runtime.session import Session

MAX_RUNS = 100_000
"""The limit on the iteration index, because every run up to the last selected iteration must be executed."""


def dump(
    session: Session,
    feeds: Feeds,
    output_directory: str | os.PathLike[str],
    progress: Callable[[int, int], None] = lambda done, total: None,
    **settings: Any,
) -> Dump:
    """Run `session` on `feeds`, and write its tensors to `output_directory` as its tasks complete them.

    `settings` are fields of DumpSettings. The model runs once, or up to the last of `iterations`. `progress` is called
    with (done, total). Raises InputError if a setting is invalid or the directory already contains a dump.
    """
    dump_settings = DumpSettings(output_directory, **settings)
    run_count = max(interval.stop for interval in dump_settings.iterations or [range(1)])
    if run_count > MAX_RUNS:
        raise InputError(f"iterations must be below {MAX_RUNS:,}, got iteration {run_count - 1}")
    devices = resolve_devices(list(dict.fromkeys(program.device_context.memory.device for program in session.programs)))
    layouts = {name: layout for device in devices for name, layout in device.layouts.items()}
    dumper, directory = Dumper.from_settings(session.graph, layouts, dump_settings), DumpDirectory(dump_settings.path)
    entries: list[DumpEntry] = []
    fused_away: dict[str, None] = {}
    for iteration in range(run_count):
        progress(iteration, run_count)
        if not dump_settings.has_iteration(iteration):
            session.run(feeds)
            continue
        with dumper.record_run(directory, iteration, feeds) as get_dump:
            session.run(feeds)
        entries += (part := get_dump()).entries
        fused_away |= dict.fromkeys(part.fused_away)
    return Dump(directory.path, tuple(entries), tuple(fused_away))
