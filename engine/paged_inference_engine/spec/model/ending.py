"""Any part may end in a norm, which this record describes."""

from dataclasses import dataclass, field

from ..weights import NormSpec


@dataclass(frozen=True, slots=True)
class EndingSpec:
    """An ending norms a part's output before that is added to its input."""

    norm: NormSpec
    scale: str | None = field(default=None, compare=False)  # This one stored number multiplies the sum.
