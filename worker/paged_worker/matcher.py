"""An llguidance grammar as the engine's `Constraint`. All of its work is charged to the request's allowance."""

import threading
import time
from collections.abc import Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from paged_inference_engine.api import RequestError

from .allowance import Allowance
from .mask_thread import MaskThread

LIMITS = LLParserLimits(max_items_in_row=8000, verbose_errors=False)  # An optional property takes four items.
REPLAY_SLICE_SECONDS = 0.005

_replaying = threading.Lock()  # The GIL belongs to the whole process, and so does the turn to replay.


class Compiled:
    """A grammar before its first token. Every choice that uses the grammar starts from a copy of it."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self.eos_tokens = frozenset(tokenizer.eos_tokens)
        self.parser = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
        self.first_mask = _first_mask(self.parser)


class Matcher:
    """One choice's place in a grammar."""

    def __init__(self, compiled: Compiled, allowance: Allowance, masks: MaskThread, output: Sequence[int]) -> None:
        """Accepts `output`, the reply so far. That may be slow, so it must not be done on the step loop."""
        allowance.check()
        self.allowance = allowance
        self._compiled = compiled  # This keeps it alive for the request's later choices.
        self._masks = masks
        self._parser = compiled.parser.deep_copy()
        self._mask: bytes | None = compiled.first_mask
        if output:
            self._replay(output)
            self._mask = _first_mask(self._parser)

    def mask(self) -> bytes:
        if self._mask is None:
            self._masks.compute_all()
        self.allowance.check()  # This comes first, since an abandoned thread may still be using the parser.
        _check(self._parser)
        assert self._mask is not None
        return self._mask

    def compute_mask(self) -> None:
        start = time.thread_time()
        self._mask = self._parser.compute_bitmask()
        self.allowance.spend(time.thread_time() - start)

    def advance(self, token: int) -> bool:
        """Taking a token holds the GIL, so it cannot be abandoned. But it mostly repeats a part of the last mask."""
        self.allowance.check()
        start = time.thread_time()
        is_complete = self._take(token)
        self.allowance.spend(time.thread_time() - start)
        if not is_complete:
            self._mask = None
            self._masks.add(self)
        return is_complete

    def _take(self, token: int) -> bool:
        if token in self._compiled.eos_tokens and self._parser.is_accepting():
            return True
        self._parser.consume_token(token)
        _check(self._parser)
        return False

    def _replay(self, output: Sequence[int]) -> None:
        """Each token was within the allowance where it was generated, but there may be thousands.

        So all replays together hold the GIL for at most half of the time, and the step loop gets the rest.
        """
        position = 0
        while position < len(output):
            with _replaying:
                start = time.thread_time()
                while position < len(output) and time.thread_time() - start < REPLAY_SLICE_SECONDS:
                    self._take(output[position])
                    position += 1
                time.sleep(time.thread_time() - start)


def _first_mask(parser: LLMatcher) -> bytes:
    """Computes a mask off the step loop. A grammar that is too slow already is refused before the engine has it."""
    allowance = Allowance()
    start = time.thread_time()
    mask = parser.compute_bitmask()
    allowance.spend(time.thread_time() - start)
    _check(parser)
    allowance.check()
    return mask


def _check(parser: LLMatcher) -> None:
    """llguidance never raises: it enters an error state and stays there."""
    if parser.is_error():
        reason = parser.get_error().partition("\n")[0][:500]
        raise RequestError(f"the output format cannot be enforced: {reason}", "grammar")
