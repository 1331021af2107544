"""Chooses and launches the attention kernels for a batch."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from ...records import KV, Attention, Batch, Cudnn, Norm, Shared
from ..launch import constant, is_sm90_or_later, launch
from .cudnn import attend_by_cudnn
from .decode import MOST_SPLITS, SPLIT_ROWS, Spans, decode, merge
from .kv import Cache, HeadPrep, Heads, heads_per_program, prepare_queries, store
from .loop import PART_TAIL
from .prefill import prefill
from .shared import Prefixes, shared_prefix
from .tilings import DECODE_TILE, HeadSize, for_decodes, for_prefill, for_spans, most_queries, rows_with

LONG_WINDOW = 512  # Within a window of fewer positions, attention is too quick to repay a pass over the queries.


class _Layer(NamedTuple):
    """Holds what each of a layer's kernels needs."""

    qkv: Tensor
    out: Tensor
    attention: Attention
    heads: Heads
    cache: Cache
    q_prep: HeadPrep
    k_prep: HeadPrep

    @property
    def padded_dim(self) -> int:
        return self.heads.PADDED_DIM.value

    @property
    def head_size(self) -> HeadSize:
        return HeadSize(padded_dim=self.padded_dim, itemsize=self.qkv.itemsize, int8=self.cache.scales is not None)

    @property
    def padded_group(self) -> int:
        return next_power_of_2(self.attention.heads // self.attention.kv_heads)

    def new_parts(self, *shape: int) -> Tensor:
        return self.qkv.new_empty(*shape, self.padded_dim + PART_TAIL.value, dtype=torch.float32)


def attend(qkv: Tensor, attention: Attention, kv: KV, batch: Batch, *, only_outputs: bool = False) -> Tensor:
    """Stores the batch's K and V, and attends. See `Ops.attend`."""
    if only_outputs:  # Those are mostly a row or two of each chunk.
        batch = replace(batch, tiles=batch.output_tiles, cudnn=None)
    rotation = attention.rotation
    rope = rotation.table if rotation else None
    query_scales = rotation.query_scales if rotation else None
    layer = _Layer(
        qkv=qkv,
        out=qkv.new_empty(len(qkv), attention.heads * attention.dim),
        attention=attention,
        heads=heads_of(attention),
        cache=cache_of(kv, batch),
        q_prep=head_prep(attention.q_norm, rope=rope, position_scales=query_scales, shifts=batch.rope_shifts),
        k_prep=head_prep(attention.k_norm, rope=rope, position_scales=None, shifts=batch.rope_shifts),
    )
    if not (batch.independent or attention.borrows):  # In an independent batch, `decode` stores K and V itself.
        _store(qkv, batch, k_prep=layer.k_prep, cache=layer.cache, heads=layer.heads)
    if batch.cudnn and not attention.window:
        layer = _attend_by_cudnn(layer, batch, batch.cudnn)
        batch = replace(batch, tiles=batch.tiles[: batch.cudnn.other_tiles])
    elif _prepares_queries_first(layer, batch):
        layer = _with_queries_prepared(layer, batch, places=None, cudnn_queries=None)
    prefixes = None
    if batch.shared and attention.causal and not attention.window:
        prefixes = _attend_shared(layer, batch, batch.shared)
    if len(batch.tiles):
        _attend_chunks(layer, batch, prefixes)
    if len(batch.decodes):
        _attend_decodes(layer, batch, prefixes)
    return layer.out


def store_kv(keys_and_values: Tensor, attention: Attention, kv: KV, batch: Batch) -> None:
    rope = attention.rotation.table if attention.rotation else None
    k_prep = head_prep(attention.k_norm, rope=rope, position_scales=None, shifts=batch.rope_shifts)
    heads = heads_of(replace(attention, heads=0, gated=False))
    _store(keys_and_values, batch, k_prep=k_prep, cache=cache_of(kv, batch), heads=heads)


def _store(qkv: Tensor, batch: Batch, *, k_prep: HeadPrep, cache: Cache, heads: Heads) -> None:
    launch(
        store, grid=(len(qkv),), num_warps=2,
        qkv=qkv, slots=batch.slots, positions=batch.positions, k_prep=k_prep, cache=cache, heads=heads,
        PADDED_KV=next_power_of_2(heads.KV.value),
    )  # fmt: skip


def _prepares_queries_first(layer: _Layer, batch: Batch) -> bool:
    """Says whether the queries get QK-norm and RoPE in a pass of their own.

    That pass costs 1% of a layer, so the attention kernels mostly do its work as they load the queries. But with heads
    of 64 and 256, Triton then keeps the queries in registers, and each product waits for the one before.
    """
    attention = layer.attention
    if not len(batch.tiles) or not (attention.rotation or attention.q_norm):
        return False
    has_short_window = 0 < attention.window < LONG_WINDOW
    return is_sm90_or_later() and layer.padded_dim in (64, 256) and not has_short_window


def _with_queries_prepared(
    layer: _Layer, batch: Batch, *, places: Tensor | None, cudnn_queries: Tensor | None
) -> _Layer:
    """Applies QK-norm and RoPE to all queries, and returns a layer whose kernels do not apply them again."""
    program_heads = heads_per_program(layer.heads)
    launch(
        prepare_queries, grid=(len(layer.qkv), cdiv(layer.attention.heads, program_heads)), num_warps=2,
        qkv=layer.qkv, positions=batch.positions, places=places, cudnn_queries=cudnn_queries, q_prep=layer.q_prep,
        heads=layer.heads, HEADS=program_heads,
    )  # fmt: skip
    return layer._replace(q_prep=head_prep(None, rope=None, position_scales=None))


def _attend_by_cudnn(layer: _Layer, batch: Batch, cudnn: Cudnn) -> _Layer:
    """Attends for cuDNN's chunks. cuDNN cannot apply RoPE, so all of the batch's queries are prepared first."""
    attention = layer.attention
    rows = max(chunk.place + chunk.side for chunk in cudnn.chunks)
    queries = layer.qkv.new_empty(rows, attention.heads, attention.dim)  # A row of padding spoils no other.
    layer = _with_queries_prepared(layer, batch, places=cudnn.places, cudnn_queries=queries)
    attend_by_cudnn(layer.qkv, queries, layer.out, cudnn, sinks=attention.sinks, heads=layer.heads, cache=layer.cache)
    return layer


def _launch_tiles(kernel: object, layer: _Layer, batch: Batch, count: int, /, **arguments: object) -> None:
    """Launches a kernel on `count` tiles. Each of its programs takes several rows, for one KV head."""
    tiling = for_prefill(layer.head_size)
    cache_rows = layer.cache.data.view(-1, layer.attention.dim)
    keys = min(tiling.keys, layer.cache.BLOCK_SIZE.value)
    queries = min(tiling.queries, most_queries(layer.attention))
    pieces = cdiv(batch.tile_rows, rows_with(queries, layer.attention))
    by_tma = is_sm90_or_later() and layer.padded_dim <= 256
    launch(
        kernel, grid=(layer.attention.kv_heads, count, pieces), num_warps=tiling.warps, num_stages=tiling.stages,
        qkv=layer.qkv, slots=batch.slots, positions=batch.positions, q_prep=layer.q_prep, cache=layer.cache,
        descriptor=TensorDescriptor.from_tensor(cache_rows, [keys, layer.padded_dim]) if by_tma else None,
        heads=layer.heads, QUERIES=max(layer.padded_group, queries), KEYS=keys, PIECES=pieces,
        **arguments,
    )  # fmt: skip


def _attend_chunks(layer: _Layer, batch: Batch, prefixes: Prefixes | None) -> None:
    _launch_tiles(
        prefill, layer, batch, len(batch.tiles),
        out=layer.out, tiles=batch.tiles, lengths=batch.lengths, prefixes=prefixes, sinks=layer.attention.sinks,
        sees_until=batch.sees_until if layer.attention.looks_ahead else None,
    )  # fmt: skip


def _attend_shared(layer: _Layer, batch: Batch, shared: Shared) -> Prefixes:
    rows = batch.tile_rows
    parts = layer.new_parts(len(shared.tiles) * rows, layer.attention.heads)
    prefixes = Prefixes(tiles=shared.tiles, rows=shared.rows, parts=parts, TILE_ROWS=constant(rows))
    _launch_tiles(shared_prefix, layer, batch, len(shared.tiles), prefixes=prefixes)
    return prefixes


def _attend_decodes(layer: _Layer, batch: Batch, prefixes: Prefixes | None) -> None:
    rows = len(batch.decodes)
    attention = layer.attention
    tiling = for_decodes(layer.head_size, kv_heads=attention.kv_heads, rows=rows, independent=batch.independent)
    queries = max(DECODE_TILE, layer.padded_group)
    spans = None
    if batch.draft_spans and prefixes is None:  # A span's rows may lie in two runs of a shared prefix.
        if wide := for_spans(layer.head_size, attention, longest=batch.draft_spans.longest):
            tiling = wide
            queries = max(queries, wide.queries)
        spans = Spans(ahead=batch.draft_spans.ahead, TILE_ROWS=constant(rows_with(queries, attention)))
    keys = min(tiling.keys, layer.cache.BLOCK_SIZE.value)
    wanted_splits = cdiv(tiling.programs, attention.kv_heads)
    most_splits = rows + wanted_splits if spans else min(rows + wanted_splits, rows * MOST_SPLITS.value)
    overhang = spans.TILE_ROWS.value - 1 if spans else 0  # The last tile that is split may reach so many rows further.
    split_rows = min(rows, SPLIT_ROWS.value + overhang)
    parts = layer.new_parts(split_rows, attention.heads, MOST_SPLITS.value)
    launch(
        decode, grid=(attention.kv_heads, most_splits), num_warps=tiling.warps, num_stages=tiling.stages,
        qkv=layer.qkv, out=layer.out, parts=parts, slots=batch.decodes, positions=batch.positions, prefixes=prefixes,
        sees_until=batch.sees_until if attention.looks_ahead else None, spans=spans,
        rows=rows, sinks=attention.sinks, q_prep=layer.q_prep, k_prep=layer.k_prep, cache=layer.cache,
        heads=layer.heads, QUERIES=queries, KEYS=keys, SPLITS=wanted_splits, TRIM=tiling.trim,
        STORE=batch.independent and not attention.borrows,
    )  # fmt: skip
    launch(
        merge, grid=(attention.heads, split_rows), num_warps=1,
        parts=parts, out=layer.out, slots=batch.decodes, positions=batch.positions, prefixes=prefixes, rows=rows,
        spans=spans, heads=layer.heads, KEYS=keys, SPLITS=wanted_splits,
    )  # fmt: skip


def heads_of(attention: Attention) -> Heads:
    gate_heads = attention.heads if attention.gated else 0
    key_and_value_heads = 0 if attention.borrows else 2 * attention.kv_heads
    return Heads(
        QUERIES=constant(attention.heads),
        KV=constant(attention.kv_heads),
        DIM=constant(attention.dim),
        PADDED_DIM=constant(next_power_of_2(attention.dim)),
        ROPE_DIM=constant(attention.rotation.table.shape[1] if attention.rotation else attention.dim),
        WINDOW=constant(attention.window),
        FIRST_SEEN=constant(attention.first_seen),
        SCALE=constant(attention.scale),
        GATED=constant(attention.gated),
        CAUSAL=constant(attention.causal),
        NORMS_VALUES=constant(attention.norms_values),
        IN_ROW=constant(attention.heads + key_and_value_heads + gate_heads),
    )


def cache_of(kv: KV, batch: Batch) -> Cache:
    *_, page_heads, block_size, dim = kv.data.shape
    tables = batch.window_pages if kv.spread else batch.blocks
    return Cache(
        data=kv.data,
        scales=kv.scales,
        values_at=kv.data.stride(0) // dim,
        block_tables=tables,
        table_stride=tables.stride(0),
        places=kv.spread.places if kv.spread else None,
        ENTRY_PAGES=constant(kv.spread.pages if kv.spread else 1),
        PAGE_HEADS=constant(page_heads),
        BLOCK_SIZE=constant(block_size),
    )


def head_prep(
    norm: Norm | None, *, rope: Tensor | None, position_scales: Tensor | None, shifts: Tensor | None = None
) -> HeadPrep:
    gain = norm.gain if norm else None
    eps = norm.eps if norm else 0.0
    return HeadPrep(gain=gain, eps=eps, rope=rope, position_scales=position_scales, shifts=shifts)
