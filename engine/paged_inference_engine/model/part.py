"""What the decoder needs from a part, and what every part needs to do its work."""

from dataclasses import dataclass
from typing import Generic, Protocol

from torch import Tensor

from ..group import Group
from ..ops.interface import Ops
from ..ops.records import Batch, Linear, Packed, Stores


class Part(Protocol):
    def __call__(self, x: Tensor, batch: Batch, stores: Stores) -> Tensor:
        """The hidden states with this part's output added. It may overwrite `x`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Site(Generic[Packed]):
    """Where a part runs."""

    ops: Ops[Packed]
    group: Group
    drops_rows: bool  # the last layer, once every row is in its memory, goes on with only those that yield logits

    def kept_rows(self, batch: Batch) -> Tensor | None:
        """None is all."""
        return batch.outputs if self.drops_rows else None

    def residual(self, x: Tensor) -> Tensor | None:
        """The ranks' outputs are summed, so only one of them adds the part's input."""
        return x if self.group.leads else None

    def add_mixed(self, x: Tensor, mixed: Tensor, out: Linear[Packed], batch: Batch) -> Tensor:
        """x + out(mixed), for a part that mixes rows. No row needs another after it, so it drops those not kept."""
        if (kept := self.kept_rows(batch)) is not None:
            x, mixed = x.index_select(0, kept), mixed.index_select(0, kept)
        return self.group.sum(self.ops.linear(mixed, out, add_to=self.residual(x)))
