"""Computes a step's grammar masks on another thread, so that the step loop can walk away from one that is too slow.

llguidance cannot be interrupted, and it looks at its own limits only between parser rows, of which a single one can
take seconds. The step loop waits for this thread, so the two never run at once unless a mask has been abandoned.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol
from weakref import WeakSet

from .allowance import TOO_MANY, TOO_SLOW, Allowance

POLL_SECONDS = 0.02
# Hundreds of requests may all run into debt in one step. After this long the youngest are ended, before the watchdog
# would end the worker. It leaves 40 ms each for 256 requests that reach a slow part of one schema together.
LONGEST_STEP_SECONDS = 10.0
# Each depth of drafts needs a further round of masks. None follows a round that took this long, or a step could take
# `LONGEST_STEP_SECONDS` for every draft.
SLOW_ROUND_SECONDS = 0.5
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
        self.was_slow = False  # This speaks of the last call to `compute_all`.

    def add(self, matcher: Maskable) -> None:
        """Notes that a matcher has taken a token, and so needs a new mask."""
        self._stale.add(matcher)

    def compute_all(self) -> None:
        """Returns when every matcher has its mask, or has overdrawn its allowance.

        A step needs one call, and one more for each depth of drafts.
        """
        queue = deque(sorted(self._stale, key=lambda matcher: matcher.allowance.created_at))
        self._stale.clear()
        choices = Counter(matcher.allowance for matcher in queue)
        debtors = sum(allowance.is_in_debt for allowance in choices)
        for allowance, count in choices.items():
            allowance.begin_step(choices=count, debtors=debtors)
        step = _Stopwatch()
        while queue:
            self._watch(_Batch(queue), step)
        self.was_slow = step.seconds > SLOW_ROUND_SECONDS

    def _watch(self, batch: "_Batch", step: "_Stopwatch") -> None:
        future = self._threads.submit(batch.run)
        while not wait([future], POLL_SECONDS).done:
            if step.seconds > LONGEST_STEP_SECONDS:
                batch.end_the_rest()
            if batch.abandon_if_overdue():
                self._on_abandoned(future)
                return
        future.result()


class _Stopwatch:
    def __init__(self) -> None:
        self._wall_start = time.monotonic()
        self._cpu_start = time.process_time()

    @property
    def seconds(self) -> float:
        """Both clocks overstate one thread's work: the first on a busy machine, and the second in a busy process."""
        return min(time.monotonic() - self._wall_start, time.process_time() - self._cpu_start)


class _Batch:
    """One thread's pass over the queue. If it is abandoned, the rest of the queue is left for another."""

    def __init__(self, queue: deque[Maskable]) -> None:
        self._queue = queue
        self._lock = threading.Lock()
        self._is_abandoned = False
        self._allowance: Allowance | None = None  # This pays for the mask that is being computed.
        self._seen: _Stopwatch | None = None  # The watcher starts this when it first sees that mask.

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

    def end_the_rest(self) -> None:
        """Ends every request that is still waiting for a mask."""
        with self._lock:
            while self._queue:
                self._queue.pop().allowance.end(TOO_MANY)

    def abandon_if_overdue(self) -> bool:
        with self._lock:
            if self._allowance is None:
                return False
            if self._seen is None:
                self._seen = _Stopwatch()
            elif self._seen.seconds > self._allowance.seconds_left:
                self._allowance.end(TOO_SLOW)
                self._is_abandoned = True
            return self._is_abandoned
