"""Structured output: llguidance grammars as the engine's `Constraint`. Compiling never runs on the step loop."""

import copy
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from paged_common.tokenizer import Tokenizer
from paged_inference_engine.api import Constraint, RequestError

COMPILE_THREADS = 4  # so that a slow grammar does not hold up the others; llguidance releases the GIL
# Masks run on the step loop, most in under 1 ms. A request whose masks take more CPU time than this is ended.
MASK_SECONDS, SPARE_SECONDS = 0.025, 0.5
LIMITS = LLParserLimits(max_items_in_row=8000, verbose_errors=False)  # an optional property takes four items


class Grammars:
    def __init__(self, tokenizer_dir: Path, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._folder, self._vocab_size, self._eos = tokenizer_dir, vocab_size, list(eos_token_ids)
        self._threads = ThreadPoolExecutor(COMPILE_THREADS, "grammar")
        self._compiling: dict[str, Future[_Matcher]] = {}
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None  # built on first use, to keep it out of start-up

    def compile(self, grammar: str, output: Sequence[int] = ()) -> Future[Constraint]:
        """A constraint that has already accepted `output`. The future raises `RequestError` and nothing else."""
        result: Future[Constraint] = Future()
        if (fresh := self._compiling.get(grammar)) is None:  # the choices of one request must not take every thread
            fresh = self._compiling[grammar] = self._threads.submit(lambda: _Matcher(self._load_vocabulary(), grammar))
            fresh.add_done_callback(lambda _: self._compiling.pop(grammar))
        fresh.add_done_callback(lambda _: self._threads.submit(_catch_up, fresh, output, result))
        return result

    def _load_vocabulary(self) -> LLTokenizer:
        with self._lock:
            if self._vocabulary is None:
                try:
                    text = Tokenizer(self._folder).to_json()
                    self._vocabulary = LLTokenizer(text, n_vocab=self._vocab_size, eos_token=self._eos or None)
                except Exception as error:
                    raise RequestError(f"this tokenizer rules out structured output: {error}", "grammar") from None
            return self._vocabulary


def _catch_up(fresh: "Future[_Matcher]", output: Sequence[int], result: Future[Constraint]) -> None:
    if result.set_running_or_notify_cancel():
        try:
            constraint = fresh.result().copy()
            for token in output:
                constraint.advance(token)
        except Exception as error:
            result.set_exception(error)
        else:
            result.set_result(constraint)


class _Matcher:
    def __init__(self, vocabulary: LLTokenizer, grammar: str) -> None:
        self._eos = frozenset(vocabulary.eos_tokens)
        self._spare = SPARE_SECONDS
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LIMITS)
        self._check()

    def copy(self) -> "_Matcher":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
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
