"""Ends a worker whose loop has stopped turning, so that its requests move on and its supervisor replaces it."""

import faulthandler
import time

SLACK_SECONDS = 0.5  # setting the timer starts a thread, which is too slow for every step


class Watchdog:
    """faulthandler's timer is a C thread: it prints every stack and exits with status 1, even while the GIL is held."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._fed_at = 0.0

    def feed(self) -> None:
        if (now := time.monotonic()) - self._fed_at > SLACK_SECONDS:
            self._fed_at = now
            faulthandler.dump_traceback_later(self._seconds + SLACK_SECONDS, exit=True)
