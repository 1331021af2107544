"""Says how a model that embeds or scores reads a prompt. The model's spec holds it, and the scheduler obeys it."""

from dataclasses import dataclass

from ..files.task import Positions


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingRule:
    positions: Positions
    at_once: bool  # An encoder looks ahead, so its prompt is never cut and none of it can be cached.
    pad_token: int | None = None  # A classifier's last position is the last that does not hold this.

    def pooled(self, tokens: list[int], skipped: int) -> range:
        """Returns the positions whose hidden states are averaged."""
        end = len(tokens)
        while end - 1 > skipped and tokens[end - 1] == self.pad_token:
            end -= 1
        first = end - 1 if self.positions == "last" else skipped
        return range(first, end if self.positions == "all" else first + 1)
