"""Makes a chosen number of drafts come true, so that random weights can be timed as if their head were trained.

All drafting and checking still runs. Only the sampled tokens are changed, just before they are appended.
"""

import math

import torch
from torch import Tensor

from ...ops.records import LENGTH, DecodeRows, Table


class ForcedAcceptance:
    def __init__(self, length: float, table: Table, vocab_size: int) -> None:
        """A step with enough drafts gains `length` tokens on average, the target's own included."""
        self._length = length
        self._table = table
        self._vocab_size = vocab_size
        self._steps = 0

    def apply(self, tokens: Tensor, rows: DecodeRows) -> Tensor:
        self._steps += 1
        gained = math.floor(self._steps * self._length) - math.floor((self._steps - 1) * self._length)
        drafts = self._table.tokens[rows.slots, self._table.header[rows.slots, LENGTH] + rows.ahead]
        has_draft = rows.ahead.roll(-1) > 0
        others = torch.where(tokens == drafts, (tokens + 1) % self._vocab_size, tokens)
        return torch.where(has_draft, torch.where(rows.ahead < gained - 1, drafts, others), tokens)
