"""Defines attention through a page table."""

from dataclasses import replace

import torch
from torch import Tensor

from ..records import KV, LARGEST_KV, Attention, Batch, Rotation
from .products import normalize


def tile_rows(attention: Attention) -> int:
    return 1


def attend(qkv: Tensor, attention: Attention, kv: KV, batch: Batch, *, only_outputs: bool = False) -> Tensor:
    heads = attention.heads
    kv_heads = attention.kv_heads
    rotation = attention.rotation
    given = 0 if attention.borrows else kv_heads
    sizes = [heads, given, given, heads if attention.gated else 0]
    queries, keys, values, gates = qkv.float().view(len(qkv), -1, attention.dim).split(sizes, 1)
    queries = rotate(normalize(queries, attention.q_norm), rotation, batch.rope_positions)
    keys = rotate(normalize(keys, attention.k_norm), rotation, batch.rope_positions)
    if attention.norms_values and attention.k_norm:
        values = torch.nn.functional.rms_norm(values, [attention.dim], eps=attention.k_norm.eps)
    if rotation and rotation.query_scales is not None:
        queries = queries * rotation.query_scales[batch.rope_positions, None, None]

    places = zip(batch.slots.tolist(), batch.positions.tolist(), strict=True)
    tables = batch.window_pages if kv.spread else batch.blocks
    rows = [(row, tables[slot], position) for row, (slot, position) in enumerate(places) if slot >= 0]
    overflowed = []
    if not attention.borrows:
        for row, blocks, position in rows:
            new = torch.stack([keys[row], values[row]])
            _store(kv, blocks, position, new)
            if not (new.abs() <= LARGEST_KV).all():
                overflowed.append(row)
    results = torch.zeros_like(queries)
    for row, blocks, position in rows:
        first = max(attention.first_seen, position + 1 - attention.window if attention.window else 0)
        end = position + 1 if attention.causal else int(batch.lengths[batch.slots[row]])
        if attention.looks_ahead and batch.sees_until is not None:
            end = max(end, int(batch.sees_until[row]))
        seen_keys, seen_values = _read(kv, blocks, torch.arange(first, end)).unbind(1)
        grouped = queries[row].view(kv_heads, heads // kv_heads, attention.dim)
        scores = torch.einsum("kgd,pkd->kgp", grouped, seen_keys) * attention.scale
        if attention.sinks is not None:
            scores = torch.cat([scores, attention.sinks.view(kv_heads, -1, 1)], 2)
        weights = scores.softmax(2)[:, :, : len(seen_keys)]
        results[row] = torch.einsum("kgp,pkd->kgd", weights, seen_values).flatten(0, 1)
    results[overflowed] = torch.nan
    qkv[overflowed, 0] = torch.nan
    return (results * gates.sigmoid() if attention.gated else results).flatten(1)


def store_kv(keys_and_values: Tensor, attention: Attention, kv: KV, batch: Batch) -> None:
    queries = keys_and_values.new_zeros(len(keys_and_values), attention.heads * attention.dim)
    attend(torch.cat([queries, keys_and_values], 1), replace(attention, gated=False, first_seen=0), kv, batch)


def rotate(heads: Tensor, rotation: Rotation | None, positions: Tensor) -> Tensor:
    if rotation is None:
        return heads
    cos, sin = rotation.table[positions, None].chunk(2, 2)
    half = cos.shape[2]
    first, second, unrotated = heads.tensor_split([half, 2 * half], 2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, unrotated], 2)


def _store(kv: KV, blocks: Tensor, position: int, new: Tensor) -> None:
    """Stores one position. `new` is [K or V, kv head, dim]."""
    (places,) = _places(kv, blocks, torch.tensor([position]))
    new = torch.where(new.abs() <= LARGEST_KV, new, 0)
    if kv.scales is not None:
        scales = (new.abs().amax(2) / 127).clamp(min=1e-6).half()
        kv.scales.view(-1)[places] = scales
        new = (new / scales[..., None]).round().clamp(-127, 127)
    kv.data.flatten(0, 3)[places] = new.to(kv.data.dtype)


def _read(kv: KV, blocks: Tensor, positions: Tensor) -> Tensor:
    """Returns the stored values, as [position, K or V, kv head, dim]."""
    places = _places(kv, blocks, positions)
    stored = kv.data.flatten(0, 3)[places].float()
    return stored if kv.scales is None else stored * kv.scales.view(-1)[places, None]


def _places(kv: KV, blocks: Tensor, positions: Tensor) -> Tensor:
    """Returns rows of the cache, as [position, K or V, kv head]."""
    _, pages, page_heads, block_size, _ = kv.data.shape
    block = positions[:, None] // block_size
    token = positions[:, None, None] % block_size
    if kv.spread:
        page_in_block, in_first_page = kv.spread.places.unbind(1)
        heads = blocks[block * kv.spread.pages + page_in_block] * page_heads + in_first_page
    else:
        heads = blocks[block] * page_heads + torch.arange(page_heads)
    return torch.stack([heads, heads + pages * page_heads], 1) * block_size + token
