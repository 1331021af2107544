"""Structured output: llguidance grammars as the engine's `Constraint`. Compiling never runs on the step loop."""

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


class Grammars:
    def __init__(self, tokenizer_dir: Path, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        self._folder, self._vocab_size, self._eos = tokenizer_dir, vocab_size, list(eos_token_ids)
        self._threads = ThreadPoolExecutor(COMPILE_THREADS, "grammar")
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None  # built on first use, to keep it out of start-up

    def compile(self, grammar: str, output: Sequence[int] = ()) -> Future[Constraint]:
        """A constraint that has already accepted `output`. The future raises `RequestError` and nothing else."""
        return self._threads.submit(self._compile, grammar, output)

    def _compile(self, grammar: str, output: Sequence[int]) -> Constraint:
        constraint = _Matcher(self._load_vocabulary(), grammar)
        for token in output:
            constraint.advance(token)
        return constraint

    def _load_vocabulary(self) -> LLTokenizer:
        with self._lock:
            if self._vocabulary is None:
                try:
                    text = Tokenizer(self._folder).to_json()
                    self._vocabulary = LLTokenizer(text, n_vocab=self._vocab_size, eos_token=self._eos or None)
                except Exception as error:
                    raise RequestError(f"this tokenizer rules out structured output: {error}", "grammar") from None
            return self._vocabulary


class _Matcher:
    def __init__(self, vocabulary: LLTokenizer, grammar: str) -> None:
        self._eos = frozenset(vocabulary.eos_tokens)
        self._spare = SPARE_SECONDS
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self._check()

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
