"""Compiles the grammars of structured output, never on the step loop, and once for all choices of a request."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from paged_inference_engine.api import Lookahead

from .allowance import Allowance
from .mask_thread import MaskThread
from .matcher import Compiled, Matcher
from .vocabulary import Vocabulary

COMPILE_THREADS = 4  # With several, a slow grammar does not hold up the others. llguidance releases the GIL.


@dataclass(frozen=True, slots=True, kw_only=True)
class _Waiter:
    group: str
    output: Sequence[int]
    wrap: Callable[[Lookahead], Lookahead | None]
    result: Future[Lookahead | None]


class Grammars:
    def __init__(self, tokenizer_dir: Path, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self.vocabulary = Vocabulary(tokenizer_dir, vocab_size, eos_token_ids)
        self._threads = ThreadPoolExecutor(COMPILE_THREADS, "grammar")
        # An abandoned mask takes a compile thread's place until it ends, so that new grammars cannot pile more up.
        self._masks = MaskThread(on_abandoned=lambda mask: self._threads.submit(mask.result))
        self._lock = threading.Lock()
        self._waiting: dict[str, deque[_Waiter]] = {}  # The key is the grammar.
        # These last for as long as some choice uses them.
        self._compiled: WeakValueDictionary[str, Compiled] = WeakValueDictionary()
        self._allowances: WeakValueDictionary[str, Allowance] = WeakValueDictionary()

    def compile(
        self,
        grammar: str,
        output: Sequence[int] = (),
        group: str = "",
        wrap: Callable[[Lookahead], Lookahead | None] = lambda matcher: matcher,
    ) -> Future[Lookahead | None]:
        """Makes a constraint that has already accepted `output`. The future raises `RequestError` for a bad grammar.

        Choices with the same `group` share one allowance of time. `wrap` is applied to the result, off the step loop.
        """
        waiter = _Waiter(group=group, output=output, wrap=wrap, result=Future())
        with self._lock:
            if grammar not in self._waiting:
                self._waiting[grammar] = deque()
                self._threads.submit(self._serve, grammar)
            self._waiting[grammar].append(waiter)
        return waiter.result

    def _serve(self, grammar: str) -> None:
        """One thread serves all who wait for a grammar, or else a request's choices would take every thread."""
        compiled = self._compiled.get(grammar)
        refusal: Exception | None = None
        for waiter in self._waiters(grammar):
            if refusal:
                waiter.result.set_exception(refusal)
                continue
            try:
                if compiled is None:
                    compiled = Compiled(self.vocabulary.load(), grammar)
                    self._compiled[grammar] = compiled
                matcher = Matcher(compiled, self._allowance(waiter.group), self._masks, waiter.output)
                waiter.result.set_result(waiter.wrap(matcher))
            except Exception as error:
                waiter.result.set_exception(error)
                if compiled is None:  # The fault is the grammar's, and not only this waiter's.
                    refusal = error

    def _waiters(self, grammar: str) -> Iterator[_Waiter]:
        """Yields the waiters that have not been cancelled, including any that arrive meanwhile."""
        while True:
            with self._lock:
                if not self._waiting[grammar]:
                    del self._waiting[grammar]
                    return
                waiter = self._waiting[grammar].popleft()
            if waiter.result.set_running_or_notify_cancel():
                yield waiter

    def _allowance(self, group: str) -> Allowance:
        with self._lock:
            return self._allowances.setdefault(group, Allowance()) if group else Allowance()
