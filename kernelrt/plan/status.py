"""The status codes of kernels, including those that carry an error out of a Python callback."""

import itertools

from kernelrt.errors import Error

FAILED_REQUIREMENT_BASE = 2
"""A kernel returns this plus a term's index when the condition that the term requires is false."""

CALLBACK_ERROR_BASE = 1 << 20
"""The first status code of a callback error. It is far above the codes that hold the index of a formula's term."""

MAX_PENDING_ERRORS = 256
"""A failed task stops its stream, so only a few errors are ever pending at once."""

_errors: dict[int, tuple[type[Error], str]] = {}
_error_counter = itertools.count()


def register_callback_error(error: Error) -> int:
    """Record `error`, and return the status code from which `create_callback_error` recreates it."""
    status = CALLBACK_ERROR_BASE + next(_error_counter) % MAX_PENDING_ERRORS
    _errors[status] = type(error), str(error)
    return status


def create_callback_error(status: int, location: str) -> Error:
    error_type, message = _errors[status]
    return error_type(f"{location} failed: {message}")
