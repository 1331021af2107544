"""Ctrl-C in the middle of a step would leave the scheduler and the device at odds, so it waits for the step's end."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def holding_ctrl_c() -> Iterator[threading.Event]:
    """The first press sets the event, and takes effect when the block ends. A second one takes effect at once."""
    pressed = threading.Event()
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield pressed  # No handler will run here.
        return

    def hold(*_: object) -> None:
        signal.signal(signal.SIGINT, usual)
        pressed.set()

    signal.signal(signal.SIGINT, hold)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, usual)
    if pressed.is_set():
        usual(signal.SIGINT, None)
