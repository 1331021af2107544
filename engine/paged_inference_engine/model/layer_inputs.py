"""Small Gemmas give each layer an embedding of the token of its own."""

from dataclasses import dataclass, replace
from typing import Generic

from torch import Tensor

from ..ops.interface import Ops
from ..ops.records import Batch, Linear, Norm, Packed
from ..spec.model import LayerInputSpec, LayerInputsSpec
from ..weights.adapter_stacks import NO_ROOM
from ..weights.checkpoint import ALL
from ..weights.reader import Reader
from .part import Site


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerInputs(Generic[Packed]):
    ops: Ops[Packed]
    table: Tensor  # It stays as it was stored, since it is the model's largest tensor and is only looked up.
    projection: Linear[Packed]
    norm: Norm
    image_token: int | None = None  # An image's rows look this up, in place of their own token.

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        tokens = batch.tokens
        if batch.images and self.image_token is not None:
            tokens = tokens.masked_fill(batch.images.is_image[:, 0], self.image_token)
        width = len(self.norm.gain)
        projected = self.ops.linear(x, self.projection).reshape(-1, width)
        looked_up = self.table.index_select(0, tokens).view(-1, width).to(projected.dtype) * width**0.5
        return self.ops.add_normed(looked_up, projected, self.norm, 2**-0.5).view(len(x), -1, width)


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerInputPart(Generic[Packed]):
    site: Site[Packed]
    layer: int
    gate: Linear[Packed]
    out: Linear[Packed]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        assert batch.layer_inputs is not None
        site = self.site
        given = batch.layer_inputs[:, self.layer]
        adapters = site.kept_adapters(batch)
        if (kept := site.kept_rows(batch)) is not None:
            given = given.index_select(0, kept)
        gated = site.linear(x, self.gate, adapters, activation="gelu").mul_(given)
        return site.end(x, site.linear(gated, self.out, adapters))


def load_layer_inputs(spec: LayerInputsSpec, reader: Reader[Packed], vocab_size: int) -> LayerInputs[Packed]:
    return LayerInputs(
        ops=reader.ops,
        table=reader.plain(spec.table, (vocab_size, spec.projection.outputs), (ALL,)),
        projection=reader.pack(replace(reader.unsplit, adapters=NO_ROOM).split_outputs(spec.projection)),
        norm=reader.norm(spec.norm),
    )


def load_layer_input(spec: LayerInputSpec, reader: Reader[Packed], site: Site[Packed]) -> LayerInputPart[Packed]:
    gate = reader.pack(reader.unsplit.split_outputs(spec.gate))
    out = reader.pack(reader.unsplit.split_outputs(spec.out))
    return LayerInputPart(site=site, layer=spec.layer, gate=gate, out=out)
