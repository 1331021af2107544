"""These are the arguments of latent attention, in its absorbed and expanded forms."""

import dataclasses

import torch

from paged_inference_engine.ops import records
from paged_inference_engine.ops.records import LatentAttention, Rotation
from paged_inference_engine.run.expanded_chunks import in_rounds
from tests.engine.kernel_cases.batches import batch_of
from tests.engine.kernel_cases.tensors import ints, norm


def latent_case(dtype, heads, latent, rope, plain, value, block, decodes=(), chunks=(), scales=False):
    """Spans are (start, rows). The queries and the latents are columns of one matrix, and the cache is full."""
    blocks = max(start + rows for start, rows in [*decodes, *chunks]) // block + 1
    angles = torch.arange(blocks * block)[:, None] * 10000 ** -torch.linspace(0, 1, rope // 2)
    query_scales = 0.5 + torch.rand(len(angles)) if scales else None
    kv_up = (torch.randn(heads, plain + value, latent) / latent**0.5).to(dtype)
    attention = LatentAttention(
        kv_up=kv_up,
        plain_dim=plain,
        latent_norm=norm(latent, dtype),
        scale=(plain + rope) ** -0.5,
        rotation=Rotation(torch.cat([angles.cos(), angles.sin()], 1), query_scales),
    )
    batch = batch_of(decodes, chunks, blocks, tile_rows=24)
    cache = torch.randn(batch.blocks.numel(), block, latent + rope).to(dtype)
    projected = torch.randn(len(batch.slots), heads * (plain + rope) + latent + rope).to(dtype)
    queries, latents = projected.tensor_split([-latent - rope], 1)
    return queries, latents, attention, cache, batch


def expanding(case, *, least_rows, piece_length):
    """The same `latent_case`, in which the chunks of so many rows are to be expanded."""
    *arguments, batch = case
    chunks = [
        records.ExpandedChunk(slot=int(batch.slots[row]), rows=range(row, row + rows), start=int(batch.positions[row]))
        for row, rows in batch.chunks.tolist()
        if rows >= least_rows
    ]
    others = [tile for tile in batch.tiles.tolist() if not any(tile[0] in chunk.rows for chunk in chunks)]
    tiles = ints(others + [tile for tile in batch.tiles.tolist() if tile not in others])
    rounds = in_rounds(chunks, piece_length, tiles.device)
    expanded = records.Expanded(chunks=chunks, other_tiles=len(others), rounds=rounds)
    return *arguments, dataclasses.replace(batch, tiles=tiles, expanded=expanded)
