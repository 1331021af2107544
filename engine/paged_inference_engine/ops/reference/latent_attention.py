"""Defines latent attention. It expands each head's keys and values from the latents, which the tuned sets never do."""

import torch
from torch import Tensor

from ..records import LARGEST_KV, Batch, LatentAttention
from .attention import rotate
from .products import normalize


def attend_to_latents(
    queries: Tensor,
    latents: Tensor,
    attention: LatentAttention,
    cache: Tensor,
    batch: Batch,
    *,
    only_outputs: bool = False,
) -> Tensor:
    rotation = attention.rotation
    block_size = cache.shape[1]
    by_head = queries.float().unflatten(1, (attention.heads, -1))
    if rotation.query_scales is not None:
        by_head = by_head * rotation.query_scales[batch.rope_positions, None, None]
    plain_queries, rope_queries = by_head.tensor_split([attention.plain_dim], 2)
    rope_queries = rotate(rope_queries, rotation, batch.rope_positions)

    new_latents, new_keys = latents.float().tensor_split([attention.latent_dim], 1)
    new_keys = rotate(new_keys[:, None], rotation, batch.rope_positions)[:, 0]
    new = torch.cat([normalize(new_latents, attention.latent_norm), new_keys], 1)
    in_range = new.abs() <= LARGEST_KV

    places = zip(batch.slots.tolist(), batch.positions.tolist(), strict=True)
    rows = [(row, batch.blocks[slot], position) for row, (slot, position) in enumerate(places) if slot >= 0]
    for row, blocks, position in rows:
        cache[blocks[position // block_size], position % block_size] = new[row].where(in_range[row], 0).to(cache.dtype)

    results = torch.zeros(len(queries), attention.heads, attention.value_dim)
    for row, blocks, position in rows:
        seen = torch.arange(attention.first_seen, position + 1)
        stored = cache[blocks[seen // block_size], seen % block_size].float()
        seen_latents, shared_keys = stored.tensor_split([attention.latent_dim], 1)
        plain_keys = torch.einsum("hdl,pl->hpd", attention.key_up.float(), seen_latents)
        values = torch.einsum("hdl,pl->hpd", attention.value_up.float(), seen_latents)
        scores = torch.einsum("hd,hpd->hp", plain_queries[row], plain_keys) + rope_queries[row] @ shared_keys.T
        results[row] = torch.einsum("hp,hpd->hd", (scores * attention.scale).softmax(1), values)
        if not in_range[row].all():
            results[row] = torch.nan
            queries[row, 0] = torch.nan
    return results.flatten(1)
