"""Parses KEY=VALUE settings into a device's options object, using the type hints of its fields."""

import inspect
import types
import typing
from collections.abc import Iterable, Sequence
from typing import Any

import click

from kernelrt.errors import InputError
from kernelrt.runtime.device_api.device_selection import Devices, resolve_devices


def get_option_types(options_type: type | None) -> dict[str, Any]:
    """Return the type hint of each constructor parameter of `options_type`, by name."""
    if options_type is None:
        return {}
    hints = typing.get_type_hints(options_type)
    return {name: hints.get(name, str) for name in inspect.signature(options_type).parameters}


def parse_device_options(devices: Devices, settings: Sequence[str]) -> Any:
    """Parse `settings` for the first of `devices` that has all their keys. Return None if `settings` is empty."""
    texts: dict[str, list[str]] = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals:
            raise InputError(f"--option must have the form KEY=VALUE, got {setting!r}")
        texts.setdefault(key.strip().replace("-", "_"), []).append(text)
    if not texts:
        return None
    rejections = []
    for device in resolve_devices(devices):
        fields = get_option_types(device.options_type)
        if device.options_type and texts.keys() <= fields.keys():
            return device.options_type(
                **{key: _parse_option_value(key, fields[key], key_texts) for key, key_texts in texts.items()}
            )
        unknown = ", ".join(key for key in texts if key not in fields)
        rejections.append(f"{device.kind} has no option {unknown} (it has {', '.join(fields) or 'none'})")
    raise InputError("; ".join(rejections))


def _parse_option_value(key: str, hint: Any, texts: Sequence[str]) -> Any:
    """Convert `texts` to the type `hint`. A collection accumulates all of them; any other type uses the last."""
    if isinstance(hint, typing.TypeAliasType):
        return _parse_option_value(key, hint.__value__, texts)
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        is_none = types.NoneType in arguments and texts[-1].lower() == "none"
        return None if is_none else _parse_option_value(key, arguments[0], texts)
    if isinstance(origin, type) and issubclass(origin, Iterable):
        return tuple(
            _parse_option_value(key, arguments[0], [item]) for text in texts for item in text.split(",") if item
        )
    if origin is typing.Literal:
        return next((choice for choice in arguments if str(choice) == texts[-1]), texts[-1])
    try:
        return click.types.convert_type(hint if hint in (bool, int, float) else str)(texts[-1])
    except click.BadParameter as error:
        raise InputError(f"invalid value for option {key}: {error.message}") from None
