"""What the decoder needs from a part, and what every part needs to do its work."""

from dataclasses import dataclass
from typing import Generic, Protocol

from torch import Tensor

from ..machine.group import Group
from ..ops.interface import Ops
from ..ops.records import Batch, Linear, Norm, Packed, Stores
from ..spec.activation import Activation


class Part(Protocol):
    def __call__(self, x: Tensor, batch: Batch, stores: Stores) -> Tensor:
        """The hidden states with this part's output added. It may overwrite `x`."""


@dataclass(frozen=True, slots=True)
class Ending:
    """See `EndingSpec`."""

    norm: Norm
    scale: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Site(Generic[Packed]):
    """Where a part runs."""

    ops: Ops[Packed]
    group: Group
    drops_rows: bool  # the last layer, once every row is in its memory, goes on with only those that yield logits
    ending: Ending | None = None

    def kept_rows(self, batch: Batch) -> Tensor | None:
        """None is all."""
        return batch.outputs if self.drops_rows else None

    def kept_adapters(self, batch: Batch) -> Tensor | None:
        return batch.adapters if self.kept_rows(batch) is None else batch.output_adapters

    def enter(self, x: Tensor, norm: Norm) -> tuple[Tensor, Norm | None]:
        """What a part adds its output to, and the norm that its first product must still apply."""
        return (self.ops.normalize(x, norm), None) if norm.replaces_input else (x, norm)

    def linear(
        self,
        x: Tensor,
        layer: Linear[Packed],
        adapters: Tensor | None,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """`Ops.linear`, with each row's adapter. No product has both an activation and something to add to."""
        ops = self.ops
        if adapters is None or layer.low_rank is None:
            return ops.linear(x, layer, norm=norm, activation=activation, add_to=add_to)
        x = ops.normalize(x, norm) if norm else x
        return ops.adapted(x, layer, adapters, activation=activation, add_to=add_to)

    def residual(self, x: Tensor) -> Tensor | None:
        """What a part's last product adds to. The ranks' outputs are summed, so only one of them has its input."""
        return x if self.group.leads and not self.ending else None

    def end(self, x: Tensor, y: Tensor) -> Tensor:
        """The part's result, from its input and the sum of the ranks' last products."""
        return self.ops.add_normed(x, y, self.ending.norm, self.ending.scale) if self.ending else y

    def add_mixed(self, x: Tensor, mixed: Tensor, out: Linear[Packed], batch: Batch) -> Tensor:
        """x + out(mixed), for a part that mixes rows. No row needs another after it, so it drops those not kept."""
        if (kept := self.kept_rows(batch)) is not None:
            x, mixed = x.index_select(0, kept), mixed.index_select(0, kept)
        return self.end(x, self.group.sum(self.linear(mixed, out, self.kept_adapters(batch), add_to=self.residual(x))))
