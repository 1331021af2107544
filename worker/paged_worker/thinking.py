"""A thinking budget as the engine's `Lookahead`, on top of the request's other constraints.

It follows the reply as text, as the frontend's parser does, since a tag may be one token or several. Its state depends
only on the reply's tokens, so a worker that resumes a reply closes the thought at the same place.
"""

import re
from collections.abc import Sequence
from enum import Enum, auto

from paged_common.link.messages import ThoughtBudget
from paged_inference_engine.api import Lookahead

from . import bitmask
from .vocabulary import MAX_MISSING_BYTES, Vocabulary

_LONGEST_HEADER = 256  # These bytes hold a message's tags and the longest name of a tool.


class _Phase(Enum):
    START = auto()  # The reply may yet turn out to start with a thought.
    THINKING = auto()
    CLOSING = auto()  # The budget is spent, and the closing is being forced.
    BETWEEN = auto()  # The reply is outside a thought, but it may open another.
    FREE = auto()  # No thought can follow.


class ThinkingLimit:
    def __init__(
        self,
        budget: ThoughtBudget,
        vocabulary: Vocabulary,
        *,
        grammar: Lookahead | None,
        others: Lookahead | None,
        output: Sequence[int],
    ) -> None:
        """`others` is all of the other constraints, `grammar` included. They have already accepted `output`."""
        self._grammar = grammar
        self._others = others
        self._vocab_size = vocabulary.size
        self._tokenizer = vocabulary.load()
        self._completable_within = vocabulary.completable_within

        self._begin = budget.begin.encode()
        self._begin_again = re.compile(budget.begin_again.encode()) if budget.begin_again else None
        self._ends = [end.encode() for end in budget.ends]
        self._closings = [closing.encode() for closing in budget.closings]
        self._longest_tag = max(map(len, self._ends))

        self._tokens_left = budget.tokens
        self._text = b""  # This is the end of what the current phase has written.
        self._phase = _Phase.START
        self._before_drafts: tuple[_Phase, bytes, int] | None = None
        if budget.is_open:
            self._think_on(b"")
        for token in output:
            self._follow(token)

    def mask(self) -> bytes | None:
        if self._phase is _Phase.CLOSING:
            return self._closing_mask()
        mask = self._others.mask() if self._others else None
        if self._phase is _Phase.THINKING and self._tokens_left <= MAX_MISSING_BYTES:
            # The thought must not be cut inside a character, where a grammar would refuse the closing.
            bits = bitmask.both(self._completable_within[self._tokens_left - 1], mask)
            if bits.any():
                return bits.tobytes()
        return mask

    def advance(self, token: int) -> bool:
        self._follow(token)
        return self._others.advance(token) if self._others else False

    def try_draft(self, token: int) -> bool:
        if self._others and not self._others.try_draft(token):
            return False
        if self._before_drafts is None:
            self._before_drafts = self._phase, self._text, self._tokens_left
        self._follow(token)
        return True

    def drop_drafts(self) -> None:
        if self._before_drafts is not None:
            self._phase, self._text, self._tokens_left = self._before_drafts
            self._before_drafts = None
        if self._others:
            self._others.drop_drafts()

    def _closing_mask(self) -> bytes | None:
        """The closing wins over `bad_words` and `allowed_token_ids`, but not over a grammar.

        A grammar refuses it only when the model has left its thought for a tool call, which must not be broken.
        """
        rests = [closing.removeprefix(self._text) for closing in self._closings if closing.startswith(self._text)]
        bits = bitmask.only([self._tokenizer.tokenize_bytes(rest)[0] for rest in rests], self._vocab_size)
        if self._grammar:
            bits = bitmask.both(bits, self._grammar.mask())
        if bits.any():
            return bits.tobytes()
        return self._others.mask() if self._others else None

    def _follow(self, token: int) -> None:
        if self._phase is _Phase.FREE:
            return
        text = self._text + self._tokenizer.decode_bytes([token])
        match self._phase:
            case _Phase.START:
                self._follow_start(text.lstrip())
            case _Phase.THINKING:
                self._follow_thought(text)
            case _Phase.CLOSING:
                self._follow_closing(text)
            case _Phase.BETWEEN:
                self._follow_between(text)

    def _follow_start(self, text: bytes) -> None:
        if text.startswith(self._begin):
            self._think_on(text.removeprefix(self._begin))
        elif self._begin.startswith(text):
            self._text = text
        else:
            self._follow_between(text)

    def _follow_thought(self, text: bytes) -> None:
        if any(end in text for end in self._ends):
            self._follow_between(text)
        else:
            self._tokens_left -= 1
            self._think_on(text)

    def _follow_closing(self, text: bytes) -> None:
        if any(closing.startswith(text) and closing != text for closing in self._closings):
            self._text = text
        else:
            self._follow_between(text)

    def _follow_between(self, text: bytes) -> None:
        if not self._begin_again:
            self._phase = _Phase.FREE
        elif (header := self._begin_again.match(text)) and header.end() > len(self._text):  # The last token ended it.
            self._think_on(text[header.end() :])
        else:
            self._phase = _Phase.BETWEEN
            self._text = text[-_LONGEST_HEADER:]

    def _think_on(self, text: bytes) -> None:
        """Goes on with a thought that ends with `text` so far, or starts to close it if the budget is spent."""
        if self._tokens_left > 0:
            self._phase = _Phase.THINKING
            self._text = text[-self._longest_tag :]
        else:
            self._phase = _Phase.CLOSING
            self._text = self._closing_begun(text)

    def _closing_begun(self, text: bytes) -> bytes:
        """Returns the part of the closing that the model has already written, if its tag takes several tokens."""
        tag = self._ends[0]
        if len(self._tokenizer.tokenize_bytes(tag)) > 1:
            for length in range(len(tag) - 1, 0, -1):
                if text.endswith(tag[:length]):
                    return tag[:length]
        return b""
