"""Computes a step's grammar masks on another thread, so that the step loop can walk away from one that is too slow.

llguidance cannot be interrupted, and it looks at its own limits only between parser rows, of which a single one can
take seconds. The step loop waits for this thread, so the two never run at once unless a mask has been abandoned.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple, Protocol
from weakref import WeakSet

from .allowance import Allowance

POLL_SECONDS = 0.02
MAX_THREADS = 1024  # One is in use, unless abandoned masks hold others. No worker runs more sequences than this.


class Maskable(Protocol):
    allowance: Allowance

    def compute_mask(self) -> None:
        """Computes the next mask with the GIL released, keeps it, and charges the allowance."""


class MaskThread:
    def __init__(self, on_abandoned: Callable[[Future[None]], object]) -> None:
        """`on_abandoned` gets a future that is done when an abandoned mask has stopped using its core."""
        self._on_abandoned = on_abandoned
        self._threads = ThreadPoolExecutor(MAX_THREADS, "masks")
        self._stale: WeakSet[Maskable] = WeakSet()

    def add(self, matcher: Maskable) -> None:
        """Notes that a matcher has taken a token, and so needs a new mask."""
        self._stale.add(matcher)

    def compute_all(self) -> None:
        """Returns when every matcher has its mask, or has overdrawn its allowance. A step needs one call."""
        queue = deque(self._stale)
        self._stale.clear()
        for allowance, choices in Counter(matcher.allowance for matcher in queue).items():
            allowance.begin_step(choices)
        while queue:
            self._watch(_Batch(queue))

    def _watch(self, batch: "_Batch") -> None:
        future = self._threads.submit(batch.run)
        while not wait([future], POLL_SECONDS).done:
            if batch.abandon_if_overdue():
                self._on_abandoned(future)
                return
        future.result()


class _Running(NamedTuple):
    allowance: Allowance
    wall_start: float
    cpu_start: float

    @property
    def seconds(self) -> float:
        """Both clocks overstate one thread's work: the first on a busy machine, and the second in a busy process."""
        return min(time.monotonic() - self.wall_start, time.process_time() - self.cpu_start)


class _Batch:
    """One thread's pass over the queue. If it is abandoned, the rest of the queue is left for another."""

    def __init__(self, queue: deque[Maskable]) -> None:
        self._queue = queue
        self._lock = threading.Lock()
        self._is_abandoned = False
        self._allowance: Allowance | None = None  # This pays for the mask that is being computed.
        self._seen: _Running | None = None  # The watcher notes here when it first saw that mask.

    def run(self) -> None:
        while matcher := self._next():
            if not matcher.allowance.is_overdrawn:
                matcher.compute_mask()

    def _next(self) -> Maskable | None:
        with self._lock:
            matcher = self._queue.popleft() if self._queue and not self._is_abandoned else None
            self._allowance = matcher.allowance if matcher else None
            self._seen = None
            return matcher

    def abandon_if_overdue(self) -> bool:
        with self._lock:
            if self._seen is None and self._allowance:
                self._seen = _Running(self._allowance, wall_start=time.monotonic(), cpu_start=time.process_time())
            elif self._seen and self._seen.seconds > self._seen.allowance.seconds_left:
                self._seen.allowance.is_overdrawn = True
                self._is_abandoned = True
            return self._is_abandoned
