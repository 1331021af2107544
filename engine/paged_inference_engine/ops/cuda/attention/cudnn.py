"""Attends for long chunks with cuDNN, which reaches about 600 TFLOP/s where our kernel reaches 480.

cuDNN needs plain matrices, so Q is rotated into rows of its own and the KV is gathered. One causal call takes a chunk's
square, one call for each run of its rows takes its past, and `join_results` makes one softmax of the two.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...records import RUN_ROWS, Cudnn, CudnnChunk
from ..launch import await_inputs, launch
from .kv import Cache, Heads, block_table, cache_row, gated, heads_per_program
from .loop import LOG2_E, empty_softmax, join, join_sinks

GATHERED = 16  # Each program gathers this many positions. No block is smaller.


class Attended(NamedTuple):
    """Holds the results of attention to some of the positions that its rows see."""

    results: Tensor  # [row, query head, dim]
    log_sum_exps: Tensor  # float32 [query head, row]. Each is the natural logarithm of a softmax's sum.

    def from_row(self, first: int) -> "Attended":
        return Attended(self.results[first:], self.log_sum_exps[:, first:])


def attend_by_cudnn(
    qkv: Tensor, queries: Tensor, out: Tensor, cudnn: Cudnn, *, sinks: Tensor | None, heads: Heads, cache: Cache
) -> None:
    """Writes the results of cuDNN's chunks to `out`. The rotated `queries` are in the order of the squares' rows."""
    for chunk in cudnn.chunks:
        length = chunk.start + len(chunk.rows)
        launch(
            gather, grid=(triton.cdiv(length, GATHERED), heads.KV.value),
            keys=cudnn.space[0], values=cudnn.space[1], slot=chunk.slot, cache=cache, heads=heads, KEYS=GATHERED,
        )  # fmt: skip
        rows = slice(chunk.rows.start, chunk.rows.stop)
        _attend_chunk(qkv[rows], queries[chunk.place :], out[rows], chunk, kv=cudnn.space, sinks=sinks, heads=heads)


def _attend_chunk(
    qkv: Tensor, queries: Tensor, out: Tensor, chunk: CudnnChunk, *, kv: Tensor, sinks: Tensor | None, heads: Heads
) -> None:
    """Attends for one chunk. `qkv` and `out` start at its first row, and `queries` at the first row of its square."""
    scale = heads.SCALE.value
    keys, values = kv[:, chunk.past : chunk.past + chunk.side]
    square = cudnn_attention(queries[: chunk.side], keys, values, scale, causal=True).from_row(chunk.lead)
    if not chunk.past:
        _join(qkv, out, square=square, past=None, sinks=sinks, heads=heads)
        return
    queries = queries[chunk.lead :]
    keys, values = kv[:, : chunk.past]
    for first in range(0, len(out), RUN_ROWS):
        stop = min(first + RUN_ROWS, len(out))
        repeated = first + RUN_ROWS - stop  # A short last run starts with rows of the one before.
        past = cudnn_attention(queries[first - repeated : stop], keys, values, scale, causal=False).from_row(repeated)
        _join(qkv[first:], out[first:stop], square=square.from_row(first), past=past, sinks=sinks, heads=heads)


def cudnn_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float, *, causal: bool) -> Attended:
    """Calls cuDNN on tensors of [row, head, dim]. Only this private operator also gives the log-sum-exps."""
    by_head = (each.transpose(0, 1)[None] for each in (queries, keys, values))
    results, log_sum_exps, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention.default(
        *by_head, attn_bias=None, compute_log_sumexp=True, is_causal=causal, scale=scale
    )
    return Attended(results[0].transpose(0, 1).contiguous(), log_sum_exps.view(-1, len(queries)))


def _join(
    qkv: Tensor, out: Tensor, *, square: Attended, past: Attended | None, sinks: Tensor | None, heads: Heads
) -> None:
    program_heads = heads_per_program(heads)
    past_results, past_logs = past or (None, None)
    launch(
        join_results, grid=(len(out), triton.cdiv(heads.QUERIES.value, program_heads)), num_warps=2,
        qkv=qkv, out=out, square=square.results, square_logs=square.log_sum_exps, side=square.log_sum_exps.stride(0),
        past=past_results, past_logs=past_logs, sinks=sinks, heads=heads, HEADS=program_heads, RUN=RUN_ROWS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["slot"])
def gather(keys, values, slot, cache, heads, KEYS: tl.constexpr, OVERLAP: tl.constexpr):
    """Copies a slot's K and V out of its pages. Each program takes KEYS positions of one KV head."""
    first = tl.program_id(0) * KEYS
    kv_head = tl.program_id(1)
    key = tl.arange(0, KEYS)[:, None]
    channel = tl.arange(0, heads.DIM)[None, :]
    rows = cache_row(cache, (block_table(cache, slot), kv_head), first).to(tl.int64) + key
    places = ((first + key).to(tl.int64) * heads.KV + kv_head) * heads.DIM + channel
    await_inputs(OVERLAP)
    tl.store(keys + places, tl.load(cache.data + rows * heads.DIM + channel))
    tl.store(values + places, tl.load(cache.data + (rows + cache.values_at) * heads.DIM + channel))


@triton.jit(do_not_specialize=["square_logs", "past_logs"])
def join_results(
    qkv, out, square, square_logs, side, past, past_logs, sinks, heads,
    HEADS: tl.constexpr, RUN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Joins the square, the past and the sinks, and applies the gates. Each program takes HEADS heads of one row."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    q_head = head[:, None]
    has_head = head < heads.QUERIES
    live = q_head < heads.QUERIES
    places = (row * heads.QUERIES + q_head) * heads.DIM + tl.arange(0, heads.DIM)[None, :]
    await_inputs(OVERLAP)
    log_sum_exp = tl.load(square_logs + head * side + row, has_head, 0.0)
    softmax = join(empty_softmax(HEADS, heads), tl.load(square + places, live, 0.0), log_sum_exp * LOG2_E)
    if past is not None:
        log_sum_exp = tl.load(past_logs + head * RUN + row, has_head, 0.0)
        softmax = join(softmax, tl.load(past + places, live, 0.0), log_sum_exp * LOG2_E)
    if sinks is not None:
        softmax = join_sinks(softmax, sinks, q_head, live)
    weighted, _, weight_sum = softmax
    query_starts = qkv + (row * heads.IN_ROW + q_head) * heads.DIM
    tl.store(out + places, gated(weighted * (1 / weight_sum)[:, None], query_starts, live, heads), live)
