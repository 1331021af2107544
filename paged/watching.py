"""Tells what has become of a child process, for the supervisor and for a keeper alike."""

import signal
import time

import psutil


class FreezeWatch:
    """Notices a process that stays stopped, since that has stopped its own watchdog too."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._awake_at = time.monotonic()

    def has_run_out(self, pid: int) -> bool:
        now = time.monotonic()
        if not is_stopped(pid):
            self._awake_at = now
        return now - self._awake_at > self.seconds


def is_stopped(pid: int) -> bool:
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
