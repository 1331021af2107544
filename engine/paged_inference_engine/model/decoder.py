"""Holds the one forward pass. Families differ only in their parts, and devices only in `ops`."""

from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, Self

import torch
from torch import Tensor

from ..ops.interface import Ops
from ..ops.records import Batch, Linear, Norm, Packed
from .decision_head import DecisionHead
from .drafts.block import BlockHead
from .drafts.chain import ChainHead
from .layer_inputs import LayerInputs
from .part import KeepsMemory, Part, View
from .pooling_head import Dense
from .tower import Tower
from .vocab_split import VocabSplit


class Forward(NamedTuple):
    """Holds the results of a forward pass."""

    hidden: Tensor  # These are the hidden states of the output rows.
    row_sums: Tensor | None  # See `Batch.row_sums`.
    taps: list[Tensor]  # These are all rows' hidden states, at each of `Decoder.taps`.


@dataclass(frozen=True, slots=True, kw_only=True)
class Decoder(Generic[Packed]):
    ops: Ops[Packed]
    split: VocabSplit  # It says which rows of `embedding` and `head` this rank has.
    embedding: Tensor
    embedding_scale: float
    position_embedding: Tensor | None
    segment_embedding: Tensor | None  # It has one row for the first text of a pair, and one for the second.
    layer_inputs: LayerInputs[Packed] | None
    parts: list[Part]
    last_parts: int  # So many of them run from the last one that mixes rows on. With 0, none drops rows.
    norm: Norm
    head: Linear[Packed] | None  # A model has one of these three, and only its leading rank has either of the others.
    decision_head: DecisionHead | None
    pooling_head: list[Dense | None]  # A step that the checkpoint lacks must come from a request's adapter.
    tower: Tower | None  # Only the leading rank has it. It runs before `forward`, which gets its features.
    logit_cap: float | None  # `head` divides by it.
    # A decision head reads the last part's output at every position: [page, token, hidden]. Padding has the last page.
    hidden_states: Tensor | None = None
    draft_head: ChainHead[Packed] | BlockHead[Packed] | None = None
    taps: tuple[int, ...] = ()  # The draft head reads the hidden states after so many parts.

    def with_memory(self, views: list[View | None]) -> Self:
        """Returns the same model, ready to run on the views that were cut for `ModelSpec.needs`."""
        parts = list(self.parts)
        own_views = views[: len(parts)]
        further_views = views[len(parts) :]
        for index, view in enumerate(own_views):
            if view:
                part = parts[index]
                assert isinstance(part, KeepsMemory)
                parts[index] = part.with_memory(view)
        if self.draft_head:
            return replace(self, parts=parts, draft_head=self.draft_head.with_memory(further_views))
        hidden_states = next((view.arrays[0][0, :, 0] for view in further_views if view), None)
        return replace(self, parts=parts, hidden_states=hidden_states)

    def abridged(self, indexes: list[int]) -> Self:
        """Returns a model of only these parts, which launches their kernels and the draft head's."""
        return replace(self, parts=[self.parts[index] for index in indexes], taps=(0,) * len(self.taps))

    def forward(self, batch: Batch) -> Forward:
        """Puts every row into its sequence's memory, and finishes the output rows."""
        x = self.split.look_up(self.embedding, batch.tokens)
        if self.embedding_scale != 1:
            x *= self.embedding_scale
        if batch.images:
            x = torch.where(batch.images.is_image, batch.images.features, x)
        if self.position_embedding is not None:
            x += self.position_embedding.index_select(0, batch.positions)
        if self.segment_embedding is not None:
            in_second_text = batch.positions >= batch.second_texts[batch.slots]
            x += self.segment_embedding.index_select(0, in_second_text.int())
        if self.layer_inputs:
            batch = replace(batch, layer_inputs=self.layer_inputs(x, batch))
        tapped = {}
        for done in range(len(self.parts) + 1):
            if done in self.taps:
                tapped[done] = x.clone() if done < len(self.parts) else x  # A part may overwrite its input.
            if done == len(self.parts) - self.last_parts and batch.row_sums is not None:
                torch.sum(x, 1, dtype=torch.float32, out=batch.row_sums)
            if done < len(self.parts):
                x = self.parts[done](x, batch)
        if not self.last_parts and batch.outputs is not None:
            x = x.index_select(0, batch.outputs)
        if self.hidden_states is not None:
            block_size = self.hidden_states.shape[1]
            pages = batch.blocks[batch.slots, batch.positions // block_size].where(batch.slots >= 0, -1)
            self.hidden_states[pages, batch.positions % block_size] = x.to(self.hidden_states.dtype)
        return Forward(x, batch.row_sums, [tapped[done] for done in self.taps])

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns the logits of all tokens. Every rank must call it for the same rows."""
        assert self.head
        logits = self.ops.linear(hidden, self.head, norm=self.norm)
        return self.split.join(logits.tanh_().mul_(self.logit_cap) if self.logit_cap else logits)
