"""This part is multi-head latent attention (MLA). It keeps a latent and one shared key for each position."""

from dataclasses import dataclass, replace
from typing import Generic, Self

import torch
from torch import Tensor

from ..ops.records import Batch, LatentAttention, Linear, Norm, Packed, Rotation
from ..ops.weight import Weight
from ..spec.model import LatentAttentionSpec
from ..weights.adapter_stacks import NO_ROOM
from ..weights.finite import cast
from ..weights.reader import Reader, with_outputs
from .part import Site, View


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentAttentionPart(Generic[Packed]):
    site: Site[Packed]
    norm: Norm
    projection: Linear[Packed]
    q_norm: Norm | None
    q_up: Linear[Packed] | None
    attention: LatentAttention
    out: Linear[Packed]
    cache: Tensor | None = None  # [page, token, latent and shared key]

    def with_memory(self, view: View) -> Self:
        return replace(self, cache=view.arrays[0][0, :, 0])

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.site.add_mixed(x, self._attend(x, batch), self.out, batch)

    def store(self, x: Tensor, batch: Batch) -> None:
        """Stores the rows' latents, and attends for none of them."""
        self._attend(x, replace(batch, decodes=batch.decodes[:0], tiles=batch.tiles[:0], expanded=None))

    def _attend(self, x: Tensor, batch: Batch) -> Tensor:
        assert self.cache is not None
        site = self.site
        projected = site.linear(x, self.projection, batch.adapters, norm=self.norm)
        queries = projected[:, : -self.attention.kept_dim]
        latents = projected[:, -self.attention.kept_dim :]
        if self.q_up:
            queries = site.linear(queries.contiguous(), self.q_up, batch.adapters, norm=self.q_norm)
        only_outputs = site.kept_rows(batch) is not None
        attended = site.ops.attend_to_latents(
            queries, latents, self.attention, self.cache, batch, only_outputs=only_outputs
        )
        if only_outputs and batch.row_sums is not None:  # No result shows that a dropped row's latent overflowed.
            batch.row_sums.add_(queries[:, 0])
        return attended


def load_latent_attention(
    spec: LatentAttentionSpec, reader: Reader[Packed], site: Site[Packed], *, rotation: Rotation
) -> LatentAttentionPart[Packed]:
    heads = spec.heads // site.group.size
    projection = reader.split_outputs(spec.projection)
    q_up = reader.split_outputs(spec.q_up) if spec.q_up else None
    if spec.interleaved:
        head_dim = spec.plain_dim + spec.rope_dim
        ends_of_queries = [(head + 1) * head_dim for head in range(heads)]
        end_of_key = sum(weight.outputs for weight in projection.weights)
        if q_up:
            q_up = _in_halves(q_up, ends_of_queries, spec.rope_dim)
            projection = _in_halves(projection, [end_of_key], spec.rope_dim)
        else:
            projection = _in_halves(projection, [*ends_of_queries, end_of_key], spec.rope_dim)
    attention = LatentAttention(
        kv_up=_read_kv_up(spec, reader).view(heads, -1, spec.latent_dim),
        plain_dim=spec.plain_dim,
        latent_norm=reader.norm(spec.latent_norm),
        scale=spec.scale,
        rotation=rotation,
    )
    return LatentAttentionPart(
        site=site,
        norm=reader.norm(spec.norm),
        projection=reader.pack(projection),
        q_norm=reader.norm(spec.q_norm) if spec.q_norm else None,
        q_up=reader.pack(q_up) if q_up else None,
        attention=attention,
        out=reader.pack(reader.split_inputs(spec.out)),
    )


def _read_kv_up(spec: LatentAttentionSpec, reader: Reader[Packed]) -> Tensor:
    """Reads this rank's heads. They are multiplied one by one, so they stay neither quantised nor open to adapters."""
    weight = replace(reader, adapters=NO_ROOM).split_outputs(spec.kv_up).weight
    values = cast(f"{spec.kv_up.pieces[0].name}.weight", weight.dequantize(), reader.dtype)
    return reader.as_small(values.contiguous())


def _in_halves(layer: Linear[Weight], ends: list[int], rope_dim: int) -> Linear[Weight]:
    """Reorders the `rope_dim` outputs before each of the `ends`, from adjacent pairs to the halves of a `Rotation`."""
    outputs = sum(weight.outputs for weight in layer.weights)
    order = torch.arange(outputs)
    for end in ends:
        pairs = torch.arange(end - rope_dim, end).view(-1, 2)
        order[end - rope_dim : end] = pairs.T.flatten()
    return with_outputs(layer, order.to(layer.weight.codes.device))
