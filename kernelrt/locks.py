"""The lock that serialises compilation, and its handling across fork()."""

import os
import threading


def hold_across_fork(lock: threading.RLock) -> None:
    """Make fork() wait for `lock`, so that a child never inherits it locked. Later registrations are acquired first."""
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


# Compilation is all Python, so one global lock costs no parallelism.
compile_lock = threading.RLock()
hold_across_fork(compile_lock)
