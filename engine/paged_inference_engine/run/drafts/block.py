"""Drafts with a head that makes all its tokens in one pass."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...model.drafts.block import BlockHead
from ...ops.records import Batch, DecodeRows
from .drawing import Drawing


class BlockDrafter:
    def __init__(self, head: BlockHead[Any], drawing: Drawing) -> None:
        self._head = head
        self._drawing = drawing
        self._idle_rows = 0 if head.predicts_next else 1  # So many of a block's first rows give no draft.

    def passes(self, count: int) -> list[range]:
        return [range(self._idle_rows + count)]

    def draft(self, batch: Batch, rows: DecodeRows, *, width: int) -> None:
        head = self._head
        tokens = batch.tokens.masked_fill(rows.ahead > 0, head.mask_token)
        block_ends = batch.positions - rows.ahead + width
        normed = head.forward(tokens, replace(batch, sees_until=block_ends), width=width)

        def drafting(values: Tensor) -> Tensor:
            """Keeps the rows that give a draft, in the order (draft, block)."""
            return values.unflatten(0, (-1, width))[:, self._idle_rows :].transpose(0, 1).flatten(0, 1).contiguous()

        drafts = DecodeRows(slots=drafting(rows.slots), ahead=(drafting(rows.ahead) - self._idle_rows).clamp_(min=0))
        chosen = self._choose(drafting(normed), drafts, newest_tokens=tokens[::width])
        self._drawing.write(chosen, drafts)

    def absorb(self, batch: Batch, taps: list[Tensor]) -> None:
        self._head.absorb(self._head.features(taps), batch)

    def forget(self, slots: Tensor) -> None:
        pass

    def _choose(self, normed: Tensor, drafts: DecodeRows, *, newest_tokens: Tensor) -> Tensor:
        head = self._head
        logits = head.vocabulary.logits(head.ops, normed)
        if not (head.markov or head.selector):
            return self._drawing.pick(head.vocabulary.for_all_tokens(logits), drafts)
        blocks = len(newest_tokens)
        chosen = [newest_tokens]
        for first in range(0, len(normed), blocks):
            own = slice(first, first + blocks)
            corrected = head.after(chosen[-1], logits[own], normed[own])
            own_rows = DecodeRows(slots=drafts.slots[own], ahead=drafts.ahead[own].clone())  # A copy is aligned.
            chosen.append(self._drawing.pick(head.vocabulary.for_all_tokens(corrected), own_rows))
        return torch.cat(chosen[1:])
