"""A `TokenFilter` as the engine's `Constraint`, alone or on top of a grammar."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from paged_common.link.messages import TokenFilter
from paged_inference_engine.api import Constraint, RequestError


@dataclass(slots=True)
class _Beginning:
    """The first tokens of one or more banned sequences."""

    longer: dict[int, "_Beginning"] = field(default_factory=dict)  # by the next token
    endings: list[int] = field(default_factory=list)  # the tokens that would complete one


class Filtered:
    def __init__(
        self, rules: TokenFilter, vocab_size: int, grammar: Constraint | None, output: Sequence[int] = ()
    ) -> None:
        """`grammar` has already accepted `output`."""
        self._grammar = grammar
        self._allowed, self._root = _indexed(rules, vocab_size)
        self._begun: list[_Beginning] = []  # those that the output ends with
        for token in output[-max(map(len, rules.banned), default=1) :]:
            self._follow(token)

    def mask(self) -> bytes:
        bits = _without(self._allowed, (token for node in self._begun for token in node.endings))
        if self._grammar:
            bits &= _bits(self._grammar.mask(), len(bits))
        if not bits.any():
            raise RequestError("bad_words or allowed_token_ids leave no token that could come next", "grammar")
        return bits.tobytes()

    def advance(self, token: int) -> bool:
        self._follow(token)
        return self._grammar.advance(token) if self._grammar else False

    def _follow(self, token: int) -> None:
        self._begun = [node.longer[token] for node in (self._root, *self._begun) if token in node.longer]


@lru_cache(maxsize=16)
def _indexed(rules: TokenFilter, vocab_size: int) -> tuple[np.ndarray, _Beginning]:
    """The tokens that are ever allowed, and the banned sequences as a tree. A request's choices share them."""
    root = _Beginning()
    for *beginning, last in rules.banned:
        node = root
        for token in beginning:
            node = node.longer.setdefault(token, _Beginning())
        if last < vocab_size:
            node.endings.append(last)
    everything = np.packbits(np.ones(vocab_size, bool), bitorder="little")
    allowed = _bits(rules.allowed, len(everything)) if rules.allowed else everything
    return _without(allowed, root.endings), root


def _bits(mask: bytes, size: int) -> np.ndarray:
    return np.frombuffer(mask[:size].ljust(size, b"\0"), np.uint8)


def _without(bits: np.ndarray, tokens: Iterable[int]) -> np.ndarray:
    left = bytearray(bits.data)
    for token in tokens:
        left[token // 8] &= ~(1 << token % 8)
    return np.frombuffer(left, np.uint8)
