"""Ends a worker whose loop has stopped, so that its requests move on and its supervisor replaces it."""

import faulthandler
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

SLACK_SECONDS = 0.5  # Setting the timer starts a thread, which is too slow for every step.
DUMP_SECONDS = 2.0  # Printing the stacks blocks if nothing reads stderr, so an alarm ends it after this long.


class Watchdog:
    """Uses faulthandler's timer, a C thread that prints every stack and exits with 1 even while the GIL is held."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._fed_at = 0.0
        signal.signal(signal.SIGALRM, signal.SIG_DFL)

    def feed(self) -> None:
        if (now := time.monotonic()) - self._fed_at > SLACK_SECONDS:
            self._fed_at = now
            faulthandler.dump_traceback_later(self._seconds + SLACK_SECONDS, exit=True)
            signal.setitimer(signal.ITIMER_REAL, self._seconds + SLACK_SECONDS + DUMP_SECONDS)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Lets work take as long as it needs, as loading a model may at the start."""
        faulthandler.cancel_dump_traceback_later()
        signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            yield
        finally:
            self._fed_at = 0.0
            self.feed()
