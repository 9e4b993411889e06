"""Converts exceptions into one-line error messages and exit statuses."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import NoReturn

import click

from kernelrt.cli.shared.output import print_note
from kernelrt.errors import Error

EXIT_FAULT_FOUND = 1
"""The exit status of a command that completed and found a fault in the model."""
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130


@contextlib.contextmanager
def handle_errors() -> Iterator[None]:
    """Exit with a one-line message when the block raises. With KERNELRT_DEBUG set, show the traceback instead."""
    try:
        yield
    except click.exceptions.Exit, click.Abort, BrokenPipeError:
        raise
    except KeyboardInterrupt:
        _exit_with_error("interrupted", EXIT_INTERRUPTED)
    except click.ClickException as error:
        _exit_with_error(error.format_message())
    except Exception as error:
        if os.environ.get("KERNELRT_DEBUG", "0") not in ("", "0"):
            raise
        _exit_with_error(_format_error(error))


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, Error | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"out of memory. {error}"
    return f"{type(error).__name__}: {error} (this is a bug in kernelrt; KERNELRT_DEBUG=1 shows where)"


def _exit_with_error(message: str, status: int = EXIT_ERROR) -> NoReturn:
    print_note(f"error: {' '.join(line.strip() for line in message.splitlines())}")
    sys.exit(status)
