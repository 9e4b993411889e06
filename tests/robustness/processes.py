"""Runs code that might crash or hang in a forked child process."""

import faulthandler
import multiprocessing
import resource

TIMEOUT_SECONDS = 120
"""A timeout that only a hung process reaches."""


def run_in_fork(function, *arguments):
    """Call `function` in a forked child, and return its exit code, which is -N if signal N killed it."""

    def run_without_crash_reports():
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        function(*arguments)

    child = multiprocessing.get_context("fork").Process(target=run_without_crash_reports)
    child.start()
    child.join(TIMEOUT_SECONDS)
    child.kill()
    child.join()
    return child.exitcode
