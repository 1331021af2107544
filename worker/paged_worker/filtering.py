"""`allowed_token_ids` and `bad_words` as the engine's `Lookahead`, alone or on top of a grammar."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from paged_common.link.messages import TokenFilter
from paged_inference_engine.api import Lookahead, RequestError

from . import bitmask
from .bitmask import Bits


@dataclass(slots=True)
class _Prefix:
    """A node in the trie of banned sequences. It stands for the first tokens of one or more of them."""

    longer: dict[int, "_Prefix"] = field(default_factory=dict)  # The key is the next token.
    endings: list[int] = field(default_factory=list)  # Each of these tokens would complete a banned sequence.


class Filtered:
    def __init__(
        self, rules: TokenFilter, vocab_size: int, grammar: Lookahead | None, output: Sequence[int] = ()
    ) -> None:
        """`output` is the reply so far, which `grammar` has already accepted."""
        self._grammar = grammar
        self._allowed, self._root = _indexed(rules, vocab_size)
        self._matched: list[_Prefix] = []  # The output ends with each of these prefixes.
        self._before_drafts: list[_Prefix] | None = None
        longest = max(map(len, rules.banned), default=1)
        for token in output[-longest:]:
            self._follow(token)

    def mask(self) -> bytes:
        endings = (token for prefix in self._matched for token in prefix.endings)
        bits = bitmask.without(self._allowed, endings)
        if self._grammar:
            bits = bitmask.both(bits, self._grammar.mask())
        if not bits.any():
            raise RequestError("bad_words or allowed_token_ids leave no token that could come next", "grammar")
        return bits.tobytes()

    def advance(self, token: int) -> bool:
        self._follow(token)
        return self._grammar.advance(token) if self._grammar else False

    def try_draft(self, token: int) -> bool:
        if self._grammar and not self._grammar.try_draft(token):
            return False
        if self._before_drafts is None:
            self._before_drafts = self._matched
        self._follow(token)
        return True

    def drop_drafts(self) -> None:
        if self._before_drafts is not None:
            self._matched = self._before_drafts
            self._before_drafts = None
        if self._grammar:
            self._grammar.drop_drafts()

    def _follow(self, token: int) -> None:
        candidates = (self._root, *self._matched)
        self._matched = [prefix.longer[token] for prefix in candidates if token in prefix.longer]


@lru_cache(maxsize=16)
def _indexed(rules: TokenFilter, vocab_size: int) -> tuple[Bits, _Prefix]:
    """Returns the tokens that are ever allowed, and the trie of banned sequences. A request's choices share them."""
    root = _Prefix()
    for *first_tokens, last in rules.banned:
        prefix = root
        for token in first_tokens:
            prefix = prefix.longer.setdefault(token, _Prefix())
        if last < vocab_size:
            prefix.endings.append(last)
    everything = bitmask.pack(np.ones(vocab_size, bool))
    allowed = bitmask.from_mask(rules.allowed, len(everything)) if rules.allowed else everything
    return bitmask.without(allowed, root.endings), root
