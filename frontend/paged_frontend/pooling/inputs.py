"""One input's tokens, in parts: those that truncation may drop, and those that the model needs around them."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

Side = Literal["left", "right"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Input:
    """The parts are in order. A single text is `last` alone."""

    opening: list[int] = field(default_factory=list)
    first: list[int] = field(default_factory=list)
    between: list[int] = field(default_factory=list)
    last: list[int]
    ending: list[int] = field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        return self.opening + self.first + self.between + self.last + self.ending

    @property
    def last_starts_at(self) -> int:
        return len(self.opening) + len(self.first) + len(self.between)

    @property
    def fixed_length(self) -> int:
        return len(self.opening) + len(self.between) + len(self.ending)

    def cut_to(self, length: int, side: Side) -> Self:
        """As Transformers' `longest_first`: the shorter text keeps up to half of the room, and the longer the rest."""
        room, first, last = length - self.fixed_length, len(self.first), len(self.last)
        for_shorter = min(first, last, room // 2)
        for_first = for_shorter if first <= last else room - for_shorter
        return replace(self, first=kept(self.first, for_first, side), last=kept(self.last, room - for_first, side))


def kept(tokens: list[int], count: int | None, side: Side = "right") -> list[int]:
    """The rest is dropped from that side."""
    if count is None or len(tokens) <= count:
        return tokens
    return tokens[len(tokens) - count :] if side == "left" else tokens[:count]
