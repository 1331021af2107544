"""Rules for an object whose members may come in any order, each at most once, with all that are required.

They are llguidance's parametric rules, which carry 64 bits of state. Each of the first members has a bit that says
whether it has come. In a wider object, further required members keep their order among themselves and are counted,
and further optional ones may repeat.
"""

from collections.abc import Sequence
from dataclasses import dataclass

_FLAGS = 52
_COUNTER = f"[{_FLAGS}:64]"


@dataclass(frozen=True, slots=True)
class Member:
    text: str  # This expression matches the member's start.
    then: str  # This parametric rule matches all that follows.
    required: bool = False
    repeats: bool = False


class AnyOrder:
    def __init__(self, required: int, optional: int, is_open: bool) -> None:
        """Takes the numbers of named members. An object that `is_open` also has members of other names."""
        self._flagged_required = min(required, _FLAGS)
        self._counted = required - self._flagged_required
        self._flagged = min(required + optional, _FLAGS)
        self._is_endless = is_open or required + optional > self._flagged + self._counted

    def choice(self, members: Sequence[Member]) -> str:
        """Returns the body of a parametric rule that matches any member that may come next, and all that follows."""
        options = []
        for place, member in enumerate(sorted(members, key=lambda each: (each.repeats, not each.required))):
            start = f"{member.text} {member.then.removesuffix('::_')}"
            if place < self._flagged:
                options.append(f"{start}::set_bit({place}) %if bit_clear({place})")
            elif member.required:
                options.append(f"{start}::incr({_COUNTER}) %if eq({_COUNTER}, {place - _FLAGS})")
            else:
                options.append(f"{start}::_")
        return " | ".join(options)

    def continuation(self, more: str, end: str) -> str:
        """Returns the body of a parametric rule that matches `more` if a member may come, and `end` if none must."""
        if not self._is_endless:
            more += f" %if not({self._have_come(self._flagged)})"
        if self._flagged_required:
            end += f" %if {self._have_come(self._flagged_required)}"
        return f"{more} | {end}"

    def more_or_else(self, more: str, otherwise: str) -> str:
        """Returns the body of a parametric rule that matches `more` if a member may come, and else `otherwise`."""
        if self._is_endless:
            return more
        is_full = self._have_come(self._flagged)
        return f"{more} %if not({is_full}) | {otherwise} %if {is_full}"

    def end_or_else(self, end: str, otherwise: str) -> str:
        """Returns the body of a rule that matches `end` if no member must come, and else `otherwise`."""
        if not self._flagged_required:
            return end
        is_complete = self._have_come(self._flagged_required)
        return f"{end} %if {is_complete} | {otherwise} %if not({is_complete})"

    def _have_come(self, flags: int) -> str:
        condition = f"is_ones([0:{flags}])"
        return f"and({condition}, eq({_COUNTER}, {self._counted}))" if self._counted else condition
