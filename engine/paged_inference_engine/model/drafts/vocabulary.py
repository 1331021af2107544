"""Turns a draft head's results into logits.

The vocabulary's matrix is most of what a pass reads, so drafts get a smaller copy of it. That cannot change a reply. A
CPU's copy has 8 bits. A GPU's has four, and the few largest logits are then computed again from the exact matrix.
"""

from dataclasses import dataclass, replace
from typing import Generic, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.interface import Ops
from ...ops.records import Linear, Packed
from ...ops.weight import LARGEST_GROUP, Weight
from ...weights.reader import Reader
from ..vocab_split import VocabSplit

MOST_ROUGH_ROWS = 64  # For more, dequantizing the copy takes longer than reading the exact matrix.
QUANTIZED_ROWS = 2**13  # So many are quantized at a time, which bounds the memory that it takes.


@dataclass(frozen=True, slots=True, kw_only=True)
class Vocabulary(Generic[Packed]):
    split: VocabSplit  # It divides the head's own tokens.
    head: Linear[Packed]
    exact: Tensor | None  # If `head` is a copy in four bits, this is the plain matrix.
    token_ids: Tensor | None  # int64. Where the head has only some of the target's tokens, these are they.
    target_size: int

    def logits(self, ops: Ops[Packed], normed: Tensor) -> Tensor:
        """Returns a logit for each of the head's own tokens."""
        if self.exact is None:
            logits = ops.linear(normed, self.head)
        elif len(normed) > MOST_ROUGH_ROWS:
            logits = F.linear(normed, self.exact)
        else:
            logits = ops.linear(normed, self.head)
            ops.rescore(logits, normed, self.exact)
        return self.split.join(logits)

    def for_all_tokens(self, logits: Tensor) -> Tensor:
        """Gives each logit its token's column. A draft can then be drawn with the noise that the target will use."""
        if self.token_ids is None:
            return logits
        return logits.new_full((len(logits), self.target_size), -torch.inf).index_copy_(1, self.token_ids, logits)


def smaller_copy(
    weight: Weight, reader: Reader[Packed], code: Literal["float", "int4", "int8"]
) -> tuple[Linear[Packed], Tensor | None]:
    """Returns a `Vocabulary`'s `head` and `exact`. A matrix that is quantised already stays as it is."""
    if code != "int4":
        return replace(reader, code=code).pack(Linear(weight)), None
    if weight.format != "float":
        return reader.pack(Linear(weight)), None
    pieces = [_in_four_bits(rows) for rows in weight.codes.split(QUANTIZED_ROWS)]
    return reader.pack(Linear(Weight.joined(pieces, torch.cat))), weight.codes.contiguous()


def _in_four_bits(matrix: Tensor) -> Weight:
    """Rounds to the nearest of 16 levels, with a scale for each group of inputs."""
    inputs = matrix.shape[1]
    groups = F.pad(matrix, (0, -inputs % LARGEST_GROUP)).unflatten(1, (-1, LARGEST_GROUP)).float()
    scales = (groups.abs().amax(2) / 7.5).to(matrix.dtype).clamp_(min=torch.finfo(matrix.dtype).tiny)
    levels = (groups / scales[..., None]).round_().clamp_(-8, 7)
    codes = (levels + 8).to(torch.uint8).flatten(1)[:, :inputs]
    return Weight(codes[:, 0::2] | codes[:, 1::2] << 4, "int4", group=LARGEST_GROUP, scales=scales)
