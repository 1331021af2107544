"""Attention to a long chunk's far past, by cuDNN: 690 TFLOP/s where our kernel reaches 480.

It needs plain matrices, so Q comes turned and the KV is gathered. `prefill` then attends to the positions that are
left, and joins the two results.
"""

from itertools import groupby
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..records import FAR_ROWS, Far
from .kv import Cache, Heads, block_table, cache_row
from .launch import await_inputs, launch

GATHERED = 16  # positions for each program: no block is smaller


class FarResults(NamedTuple):
    """The results themselves wait in the rows of attention's output."""

    positions: Tensor
    log_weights: Tensor  # float32 [row, query head], natural logarithms


def attend_far(qkv: Tensor, out: Tensor, far: Far, *, heads: Heads, cache: Cache) -> FarResults:
    count, dim = heads.QUERIES.value, heads.DIM.value
    queries, results = qkv.view(len(qkv), -1, dim)[:, :count], out.view(len(out), count, dim)
    log_weights = qkv.new_empty(len(qkv), count, dtype=torch.float32)
    for slot, own in groupby(far.runs, lambda run: run.slot):
        runs = list(own)
        launch(
            gather, grid=(runs[-1].positions // GATHERED, heads.KV.value),
            keys=far.space[0], values=far.space[1], slot=slot, cache=cache, heads=heads, KEYS=GATHERED,
        )  # fmt: skip
        for run in runs:
            rows, kept = slice(run.rows.start, run.rows.stop), slice(-len(run.rows), None)
            keys, values = far.space[:, : run.positions]
            result, log_weight = library_attention(
                queries[rows.stop - FAR_ROWS : rows.stop], keys, values, heads.SCALE.value
            )
            results[rows], log_weights[rows] = result[kept], log_weight[kept]
    return FarResults(positions=far.positions, log_weights=log_weights)


def library_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """All are [row, head, ...]. Only this private operator also gives the logarithm of each softmax's sum."""
    by_head = (each.transpose(0, 1)[None] for each in (queries, keys, values))
    result, log_weights, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention.default(
        *by_head, attn_bias=None, compute_log_sumexp=True, scale=scale
    )
    return result[0].transpose(0, 1), log_weights.view(-1, len(queries)).T


@triton.jit(do_not_specialize=["slot"])
def gather(keys, values, slot, cache, heads, KEYS: tl.constexpr, OVERLAP: tl.constexpr):
    first, kv_head = tl.program_id(0) * KEYS, tl.program_id(1)
    key, channel = tl.arange(0, KEYS)[:, None], tl.arange(0, heads.DIM)[None, :]
    rows = cache_row(cache, (block_table(cache, slot), kv_head), first).to(tl.int64) + key
    places = ((first + key).to(tl.int64) * heads.KV + kv_head) * heads.DIM + channel
    await_inputs(OVERLAP)
    tl.store(keys + places, tl.load(cache.data + rows * heads.DIM + channel))
    tl.store(values + places, tl.load(cache.data + (rows + cache.values_at) * heads.DIM + channel))
