"""Attention for prompt chunks. A tile is a few tokens times the query heads that share one KV head."""

import triton
import triton.language as tl

from ..launch import await_inputs
from .kv import block_table, gated, load_heads, unpadded
from .loop import accumulate, empty_softmax, first_seen, join_sinks, own_rows
from .shared import join_parts, shared_positions


@triton.jit
def prefill(
    qkv, out, tiles, slots, positions, lengths, prefixes, sinks, q_prep, cache, descriptor, heads,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, PIECES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = heads.QUERIES // heads.KV
    kv_head, tile = tl.program_id(0), tiles + 2 * tl.program_id(1)
    row, count, _before = own_rows(tile, heads, QUERIES, PIECES)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    blocks = block_table(cache, slot)
    await_inputs(OVERLAP)
    if count == 0:
        return
    place = tl.arange(0, QUERIES)[:, None]
    token, q_head, live = tl.minimum(place // GROUP, count - 1), kv_head * GROUP + place % GROUP, place < count * GROUP
    starts = qkv + ((row + token).to(tl.int64) * heads.IN_ROW + q_head) * heads.DIM
    query = load_heads(starts, live, position + token, q_prep, heads).to(qkv.dtype.element_ty)
    last_seen, stop = position + token, position + count
    if not heads.CAUSAL:  # every row sees what the prompt's last one does
        stop = tl.load(lengths + slot.to(tl.int64) * cache.table_stride)
        position = stop - 1
        last_seen = position + tl.zeros_like(token)
    softmax = empty_softmax(QUERIES, heads)
    start = first_seen(position, heads, KEYS)
    near = 0 if prefixes is None else shared_positions(prefixes, row, count > 0)  # the first that is left to us
    if not heads.WINDOW:  # every row sees all of these keys
        start = position // KEYS * KEYS
        softmax = accumulate(
            softmax, query, positions=last_seen, start=near, stop=start, kv_head=kv_head,
            cache=cache, blocks=blocks, descriptor=descriptor, heads=heads, KEYS=KEYS, MASKED=False, TRIM=False,
        )  # fmt: skip
    softmax = accumulate(
        softmax, query, positions=last_seen, start=start, stop=stop, kv_head=kv_head,
        cache=cache, blocks=blocks, descriptor=descriptor, heads=heads, KEYS=KEYS, MASKED=True, TRIM=False,
    )  # fmt: skip
    out_head = (row + token).to(tl.int64) * heads.QUERIES + q_head
    results = out + out_head * heads.DIM + tl.arange(0, heads.PADDED_DIM)[None, :]
    if prefixes is not None:
        softmax = join_parts(softmax, prefixes, row, token, 0, 1, q_head, live, heads)
    if sinks is not None:
        softmax = join_sinks(softmax, sinks, q_head, live)
    weighted, _, total = softmax
    tl.store(results, gated(weighted * (1 / total)[:, None], starts, live, heads), unpadded(live, heads))
