"""Says which signals make a worker drain."""

import signal
from collections.abc import Callable

# A supervisor asks for a drain with this. Its SIGTERM could be a worker's second, if a service manager sent one to all.
DRAIN_SIGNAL = signal.SIGUSR1


def drain_on_signals(drain: Callable[[float], None], seconds: float) -> None:
    """The first SIGTERM or SIGINT begins a drain of so many seconds, and a second one ends it at once."""
    allowances = iter([seconds])
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: drain(next(allowances, 0)))
    signal.signal(DRAIN_SIGNAL, lambda *_: drain(seconds))
