"""The model, device and inputs specified on the command line."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

import kernelrt
from kernelrt.cli.shared.output import join_truncated, print_note, show_progress
from kernelrt.errors import InputError

if TYPE_CHECKING:
    from kernelrt.graph import KernelGraph


@attrs.frozen(slots=False)
class ModelArguments:
    """The parsed model options. The file, graph and feeds are loaded lazily, on first access."""

    model: str
    """The MODEL argument: a path or an hf:// URL."""
    devices: Sequence[str] | None
    settings: Sequence[str]
    threads: int | None
    inputs: Sequence[str]
    dims: Mapping[str, int]
    shapes: Mapping[str, tuple[int, ...]]
    seed: int
    make_missing: bool

    @functools.cached_property
    def path(self) -> Path:
        """The local path of the model file."""
        return kernelrt.debug.model_path(self.model)

    @functools.cached_property
    def graph(self) -> KernelGraph:
        return kernelrt.graph.KernelGraph.from_onnx(self.path)

    @functools.cached_property
    def options(self) -> Any:
        """The device-specific options, such as NpuOptions, or None if no option was set."""
        from kernelrt.cli.shared.device_options import parse_device_options

        return parse_device_options(self.devices, self.settings)

    @functools.cached_property
    def feeds(self) -> dict[str, Any]:
        """All input values: read from the `--inputs` files if there are any, and otherwise generated."""
        from kernelrt.debug.inputs.input_generator import format_types
        from kernelrt.runtime.feed_validation import get_required_inputs

        provided = kernelrt.debug.read_inputs(self.graph, self.inputs, self.shapes, self.dims)
        missing = [spec for spec in get_required_inputs(self.graph) if spec.name not in provided]
        missing = [spec for spec in missing if not (spec.container and spec.container.HasField("optional_type"))]
        if missing and self.inputs and not self.make_missing:
            names = ", ".join(repr(spec.name) for spec in missing)
            raise InputError(f"no --inputs file provides input {names}; pass one, or add --make-missing")
        feeds = kernelrt.debug.make_inputs(self.graph, self.dims, self.shapes, self.seed, provided)
        if missing:
            types = format_types({spec.name: feeds[spec.name] for spec in missing})
            listing = join_truncated([f"{name} {kind}" for name, kind in types.items()])
            print_note(f"generated inputs (seed {self.seed}): {listing}")
        return feeds

    @property
    def explicit_feeds(self) -> dict[str, Any] | None:
        """`feeds` if any of `--inputs`, `--dim` or `--shape` was passed, and otherwise None."""
        return self.feeds if self.inputs or self.dims or self.shapes else None

    @property
    def load_arguments(self) -> dict[str, Any]:
        """The keyword arguments for `kernelrt.load`: device, threads, options and seed."""
        return {"device": self.devices, "threads": self.threads, "options": self.options, "seed": self.seed}

    def load_session(self, **overrides: Any) -> kernelrt.Session:
        """Load a new session. `overrides` replace entries of `load_arguments`."""
        with show_progress(f"Compiling {self.path.name}"):
            return kernelrt.load(self.graph, **self.load_arguments | overrides)

    def resolve_output_path(self, path: str | os.PathLike[str]) -> Path:
        """Return `path` expanded, after checking that it can be a regular file and is not the model or an input."""
        from kernelrt.debug.inputs.model_files import is_source_file
        from kernelrt.debug.inputs.tensor_io import resolve_input_files

        path = Path(path).expanduser()
        if path.exists() and not path.is_file():  # an atomic write would replace a device file or a pipe
            raise InputError(f"output path {path} is {'a directory' if path.is_dir() else 'not a regular file'}")
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: directory {path.parent} does not exist")
        source_paths = [*self.graph.files, *(file for _, file in resolve_input_files(self.graph, self.inputs))]
        if is_source_file(path, source_paths):
            raise InputError(f"{path} is a file that this command reads; choose another output path")
        return path
