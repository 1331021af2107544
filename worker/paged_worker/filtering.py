"""A `TokenFilter` as the engine's `Constraint`, alone or on top of a grammar."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from paged_common.messages import TokenFilter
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
        self._grammar, self._size = grammar, -(-vocab_size // 8)
        self._root = _Beginning()
        for *beginning, last in rules.banned:
            node = self._root
            for token in beginning:
                node = node.longer.setdefault(token, _Beginning())
            if last < vocab_size:
                node.endings.append(last)
        allowed = self._bits(rules.allowed) if rules.allowed else _everything(vocab_size)
        self._allowed = _without(allowed, self._root.endings)
        self._begun: list[_Beginning] = []  # those that the output ends with
        for token in output[-max(map(len, rules.banned), default=1) :]:
            self._follow(token)

    def mask(self) -> bytes:
        bits = _without(self._allowed, (token for node in self._begun for token in node.endings))
        if self._grammar:
            bits &= self._bits(self._grammar.mask())
        if not bits.any():
            raise RequestError("bad_words or allowed_token_ids leave no token that could come next", "grammar")
        return bits.tobytes()

    def advance(self, token: int) -> bool:
        self._follow(token)
        return self._grammar.advance(token) if self._grammar else False

    def _follow(self, token: int) -> None:
        self._begun = [node.longer[token] for node in (self._root, *self._begun) if token in node.longer]

    def _bits(self, mask: bytes) -> np.ndarray:
        return np.frombuffer(mask[: self._size].ljust(self._size, b"\0"), np.uint8)


def _without(bits: np.ndarray, tokens: Iterable[int]) -> np.ndarray:
    left = bytearray(bits.data)
    for token in tokens:
        left[token // 8] &= ~(1 << token % 8)
    return np.frombuffer(left, np.uint8)


def _everything(vocab_size: int) -> np.ndarray:
    return np.packbits(np.ones(vocab_size, bool), bitorder="little")
