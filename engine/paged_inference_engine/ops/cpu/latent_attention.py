"""Latent attention in its absorbed form, where all heads attend to the latents themselves. See `LatentAttention`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..records import LARGEST_KV, Batch, LatentAttention
from .attention import Sight, prepare_step
from .linear import normalize


def attend_to_latents(
    queries: Tensor,
    latents: Tensor,
    attention: LatentAttention,
    cache: Tensor,
    batch: Batch,
    *,
    only_outputs: bool = False,
) -> Tensor:
    block_size = cache.shape[1]
    step = prepare_step(batch, block_size, cache.dtype, attention.rotation, Sight(first_seen=attention.first_seen))
    assert step.rope

    new_latents, new_keys = latents[: step.rows, None].tensor_split([attention.latent_dim], 2)
    new = torch.cat([normalize(new_latents, attention.latent_norm), _rotated(new_keys, *step.rope)], 2)[:, 0]
    in_range = new.abs() <= LARGEST_KV
    pages = batch.blocks[step.slots, step.positions // block_size]
    cache[pages, step.positions % block_size] = new.where(in_range, 0).to(cache.dtype)
    queries[: step.rows, 0].masked_fill_(~in_range.all(1), torch.nan)

    by_head = queries[: step.rows].float().unflatten(1, (attention.heads, -1))
    plain_queries, rope_queries = by_head.tensor_split([attention.plain_dim], 2)
    absorbed = torch.einsum("rhd,hdl->rhl", plain_queries, attention.key_up.float())
    absorbed = torch.cat([absorbed, _rotated(rope_queries, *step.rope)], 2)
    if step.query_scales is not None:
        absorbed *= step.query_scales

    attended = torch.zeros(len(queries), attention.heads, attention.latent_dim)
    for call in step.calls:
        seen = cache[batch.blocks[call.slots, call.blocks]].flatten(1, 2)
        result = _attend_once(absorbed[call.rows].to(cache.dtype), seen[:, None], call.mask, attention.scale)
        attended[call.rows] = result[:, :, : attention.latent_dim]
    attended[: step.rows][~in_range.all(1)] = torch.nan
    return torch.einsum("rhl,hdl->rhd", attended, attention.value_up.float()).flatten(1)


def _rotated(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return heads * cos + heads.roll(heads.shape[2] // 2, 2) * signed_sin


def _attend_once(queries: Tensor, seen: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Attends for [row, head, dim] to [sequence, 1, position, dim].

    PyTorch's fused attention wants values as wide as the keys, so the results also have the shared keys' channels.
    """
    if mask.shape[2] == 1:  # The heads pose as rows, which reads the latents once.
        return F.scaled_dot_product_attention(queries[:, None], seen, seen, mask, scale=scale)[:, 0]
    by_head = queries.unflatten(0, (len(seen), -1)).transpose(1, 2)
    attended = F.scaled_dot_product_attention(by_head, seen, seen, mask, scale=scale, enable_gqa=True)
    return attended.transpose(1, 2).flatten(0, 1)
