"""Says what the decoder needs from a part, and holds what every part needs to do its work."""

from dataclasses import dataclass
from typing import Generic, Protocol, Self, runtime_checkable

from torch import Tensor

from ..api import StoreShape
from ..machine.group import Group
from ..ops.interface import Ops
from ..ops.records import Batch, Linear, Norm, Packed
from ..spec.activation import Activation


@dataclass(frozen=True, slots=True, kw_only=True)
class View:
    """Holds one part's share of the pool's pages, with a tensor for each array of its `Need`.

    An array that is kept by position has the shape [slab, page, head, token, dim]. A state has [slab, page, row, dim].
    """

    arrays: tuple[Tensor, ...]
    firsts: tuple[int, ...]  # Where parts share a tensor, this one's heads or rows start at these. See `Place.first`.
    store: StoreShape


class Part(Protocol):
    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """Returns the hidden states with this part's output added. It may overwrite `x`."""


@runtime_checkable
class KeepsMemory(Part, Protocol):
    """A part whose spec has a `Need` is also this. The pool is sized after the weights are read, so it comes later."""

    def with_memory(self, view: View) -> Self:
        """Returns the same part, ready to run on these pages."""


@dataclass(frozen=True, slots=True)
class Ending:
    """Holds the weights of an `EndingSpec`."""

    norm: Norm
    scale: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Site(Generic[Packed]):
    """Says where a part runs: on which operations, among which ranks, and on which of the step's rows."""

    ops: Ops[Packed]
    group: Group
    # The last part that mixes rows keeps only the output rows, once every row is in its memory. Later parts get those.
    drops_rows: bool
    ending: Ending | None = None

    def kept_rows(self, batch: Batch) -> Tensor | None:
        """Returns the rows that the part's result has, or None if it has them all."""
        return batch.outputs if self.drops_rows else None

    def kept_adapters(self, batch: Batch) -> Tensor | None:
        return batch.adapters if self.kept_rows(batch) is None else batch.output_adapters

    def enter(self, x: Tensor, norm: Norm) -> tuple[Tensor, Norm | None]:
        """Returns what a part adds its output to, and the norm that its first product must still apply."""
        if norm.replaces_input:
            return self.ops.normalize(x, norm), None
        return x, norm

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
        """Runs `Ops.linear` with each row's LoRA adapter. No product has both an activation and something to add to."""
        if adapters is None or layer.low_rank is None:
            return self.ops.linear(x, layer, norm=norm, activation=activation, add_to=add_to)
        if norm:
            x = self.ops.normalize(x, norm)
        return self.ops.adapted(x, layer, adapters, activation=activation, add_to=add_to)

    def residual(self, x: Tensor) -> Tensor | None:
        """Returns what a part's last product adds to. The ranks' outputs are summed, so only the leader adds `x`."""
        return x if self.group.leads and not self.ending else None

    def end(self, x: Tensor, y: Tensor) -> Tensor:
        """Returns the part's result, from its input `x` and the sum `y` of the ranks' last products."""
        return self.ops.add_normed(x, y, self.ending.norm, self.ending.scale) if self.ending else y

    def add_mixed(self, x: Tensor, mixed: Tensor, out: Linear[Packed], batch: Batch) -> Tensor:
        """Returns x + out(mixed) for a part that mixes rows, without the rows that nothing later needs."""
        kept = self.kept_rows(batch)
        if kept is not None:
            x = x.index_select(0, kept)
            mixed = mixed.index_select(0, kept)
        y = self.linear(mixed, out, self.kept_adapters(batch), add_to=self.residual(x))
        return self.end(x, self.group.sum(y))
