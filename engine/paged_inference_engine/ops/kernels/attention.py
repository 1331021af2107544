"""Chooses and launches the attention kernels for a batch. The tilings are the fastest found on an H100."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..records import KV, Attention, Batch
from .decode import MOST_SPLITS, SPLIT_ROWS, decode, merge
from .kv import store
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
    heads, kv_heads, dim, page = attention.heads, attention.kv_heads, attention.dim, kv.data.shape[3]
    group, head_bytes, int8 = triton.next_power_of_2(heads // kv_heads), dim * qkv.itemsize, kv.scales is not None
    q_gain, k_gain = (norm and norm.gain for norm in (attention.q_norm, attention.k_norm))
    turn = attention.rope, attention.q_norm.eps if attention.q_norm else 0.0
    paging = kv.scales, kv.data.stride(0) // dim, batch.blocks, batch.blocks.stride(0), heads, kv_heads, dim, page
    out = qkv.new_empty(len(qkv), heads * dim)

    if not batch.independent:
        launch(
            store, (len(qkv),), qkv, batch.slots, batch.positions, k_gain, *turn, kv.data, *paging,
            triton.next_power_of_2(kv_heads), num_warps=2,
        )  # fmt: skip
    if tiles := len(batch.tiles):
        tiling = _prefill_tiling(head_bytes, int8)
        keys, tma = min(tiling.keys, page), hopper()
        cache = TensorDescriptor.from_tensor(kv.data.view(-1, dim), [keys, dim]) if tma else kv.data
        launch(
            prefill, (kv_heads, tiles), qkv, out, batch.tiles, batch.slots, batch.positions, q_gain, *turn, cache,
            *paging, attention.window, max(group, PREFILL_TILE), keys, tma,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
    if rows := len(batch.decodes):
        tiling = _decode_tiling(head_bytes, int8, batch.independent and rows <= 4)
        keys, pieces = min(tiling.keys, page), triton.cdiv(tiling.programs, kv_heads)
        split_rows, decodes = min(rows, SPLIT_ROWS.value), (batch.decodes, batch.positions, rows)
        parts = qkv.new_empty(split_rows, heads, MOST_SPLITS.value, dim + 4, dtype=torch.float32)
        launch(
            decode, (kv_heads, min(rows + pieces, rows * MOST_SPLITS.value)), qkv, out, parts, *decodes, q_gain, k_gain,
            *turn, kv.data, *paging, attention.window, max(16, group), keys, pieces, tiling.trim, batch.independent,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
        launch(
            merge, (heads, split_rows), parts, out, *decodes, heads, dim, attention.window, keys, pieces, num_warps=1
        )
    return out


def _prefill_tiling(head_bytes: int, int8: bool) -> Tiling:
    if head_bytes > 256:
        return Tiling(16, 4, 1)
    return Tiling(64, 4, 5 if head_bytes == 256 and hopper() and not int8 else 2)


def _decode_tiling(head_bytes: int, int8: bool, few: bool) -> Tiling:
    if head_bytes > 256:
        return Tiling(16, 4, 2, 256)
    if few:  # latency counts, not bandwidth
        return Tiling(64, 2, 2, 256)
    return Tiling(64, 1, 2, 1024) if int8 else Tiling(32, 1, 5, 128 if head_bytes == 256 else 256, trim=True)
