"""An llguidance grammar as the engine's `Lookahead`. All of its work is charged to the request's allowance."""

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
        self.can_roll_back = _can_roll_back(self.parser, self.first_mask)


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
        self._reply = list(output)  # The last `_drafts` of these tokens are on trial.
        self._drafts = 0
        self._takes_drafts = compiled.can_roll_back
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
            self._reply.append(token)
            self._need_mask()
        return is_complete

    def try_draft(self, token: int) -> bool:
        """Declines while its own masks or the step's are slow, since a step may need one for each of its drafts."""
        is_affordable = not (self.allowance.is_in_debt or self.allowance.is_overdrawn or self._masks.was_slow)
        if not (self._takes_drafts and is_affordable) or token in self._compiled.eos_tokens:
            return False
        start = time.thread_time()
        self._parser.consume_token(token)  # If this fails, the next mask says so.
        self.allowance.spend(time.thread_time() - start)
        self._reply.append(token)
        self._drafts += 1
        self._need_mask()
        return True

    def drop_drafts(self) -> None:
        if not self._drafts or self.allowance.is_overdrawn:  # An abandoned thread may still be using the parser.
            return
        start = time.thread_time()
        del self._reply[-self._drafts :]
        if self._parser.is_error() or not self._parser.rollback(self._drafts):
            # A draft has run into one of llguidance's limits, which the reply itself may never meet.
            self._parser = self._compiled.parser.deep_copy()
            self._parser.consume_tokens(self._reply)
            self._takes_drafts = False
        self.allowance.spend(time.thread_time() - start)
        self._drafts = 0
        self._need_mask()

    def _need_mask(self) -> None:
        self._mask = None
        self._masks.add(self)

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


def _can_roll_back(parser: LLMatcher, mask: bytes) -> bool:
    """llguidance cannot undo a token in a grammar that has a terminal with `stop` or `max_tokens`."""
    highest_token = int.from_bytes(mask, "little").bit_length() - 1
    trial = parser.deep_copy()
    return highest_token >= 0 and trial.consume_token(highest_token) and trial.rollback(1)


def _check(parser: LLMatcher) -> None:
    """llguidance never raises: it enters an error state and stays there."""
    if parser.is_error():
        reason = parser.get_error().partition("\n")[0][:500]
        raise RequestError(f"the output format cannot be enforced: {reason}", "grammar")
