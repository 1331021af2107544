"""Draws a head's drafts from its logits, and puts them in their slots."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...machine.group import Group
from ...ops.interface import Ops
from ...ops.records import LENGTH, DecodeRows, Table


@dataclass(frozen=True, slots=True, kw_only=True)
class Drawing:
    ops: Ops[Any]
    group: Group
    table: Table
    vocab_size: int

    def pick(self, logits: Tensor, rows: DecodeRows) -> Tensor:
        """Draws with each request's own settings, and the noise that the target will use at that position.

        The closer the head's distribution is to the target's, the more often both then draw the same token. Whatever
        the logits hold, the result is a token of the vocabulary.
        """
        without_padding = DecodeRows(slots=rows.slots.clamp(min=0), ahead=rows.ahead)
        return self.ops.pick(logits, self.table, without_padding, filtered=True).clamp_(0, self.vocab_size - 1)

    def write(self, tokens: Tensor, rows: DecodeRows) -> None:
        """Gives every rank the leader's drafts. Those of padding go to a row's last cell, which no sequence reaches."""
        tokens = self.group.broadcast(tokens)
        positions = self.table.header[rows.slots, LENGTH] + rows.ahead
        self.table.tokens[rows.slots, positions.where(rows.slots >= 0, -1)] = tokens
