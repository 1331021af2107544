"""The part that is one MLP."""

from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from ..ops.records import Activation, Batch, Linear, Norm, Packed, Stores
from ..weights.reader import Reader
from .part import Site
from .spec import MlpSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class MlpPart(Generic[Packed]):
    site: Site[Packed]
    norm: Norm
    up: Linear[Packed]
    activation: Activation
    down: Linear[Packed]

    def __call__(self, x: Tensor, batch: Batch, stores: Stores) -> Tensor:
        site, adapters = self.site, self.site.kept_adapters(batch)
        x, norm = site.enter(x, self.norm)
        wide = site.linear(x, self.up, adapters, norm=norm, activation=self.activation)
        return site.group.sum(site.linear(wide, self.down, adapters, add_to=site.residual(x)))


def load_mlp(spec: MlpSpec, reader: Reader[Packed], site: Site[Packed]) -> MlpPart[Packed]:
    return MlpPart(
        site=site,
        norm=reader.norm(spec.norm),
        up=reader.pack(reader.split_outputs(spec.up)),
        activation=spec.activation,
        down=reader.pack(reader.split_inputs(spec.down)),
    )
