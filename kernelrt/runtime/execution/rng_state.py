"""The random number generator state that a run's random operators start from."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import numpy as np

type RngStateSource = Callable[[Callable[[], np.ndarray]], np.ndarray]
"""Returns an RNG state. Its argument is the function that generates the program's next state."""

_RNG_STATE_SOURCE: ContextVar[RngStateSource] = ContextVar("rng_state_source", default=operator.call)


def generate_rng_state(generate_next: Callable[[], np.ndarray]) -> np.ndarray:
    """Return the next run's state from `generate_next`, unless states are being replayed."""
    return _RNG_STATE_SOURCE.get()(generate_next)


def record_rng_states(states: list[np.ndarray]) -> contextlib.AbstractContextManager[object]:
    """Return a context manager that appends each RNG state used within it to `states`."""
    source = _RNG_STATE_SOURCE.get()

    def record_state(generate_next: Callable[[], np.ndarray]) -> np.ndarray:
        states.append(source(generate_next))
        return states[-1]

    return _RNG_STATE_SOURCE.set(record_state)


def replay_rng_states(states: Sequence[np.ndarray]) -> contextlib.AbstractContextManager[object]:
    """Return a context manager that supplies `states` cyclically, without advancing the program's own sequence."""
    cycled_states = itertools.cycle(states)
    return _RNG_STATE_SOURCE.set(lambda generate_next: next(cycled_states) if len(states) else generate_next())
