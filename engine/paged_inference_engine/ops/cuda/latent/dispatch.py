"""Chooses and launches the kernels of latent attention. cuBLAS does each head's products before and after them."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv
from triton.language import constexpr

from ...records import KV, Attention, Batch, LatentAttention
from ..attention.decode import MOST_SPLITS, SPLIT_ROWS, merge
from ..attention.dispatch import cache_of, head_prep, heads_of
from ..attention.kv import Cache, Heads
from ..attention.loop import PART_TAIL
from ..launch import launch, multiprocessors, shared_memory
from .kernels import Queries, latent_decode, latent_prefill, store_latents

LARGE_SHARED_MEMORY = 160 * 1024  # An A100 or an H100 has more than this, and an L4 or an RTX card has less.


class _Tiling(NamedTuple):
    queries: int
    keys: int  # The loop takes this many positions at a time.
    warps: int
    stages: int


class _Layer(NamedTuple):
    """Holds what each of a layer's attention kernels needs."""

    queries: Queries
    cache: Cache
    heads: Heads  # To the kernels, the latent is one head,
    rope_heads: Heads  # and the shared key is another.


def attend_to_latents(
    queries: Tensor,
    latents: Tensor,
    attention: LatentAttention,
    cache: Tensor,
    batch: Batch,
    *,
    only_outputs: bool = False,
) -> Tensor:
    """Stores the batch's latents, and attends. See `Ops.attend_to_latents`."""
    rows = len(queries)
    rope = attention.rotation.table
    scales = attention.rotation.query_scales
    shifts = batch.rope_shifts
    absorbed = queries.new_empty(rows, attention.heads, attention.latent_dim)
    layer = _Layer(
        queries=Queries(
            absorbed=absorbed,
            absorbed_prep=head_prep(None, rope=None, position_scales=scales, shifts=shifts),
            stored=queries,
            rope_prep=head_prep(None, rope=rope, position_scales=scales, shifts=shifts),
            ROW_STRIDE=constexpr(queries.stride(0)),
            PLAIN_DIM=constexpr(attention.plain_dim),
        ),
        cache=cache_of(KV(cache[None, :, None], None), batch),
        heads=_one_kv_head(attention, attention.latent_dim),
        rope_heads=_one_kv_head(attention, attention.rope_dim),
    )
    launch(
        store_latents, grid=(rows,), num_warps=2,
        latents=latents, queries=queries, slots=batch.slots, positions=batch.positions,
        latent_prep=head_prep(attention.latent_norm, rope=None, position_scales=None),
        key_prep=head_prep(None, rope=rope, position_scales=None, shifts=shifts),
        cache=layer.cache, heads=layer.heads, rope_heads=layer.rope_heads,
        LATENTS_STRIDE=latents.stride(0), QUERIES_STRIDE=queries.stride(0),
    )  # fmt: skip
    plain_queries = queries.unflatten(1, (attention.heads, -1))[:, :, : attention.plain_dim]
    _multiply_by_head(plain_queries, attention.key_up, out=absorbed)
    if len(batch.tiles):
        _attend_chunks(layer, batch, batch.output_tiles if only_outputs else batch.tiles)
    if len(batch.decodes):
        _attend_decodes(layer, batch)
    results = queries.new_empty(rows, attention.heads, attention.value_dim)
    _multiply_by_head(absorbed, attention.value_up.mT, out=results)
    return results.flatten(1)


def _multiply_by_head(x: Tensor, matrices: Tensor, *, out: Tensor) -> None:
    """Multiplies [row, head, inputs] by [head, inputs, outputs]. Only the interpreter gets matrices of another type."""
    torch.bmm(x.transpose(0, 1), matrices.to(x.dtype), out=out.transpose(0, 1))


def _one_kv_head(attention: LatentAttention, dim: int) -> Heads:
    layer = Attention(
        heads=attention.heads,
        kv_heads=1,
        dim=dim,
        scale=attention.scale,
        rotation=None,
        first_seen=attention.first_seen,
    )
    return heads_of(layer)


def _tiling(layer: _Layer, *, most_queries: int) -> _Tiling:
    """Returns tiles that fit the card's registers and shared memory. They have not been timed."""
    if layer.cache.data.itemsize == 4:
        return _Tiling(queries=16, keys=16, warps=8, stages=1)
    queries = 16 if most_queries <= 16 else 32
    if shared_memory() < LARGE_SHARED_MEMORY:
        return _Tiling(queries=queries, keys=16, warps=4, stages=3)
    return _Tiling(queries=queries, keys=min(32, layer.cache.BLOCK_SIZE.value), warps=8, stages=5)


def _attend_chunks(layer: _Layer, batch: Batch, tiles: Tensor) -> None:
    queries_in_tile = batch.tile_rows * layer.heads.QUERIES.value
    tiling = _tiling(layer, most_queries=queries_in_tile)
    launch(
        latent_prefill, grid=(cdiv(queries_in_tile, tiling.queries), len(tiles)),
        num_warps=tiling.warps, num_stages=tiling.stages,
        queries=layer.queries, tiles=tiles, slots=batch.slots, positions=batch.positions, cache=layer.cache,
        heads=layer.heads, rope_heads=layer.rope_heads, QUERIES=tiling.queries, KEYS=tiling.keys,
    )  # fmt: skip


def _attend_decodes(layer: _Layer, batch: Batch) -> None:
    rows = len(batch.decodes)
    heads = layer.heads.QUERIES.value
    absorbed = layer.queries.absorbed
    tiling = _tiling(layer, most_queries=heads)
    programs_per_split = cdiv(heads, tiling.queries)
    wanted_splits = cdiv(multiprocessors(), programs_per_split)
    most_splits = min(rows + wanted_splits, rows * MOST_SPLITS.value)
    split_rows = min(rows, SPLIT_ROWS.value)
    part_size = layer.heads.PADDED_DIM.value + PART_TAIL.value
    parts = absorbed.new_empty(split_rows, heads, MOST_SPLITS.value, part_size, dtype=torch.float32)
    launch(
        latent_decode, grid=(programs_per_split, most_splits), num_warps=tiling.warps, num_stages=tiling.stages,
        queries=layer.queries, parts=parts, slots=batch.decodes, positions=batch.positions, rows=rows,
        cache=layer.cache, heads=layer.heads, rope_heads=layer.rope_heads,
        QUERIES=tiling.queries, KEYS=tiling.keys, SPLITS=wanted_splits,
    )  # fmt: skip
    launch(
        merge, grid=(heads, split_rows), num_warps=4,
        parts=parts, out=absorbed, slots=batch.decodes, positions=batch.positions, prefixes=None, rows=rows,
        spans=None, heads=layer.heads, KEYS=tiling.keys, SPLITS=wanted_splits,
    )  # fmt: skip
