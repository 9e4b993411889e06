"""Dump settings, which come from Python, the command line, or the file that KERNELRT_DUMP names."""

import difflib
import fnmatch
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import attrs

from kernelrt.errors import InputError
from kernelrt.graph import Node

MAX_SETTINGS_BYTES = 16 << 20
"""The maximum size of a settings file. It is enough to list every node of a very large model."""


def _reject_setting(key: str, value: Any, expected: str) -> NoReturn:
    raise InputError(f"the dump setting {key!r} is {value!r}, but must be {expected}")


def _parse_path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in os.fspath(value):
        _reject_setting("path", value, "a directory path")
    return Path(value)


def _parse_patterns(value: Any) -> tuple[str, ...]:
    patterns = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        _reject_setting("nodes", value, "a list of names or patterns")
    return patterns


def _parse_iterations(value: Any) -> tuple[range, ...] | None:
    if value is None or value == "all":
        return None
    ranges = []
    for part in value if isinstance(value, list | tuple) and value else re.split("[|,]", str(value)):
        if isinstance(part, range):
            ranges.append(part)
            continue
        bounds = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?", str(part))
        if not bounds or not (iteration_range := range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1)):
            _reject_setting("iterations", value, '"all", or indices and ascending ranges like "0|5-8"')
        ranges.append(iteration_range)
    return tuple(ranges)


def _create_validator(is_valid: Callable[[Any], bool], expected: str) -> Any:
    def validate_field(_: object, field: attrs.Attribute[Any], value: Any) -> None:
        if not is_valid(value):
            _reject_setting(field.name, value, expected)

    return validate_field


def _create_choice_validator(*choices: str) -> Any:
    return _create_validator(lambda value: value in choices, " or ".join(f'"{choice}"' for choice in choices))


@attrs.frozen
class DumpSettings:
    """The settings of a dump. The fields are the keys of a settings file."""

    path: Path = attrs.field(converter=_parse_path)
    """The output directory."""
    nodes: tuple[str, ...] = attrs.field(default=(), converter=_parse_patterns)
    """Names or shell patterns that match a node's name, operator type or outputs. If empty, all nodes match."""
    iterations: tuple[range, ...] | None = attrs.field(default=None, converter=_parse_iterations)
    """The zero-based runs to dump, written as "all" or like "0|5-8"."""
    tensors: str = attrs.field(default="outputs", validator=_create_choice_validator("outputs", "inputs", "both"))
    format: str = attrs.field(default="host", validator=_create_choice_validator("host", "raw"))
    """Either "host" for a tensor's shape and dtype in the model, or "raw" for the device's buffer."""
    all: bool = attrs.field(default=False, validator=_create_validator(lambda x: isinstance(x, bool), "true or false"))
    """Whether to disable fusion, so that every tensor is stored. The results may then differ in their last bits."""
    net_name: str = attrs.field(default="", validator=_create_validator(lambda x: isinstance(x, str), "a string"))
    """The subdirectory of `path` for each model loaded under KERNELRT_DUMP. It defaults to the graph's name."""

    def has_iteration(self, iteration: int) -> bool:
        return self.iterations is None or any(iteration in iteration_range for iteration_range in self.iterations)

    def select_nodes(self, nodes: Iterable[Node]) -> tuple[list[Node], list[str]]:
        """Return the selected members of `nodes`, and the patterns that match no node."""
        nodes = list(nodes)
        nodes_by_name: dict[str, list[Node]] = {}
        for node in nodes:
            for name in (node.name, node.op_type, *filter(None, node.outputs)):
                nodes_by_name.setdefault(name, []).append(node)
        # An exact match takes precedence over a pattern, since exporters put brackets in names.
        matches = {
            p: [p] if p in nodes_by_name else [n for n in nodes_by_name if fnmatch.fnmatchcase(n, p)]
            for p in self.nodes
        }
        selected = {node for names in matches.values() for name in names for node in nodes_by_name[name]}
        return [node for node in nodes if node in selected or not self.nodes], [p for p in matches if not matches[p]]

    @staticmethod
    def read(file: str | os.PathLike[str]) -> DumpSettings:
        """Read the settings from a JSON `file` in UTF-8 or UTF-16. Raises InputError if they are invalid.

        A relative `path` setting is resolved against the directory of `file`.
        """
        try:
            with Path(file).open("rb") as stream:
                if len(data := stream.read(MAX_SETTINGS_BYTES + 1)) > MAX_SETTINGS_BYTES:
                    raise InputError(f"dump settings may take {MAX_SETTINGS_BYTES >> 20} MiB at most")
            settings = DumpSettings(**_validate_keys(json.loads(data, object_pairs_hook=_reject_duplicate_keys)))
        except OSError as error:
            raise InputError(f"cannot read the dump settings {file}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise InputError(f"{file}: dump settings must be saved as UTF-8 or UTF-16") from None
        except (InputError, ValueError, RecursionError) as error:
            raise InputError(f"{file}: {'' if isinstance(error, InputError) else 'not JSON: '}{error}") from None
        # Encoding as UTF-8 gives the same directory in any locale.
        path = Path(os.fsdecode(str(settings.path).encode(errors="replace")))
        path = path.expanduser() if path.parts[:1] == ("~",) else path
        return attrs.evolve(settings, path=Path(file).absolute().parent / path)


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise InputError(f"the dump setting {repeated[0]!r} is given twice")
    return dict(pairs)


def _validate_keys(fields: Any) -> dict[str, Any]:
    keys = list(attrs.fields_dict(DumpSettings))
    if not isinstance(fields, dict):
        raise InputError(f'dump settings must be an object, such as {{"path": "dump"}}, got {type(fields).__name__}')
    for key in fields:
        if key not in keys:
            suggestion = "".join(
                f" (did you mean {match!r}?)" for match in difflib.get_close_matches(key.lower(), keys, 1)
            )
            raise InputError(f"there is no dump setting {key!r}{suggestion}; the keys are {', '.join(keys)}")
    if "path" not in fields:
        raise InputError("the dump setting 'path' is missing")
    return fields
