"""This part is one MLP, perhaps with experts beside it."""

from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from ..ops.records import Batch, Branch, Linear, Norm, Packed
from ..spec.activation import Activation
from ..spec.model import MlpSpec
from ..weights.reader import Reader
from .experts import ExpertsPart, load_experts
from .part import Site


@dataclass(frozen=True, slots=True, kw_only=True)
class Beside(Generic[Packed]):
    """Holds the weights of a `BesideSpec`. The part has an ending, so these experts add to nothing."""

    experts: ExpertsPart[Packed]
    mlp_norm: Norm
    experts_norm: Norm


@dataclass(frozen=True, slots=True, kw_only=True)
class MlpPart(Generic[Packed]):
    site: Site[Packed]
    norm: Norm
    up: Linear[Packed]
    activation: Activation
    down: Linear[Packed]
    beside: Beside[Packed] | None

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        site = self.site
        adapters = site.kept_adapters(batch)
        x, norm = site.enter(x, self.norm)
        if adapters is not None and (self.up.low_rank or self.down.low_rank):
            wide = site.linear(x, self.up, adapters, norm=norm, activation=self.activation)
            y = site.linear(wide, self.down, adapters, add_to=site.residual(x))
        else:
            y = site.ops.mlp(x, self.up, self.down, norm=norm, activation=self.activation, add_to=site.residual(x))
        y = site.group.sum(y)
        if not self.beside:
            return site.end(x, y)
        assert site.ending
        routed = Branch(self.beside.experts(x, batch), self.beside.experts_norm)
        return site.ops.add_branches(x, Branch(y, self.beside.mlp_norm), routed, site.ending.norm, site.ending.scale)


def load_mlp(spec: MlpSpec, reader: Reader[Packed], site: Site[Packed]) -> MlpPart[Packed]:
    beside = None
    if spec.beside:
        beside = Beside(
            experts=load_experts(spec.beside.experts, reader, site),
            mlp_norm=reader.norm(spec.beside.mlp_norm),
            experts_norm=reader.norm(spec.beside.experts_norm),
        )
    return MlpPart(
        site=site,
        norm=reader.norm(spec.norm),
        up=reader.pack(reader.split_outputs(spec.up)),
        activation=spec.activation,
        down=reader.pack(reader.split_inputs(spec.down)),
        beside=beside,
    )
