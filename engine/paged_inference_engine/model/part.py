"""What the decoder needs from a part, and what every part needs to do its work."""

from dataclasses import dataclass
from typing import Generic, Protocol

from torch import Tensor

from ..group import Group
from ..ops.interface import Ops
from ..ops.records import KV, Batch, Packed


class Part(Protocol):
    def __call__(self, x: Tensor, batch: Batch, cache: list[KV]) -> Tensor:
        """The hidden states with this part's output added. It may overwrite `x`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Site(Generic[Packed]):
    """Where a part runs."""

    ops: Ops[Packed]
    group: Group
    last_layer: bool  # once it has stored every row's KV, it goes on with only the rows that yield logits

    def kept_rows(self, batch: Batch) -> Tensor | None:
        """None is all."""
        return batch.outputs if self.last_layer else None

    def residual(self, x: Tensor) -> Tensor | None:
        """The ranks' outputs are summed, so only one of them adds the part's input."""
        return x if self.group.leads else None
