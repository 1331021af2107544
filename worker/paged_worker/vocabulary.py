"""The model's tokens as bytes, which grammars and thinking budgets both need."""

import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from llguidance import LLTokenizer

from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import RequestError

from .bitmask import Bits, pack

MAX_MISSING_BYTES = 3  # A character has at most four bytes in UTF-8.


class Vocabulary:
    """Nothing is read until a request needs it, which keeps the work out of start-up."""

    def __init__(self, tokenizer_dir: Path, size: int, eos_token_ids: Sequence[int]) -> None:
        self.size = size
        self._folder = tokenizer_dir
        self._eos_token_ids = list(eos_token_ids)
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._problem = ""  # This says why it cannot be built, so that nobody tries again.

    def load(self) -> LLTokenizer:
        """The first call takes up to a second, so it must not come from the step loop."""
        with self._lock:
            if self._tokenizer is None and not self._problem:
                try:
                    self._tokenizer = self._build()
                except Exception as error:  # The libraries raise plain Exception.
                    self._problem = f"this tokenizer rules out structured output and thinking budgets: {error}"
            if self._tokenizer is None:
                raise RequestError(self._problem, "grammar")
            return self._tokenizer

    def _build(self) -> LLTokenizer:
        tokenizer = Tokenizer(self._folder)
        size = max(self.size, tokenizer.vocab_size)  # A pad token may lie beyond the embedding.
        return LLTokenizer(tokenizer.to_json(), n_vocab=size, eos_token=self._eos_token_ids or None)

    @cached_property
    def completable_within(self) -> list[Bits]:
        """Entry `n` allows the tokens whose last character can be completed by `n` more bytes."""
        tokenizer = self.load()
        missing = np.array([_missing_bytes(tokenizer.decode_bytes([token])) for token in range(self.size)])
        return [pack(missing <= count) for count in range(MAX_MISSING_BYTES)]


def _missing_bytes(text: bytes) -> int:
    """Counts the bytes that the last character to begin in `text` still lacks."""
    for written, byte in enumerate(reversed(text), start=1):
        if byte < 0x80:
            return 0
        if byte >= 0xC0:
            length = 2 if byte < 0xE0 else 3 if byte < 0xF0 else 4
            return max(length - written, 0)
    return 0
