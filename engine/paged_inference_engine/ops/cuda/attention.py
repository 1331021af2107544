"""Chooses and launches the attention kernels for a batch. The tilings are the fastest found on an H100,
except that those for heads of 256 are only scaled from them.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.language import constexpr
from triton.tools.tensor_descriptor import TensorDescriptor

from ..records import KV, Attention, Batch, Norm
from .decode import MOST_SPLITS, PART_TAIL, SPLIT_ROWS, decode, merge
from .kv import Cache, Heads, Turn, store
from .launch import hopper, launch
from .prefill import prefill

PREFILL_TILE = 64  # queries; 128 is 10% slower


class Tiling(NamedTuple):
    keys: int  # positions at a time
    warps: int
    stages: int  # looking up the block takes half of them
    programs: int = 0  # how many decoding programs it takes to saturate memory
    trim: bool = False  # read nothing past a context's end: 3% faster for 256 sequences, 1.5% slower for 16


def tile_rows(attention: Attention) -> int:
    return max(1, PREFILL_TILE // (attention.heads // attention.kv_heads))


def attend(qkv: Tensor, attention: Attention, kv: KV, batch: Batch) -> Tensor:
    heads, cache, rotation = _heads(attention), _cache(kv, batch), attention.rotation
    rope, query_scales = (rotation.table, rotation.query_scales) if rotation else (None, None)
    q_turn, k_turn = _turn(attention.q_norm, rope, query_scales), _turn(attention.k_norm, rope, None)
    group, padded_dim = next_power_of_2(attention.heads // attention.kv_heads), next_power_of_2(attention.dim)
    block_size, int8 = kv.data.shape[3], kv.scales is not None
    out = qkv.new_empty(len(qkv), attention.heads * attention.dim)

    if not batch.independent:
        launch(
            store, grid=(len(qkv),), num_warps=2,
            qkv=qkv, slots=batch.slots, positions=batch.positions, k_turn=k_turn, cache=cache, heads=heads,
            PADDED_KV=next_power_of_2(attention.kv_heads),
        )  # fmt: skip
    if tiles := len(batch.tiles):
        tiling = _prefill_tiling(padded_dim, qkv.itemsize, int8)
        keys, cache_rows = min(tiling.keys, block_size), kv.data.view(-1, attention.dim)
        launch(
            prefill, grid=(attention.kv_heads, tiles), num_warps=tiling.warps, num_stages=tiling.stages,
            qkv=qkv, out=out, tiles=batch.tiles, slots=batch.slots, positions=batch.positions, q_turn=q_turn,
            cache=cache, descriptor=TensorDescriptor.from_tensor(cache_rows, [keys, padded_dim]) if hopper() else None,
            lengths=batch.lengths, heads=heads, QUERIES=max(group, PREFILL_TILE), KEYS=keys,
        )  # fmt: skip
    if rows := len(batch.decodes):
        tiling = _decode_tiling(padded_dim, qkv.itemsize, int8, few=batch.independent and rows <= 4)
        keys, pieces = min(tiling.keys, block_size), cdiv(tiling.programs, attention.kv_heads)
        split_rows, all_pieces = min(rows, SPLIT_ROWS.value), min(rows + pieces, rows * MOST_SPLITS.value)
        part_size = padded_dim + PART_TAIL.value
        parts = qkv.new_empty(split_rows, attention.heads, MOST_SPLITS.value, part_size, dtype=torch.float32)
        launch(
            decode, grid=(attention.kv_heads, all_pieces), num_warps=tiling.warps, num_stages=tiling.stages,
            qkv=qkv, out=out, parts=parts, slots=batch.decodes, positions=batch.positions, rows=rows,
            q_turn=q_turn, k_turn=k_turn, cache=cache, heads=heads,
            QUERIES=max(16, group), KEYS=keys, PIECES=pieces, TRIM=tiling.trim, STORE=batch.independent,
        )  # fmt: skip
        launch(
            merge, grid=(attention.heads, split_rows), num_warps=1,
            parts=parts, out=out, slots=batch.decodes, positions=batch.positions, rows=rows, heads=heads,
            KEYS=keys, PIECES=pieces,
        )  # fmt: skip
    return out


def _heads(attention: Attention) -> Heads:
    return Heads(
        QUERIES=constexpr(attention.heads),
        KV=constexpr(attention.kv_heads),
        DIM=constexpr(attention.dim),
        PADDED_DIM=constexpr(next_power_of_2(attention.dim)),
        TURNED=constexpr(attention.rotation.table.shape[1] if attention.rotation else attention.dim),
        WINDOW=constexpr(attention.window),
        SCALE=constexpr(attention.scale),
        GATED=constexpr(attention.gated),
        CAUSAL=constexpr(attention.causal),
        IN_ROW=constexpr(attention.heads * (2 if attention.gated else 1) + 2 * attention.kv_heads),
    )


def _cache(kv: KV, batch: Batch) -> Cache:
    *_, block_size, dim = kv.data.shape
    return Cache(
        data=kv.data,
        scales=kv.scales,
        values_at=kv.data.stride(0) // dim,
        block_tables=batch.blocks,
        table_stride=batch.blocks.stride(0),
        BLOCK_SIZE=constexpr(block_size),
    )


def _turn(norm: Norm | None, rope: Tensor | None, position_scales: Tensor | None) -> Turn:
    gain, eps = (norm.gain, norm.eps) if norm else (None, 0.0)
    return Turn(gain=gain, eps=eps, rope=rope, position_scales=position_scales)


def _prefill_tiling(dim: int, itemsize: int, int8: bool) -> Tiling:
    head_bytes = dim * itemsize
    if (dim, itemsize) == (256, 2) and hopper() and not int8:
        return Tiling(keys=32, warps=4, stages=5)
    if head_bytes > 256:
        return Tiling(keys=16, warps=4, stages=1)
    return Tiling(keys=64, warps=4, stages=5 if head_bytes == 256 and hopper() and not int8 else 2)


def _decode_tiling(dim: int, itemsize: int, int8: bool, few: bool) -> Tiling:
    head_bytes = dim * itemsize
    if (dim, itemsize) == (256, 2) and not (few or int8):
        return Tiling(keys=32, warps=2, stages=5, programs=128, trim=True)
    if head_bytes > 256:
        return Tiling(keys=16, warps=4, stages=2, programs=256)
    if few:  # latency counts, not bandwidth
        return Tiling(keys=64, warps=2, stages=2, programs=256)
    if int8:
        return Tiling(keys=64, warps=1, stages=2, programs=1024)
    return Tiling(keys=32, warps=1, stages=5, programs=128 if head_bytes == 256 else 256, trim=True)
