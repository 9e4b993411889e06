"""ONNX Runtime's module functions: its providers, and the settings that a whole process shares."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

VERSION = "1.32.0"
"""The release of ONNX Runtime whose interface this follows. Packages compare it with the oldest that they accept."""

PROVIDER = "CPUExecutionProvider"

type Providers = Sequence[str | tuple[str, Mapping[Any, Any]]] | None
type ProviderOptions = Sequence[Mapping[Any, Any]] | None


@attrs.define
class _Settings:
    seed: int | None = None
    thread_count: int = 0


settings = _Settings()


def get_available_providers() -> list[str]:
    """Return the only execution provider, which represents kernelrt's current device."""
    return [PROVIDER]


def get_all_providers() -> list[str]:
    """Return the same list as `get_available_providers`."""
    return [PROVIDER]


def get_device() -> str:
    """Return "CPU", the device whose memory holds feeds and outputs."""
    return "CPU"


def get_version_string() -> str:
    """Return the version of ONNX Runtime whose interface this package follows, which is also `__version__`."""
    return VERSION


def get_build_info() -> str:
    """Return a description that distinguishes this package from ONNX Runtime itself."""
    return f"kernelrt, with the interface of ONNX Runtime {VERSION}"


def print_debug_info() -> None:
    """Print the build information and the providers."""
    print(get_build_info(), f"providers: {get_available_providers()}", sep="\n")


def has_collective_ops() -> bool:
    """Return False, since ONNX Runtime's collective operators are not supported."""
    return False


def set_seed(seed: int) -> None:
    """Seed the random operators of every session that is created later with `seed`."""
    settings.seed = seed


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    """Use `intra_op_num_threads` threads in later sessions whose `use_per_session_threads` is false.

    `inter_op_num_threads` is ignored.
    """
    settings.thread_count = intra_op_num_threads


def set_default_logger_severity(severity: int) -> None:
    """Do nothing, since kernelrt has no equivalent of ONNX Runtime's logger."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Do nothing, since kernelrt has no equivalent of ONNX Runtime's logger."""


def set_default_logger_callback(callback: object, severity: int = 2) -> None:
    """Do nothing, since kernelrt has no equivalent of ONNX Runtime's logger."""


def disable_telemetry_events() -> None:
    """Do nothing, since kernelrt has no telemetry."""


def enable_telemetry_events() -> None:
    """Do nothing, since kernelrt has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Do nothing, since kernelrt needs no CUDA, cuDNN or MSVC libraries."""


def check_providers(providers: Providers, provider_options: ProviderOptions) -> None:
    """Raise ValueError if `providers` or `provider_options` is malformed.

    As in ONNX Runtime, an unavailable provider only causes a warning, and the CPU provider runs the model.
    """
    if providers is None:
        return
    if not isinstance(providers, Sequence):
        raise ValueError(f"providers must be a list, got {type(providers).__name__}")
    entries: Sequence[Any] = [providers] if isinstance(providers, str) else providers
    if provider_options is not None:
        if not isinstance(provider_options, Sequence) or len(provider_options) != len(entries):
            raise ValueError(
                f"provider_options must be a list with one dict for each of the {len(entries)} providers, "
                f"got {provider_options!r}"
            )
        entries = list(zip(entries, provider_options, strict=True))
    for provider in entries:
        match provider:
            case str(name) | (str(name), Mapping()):
                if name != PROVIDER:
                    warnings.warn(f"kernelrt has no provider {name!r}; the model runs on {PROVIDER}", stacklevel=3)
            case _:
                raise ValueError(f"each of providers must be a name or a (name, options dict) pair, got {provider!r}")
