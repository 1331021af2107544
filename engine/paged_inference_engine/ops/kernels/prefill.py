"""Attention for prompt chunks. A tile is a few tokens times the query heads that share one KV head."""

import triton
import triton.language as tl

from .kv import load_heads
from .launch import await_inputs
from .softmax import accumulate, empty, first_seen


@triton.jit(do_not_specialize=["values_at"])
def prefill(
    qkv, out, tiles, slots, positions, gain, rope, eps, cache, scales, values_at, blocks, stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, TMA: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    head, tile = tl.program_id(0), tiles + 2 * tl.program_id(1)
    row, count = tl.load(tile), tl.load(tile + 1)
    blocks += tl.load(slots + row).to(tl.int64) * stride
    position = tl.load(positions + row)
    await_inputs(OVERLAP)
    if count == 0:
        return
    m = tl.arange(0, BM)[:, None]
    token, q_head, live = tl.minimum(m // GROUP, count - 1), head * GROUP + m % GROUP, m < count * GROUP
    heads = qkv + ((row + token).to(tl.int64) * (HEADS + 2 * KV_HEADS) + q_head) * DIM
    query = load_heads(heads, live, position + token, gain, rope, eps, DIM).to(qkv.dtype.element_ty)
    acc, top, total = empty(BM, DIM)
    start = first_seen(position, WINDOW, BN)
    if not WINDOW:  # every row sees all of these keys
        start = position // BN * BN
        acc, top, total = accumulate(
            acc, top, total, query, position + token, 0, start, head, cache, scales, values_at, blocks,
            KV_HEADS, DIM, PAGE, WINDOW, BN, False, TMA,
        )  # fmt: skip
    acc, top, total = accumulate(
        acc, top, total, query, position + token, start, position + count, head, cache, scales, values_at, blocks,
        KV_HEADS, DIM, PAGE, WINDOW, BN, True, TMA,
    )  # fmt: skip
    results = out + ((row + token).to(tl.int64) * HEADS + q_head) * DIM + tl.arange(0, DIM)[None, :]
    tl.store(results, acc * (1 / total)[:, None], live)
