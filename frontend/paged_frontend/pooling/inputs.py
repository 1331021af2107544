"""Keeps one input's tokens in parts: those that truncation may drop, and those that the model needs around them."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

Side = Literal["left", "right"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Input:
    """The fields are in the order of the input. A single text is `last` alone."""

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

    @property
    def length(self) -> int:
        return self.fixed_length + len(self.first) + len(self.last)

    def truncated_to(self, length: int, side: Side) -> Self:
        """Follows Transformers' `longest_first`: the shorter text keeps up to half the room, and the other the rest."""
        room = length - self.fixed_length
        for_shorter = min(len(self.first), len(self.last), room // 2)
        for_first = for_shorter if len(self.first) <= len(self.last) else room - for_shorter
        first = truncated(self.first, for_first, side)
        last = truncated(self.last, room - for_first, side)
        return replace(self, first=first, last=last)


def truncated(tokens: list[int], count: int | None, side: Side = "right") -> list[int]:
    """Keeps up to `count` tokens, and drops the rest from that side."""
    if count is None or len(tokens) <= count:
        return tokens
    return tokens[len(tokens) - count :] if side == "left" else tokens[:count]
