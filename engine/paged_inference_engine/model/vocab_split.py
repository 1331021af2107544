"""Divides the embedding and the head among the ranks, by token. A rank that works alone has both whole."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..machine.group import Group
from ..ops.records import Packed
from ..ops.weight import Weight
from ..weights.checkpoint import ALL
from ..weights.reader import Reader

SHARE_MULTIPLE = 128  # A share is whole blocks of FP8, and its rows of logits are aligned.


def tokens_per_rank(vocab_size: int, ranks: int) -> int:
    """Returns the length of each rank's run of tokens. The last runs may reach past the vocabulary's end."""
    if ranks == 1:
        return vocab_size
    return -(-vocab_size // (ranks * SHARE_MULTIPLE)) * SHARE_MULTIPLE


@dataclass(frozen=True, slots=True)
class VocabSplit:
    """Each rank has the rows of one run of tokens. All ranks must call `look_up` and `join` together."""

    group: Group
    vocab_size: int

    @property
    def own_tokens(self) -> range:
        count = tokens_per_rank(self.vocab_size, self.group.size)
        return range(self.group.rank * count, (self.group.rank + 1) * count)

    def look_up(self, embedding: Tensor, tokens: Tensor) -> Tensor:
        """Returns the tokens' embeddings. Every rank but a token's own adds zeros, so the sum is exact."""
        if not self.group.backend:
            return embedding.index_select(0, tokens)
        rows = tokens - self.own_tokens.start
        own_rows = rows.clamp(0, len(embedding) - 1)
        found = embedding.index_select(0, own_rows)
        return self.group.sum(found.masked_fill_((rows != own_rows)[:, None], 0))

    def join(self, own_logits: Tensor) -> Tensor:
        """Returns the logits of all tokens, given each rank's for its own."""
        if not self.group.backend:
            return own_logits
        by_rank = self.group.gather(own_logits)
        return by_rank.transpose(0, 1).flatten(1)[:, : self.vocab_size].contiguous()

    def read_embedding(self, reader: Reader[Packed], name: str, width: int) -> Tensor:
        return self._read(lambda rows: Weight(reader.tensor(name, (self.vocab_size, width), (rows,)))).codes

    def read_head(self, reader: Reader[Packed], name: str, width: int) -> Weight:
        return self._read(lambda rows: reader.matrices.read(name, (self.vocab_size, width), rows))

    def _read(self, read_rows: Callable[[slice], Weight]) -> Weight:
        """Reads this rank's rows. Copies of the last token's stand for those past the end."""
        if self.group.size == 1:
            return read_rows(ALL)
        own = self.own_tokens
        last_token = self.vocab_size - 1
        first = min(own.start, last_token)
        stored = read_rows(slice(first, min(own.stop, self.vocab_size)))
        tokens = torch.arange(own.start, own.stop, device=stored.codes.device).clamp(max=last_token)
        return stored.rows(tokens - first)
