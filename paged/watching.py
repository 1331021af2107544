"""Tells what has become of a child process, for the supervisor and for a keeper alike."""

import math
import signal
import time

import psutil

from paged_inference_engine.machine.host_memory import oom_kills

OOM_SECONDS = 30  # This is time enough for a killed worker to end, and for a standby that was warming up to take over.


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


class OomWatch:
    """Tells a death for lack of memory from any other `kill -9`, by Linux's own count of them. Ask it often."""

    def __init__(self) -> None:
        self._kills = oom_kills()
        self._killed_at = -math.inf

    def saw_kill_lately(self) -> bool:
        now = time.monotonic()
        kills = oom_kills()
        if kills > self._kills:
            self._killed_at = now
        self._kills = kills
        return now - self._killed_at < OOM_SECONDS


def is_stopped(pid: int) -> bool:
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
