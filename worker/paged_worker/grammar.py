"""Structured output: llguidance grammars as the engine's `Constraint`. Compiling never runs on the step loop."""

import copy
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import Constraint, RequestError

COMPILE_THREADS = 4  # so that a slow grammar does not hold up the others; llguidance releases the GIL
# Masks run on the step loop, most in under 1 ms. A request whose masks take more CPU time than this is ended.
MASK_SECONDS, SPARE_SECONDS = 0.025, 0.5
LIMITS = LLParserLimits(max_items_in_row=8000, verbose_errors=False)  # an optional property takes four items

_Waiter = tuple[Sequence[int], Future[Constraint]]  # the output so far, and where the result goes


class Grammars:
    def __init__(self, tokenizer_dir: Path, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._folder, self._vocab_size, self._eos = tokenizer_dir, vocab_size, list(eos_token_ids)
        self._threads = ThreadPoolExecutor(COMPILE_THREADS, "grammar")
        self._waiting: dict[str, deque[_Waiter]] = {}  # by grammar
        self._waiting_lock = threading.Lock()
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None  # built on first use, to keep it out of start-up

    def compile(self, grammar: str, output: Sequence[int] = ()) -> Future[Constraint]:
        """A constraint that has already accepted `output`. The future raises `RequestError` and nothing else."""
        result: Future[Constraint] = Future()
        with self._waiting_lock:
            if grammar not in self._waiting:
                self._waiting[grammar] = deque()
                self._threads.submit(self._serve, grammar)
            self._waiting[grammar].append((output, result))
        return result

    def _serve(self, grammar: str) -> None:
        """One thread and one compile for all who wait for a grammar, or a request's choices would take every thread."""
        fresh: _Matcher | None = None
        refusal: Exception | None = None
        for output, result in self._waiters(grammar):
            try:
                if refusal:
                    raise refusal
                fresh = fresh or _Matcher(self._load_vocabulary(), grammar)
                result.set_result(fresh.after(output))
            except Exception as error:
                refusal = None if fresh else error
                result.set_exception(error)

    def _waiters(self, grammar: str) -> Iterator[_Waiter]:
        """Those that have not been cancelled, including any that arrive meanwhile."""
        while True:
            with self._waiting_lock:
                if not self._waiting[grammar]:
                    del self._waiting[grammar]
                    return
                output, result = self._waiting[grammar].popleft()
            if result.set_running_or_notify_cancel():
                yield output, result

    def _load_vocabulary(self) -> LLTokenizer:
        with self._lock:
            if self._vocabulary is None:
                try:
                    tokenizer = Tokenizer(self._folder)
                    size = max(self._vocab_size, tokenizer.vocab_size)  # a pad token may lie beyond the embedding
                    self._vocabulary = LLTokenizer(tokenizer.to_json(), n_vocab=size, eos_token=self._eos or None)
                except Exception as error:
                    raise RequestError(f"this tokenizer rules out structured output: {error}", "grammar") from None
            return self._vocabulary


class _Matcher:
    def __init__(self, vocabulary: LLTokenizer, grammar: str) -> None:
        self._eos = frozenset(vocabulary.eos_tokens)
        self._spare = SPARE_SECONDS
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LIMITS)
        self._check()

    def after(self, tokens: Sequence[int]) -> "_Matcher":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        for token in tokens:
            twin.advance(token)
        return twin

    def mask(self) -> bytes:
        start = time.thread_time()
        mask = self._matcher.compute_bitmask()
        self._check()
        self._spare = min(self._spare + MASK_SECONDS - (time.thread_time() - start), SPARE_SECONDS)
        if self._spare < 0:
            raise RequestError("the output format is too slow to enforce: simplify it", "grammar")
        return mask

    def advance(self, token: int) -> bool:
        if token in self._eos and self._matcher.is_accepting():
            return True
        self._matcher.consume_token(token)
        self._check()
        return False

    def _check(self) -> None:
        """llguidance never raises: it enters an error state and stays there."""
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:500]
            raise RequestError(f"the output format cannot be enforced: {reason}", "grammar")
