"""This is attention for prefill. A tile is a few tokens of a chunk times the query heads that share one KV head."""

import triton
import triton.language as tl

from ..launch import await_inputs
from .kv import block_table, gated, load_heads, rope_positions, unpadded
from .loop import accumulate, empty_softmax, first_seen, join_sinks, own_rows, tile_queries
from .shared import join_parts, shared_positions


@triton.jit
def prefill(
    qkv, out, tiles, slots, positions, lengths, sees_until, prefixes, sinks, q_prep, cache, descriptor, heads,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, PIECES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Attends for the rows of chunks, whose K and V are in the cache. The grid is (KV head, tile, piece of it)."""
    kv_head = tl.program_id(0)
    tile = tiles + 2 * tl.program_id(1)
    row, count, _before = own_rows(tile, heads, QUERIES, PIECES)
    slot = tl.load(slots + row)
    position = tl.load(positions + row)
    blocks = block_table(cache, slot)
    await_inputs(OVERLAP)
    if count == 0:
        return
    token, q_head, live = tile_queries(count, kv_head, heads, QUERIES)
    starts = qkv + ((row + token).to(tl.int64) * heads.IN_ROW + q_head) * heads.DIM
    rotated_as = rope_positions(q_prep, row + token, position + token)
    query = load_heads(starts, live, rotated_as, q_prep, heads).to(qkv.dtype.element_ty)
    last_seen = position + token
    stop = position + count
    if not heads.CAUSAL:  # Every row sees what the prompt's last one does.
        stop = tl.load(lengths + slot.to(tl.int64) * cache.table_stride)
        position = stop - 1
        last_seen = position + tl.zeros_like(token)
    ahead = None
    if sees_until is not None:
        ahead = tl.maximum(tl.load(sees_until + row + token) - 1 - last_seen, 0)
        stop = tl.max(last_seen + ahead) + 1

    softmax = empty_softmax(QUERIES, heads)
    masked_start = first_seen(position, heads, KEYS)
    prefix_end = 0 if prefixes is None else shared_positions(prefixes, row, count > 0)
    if not heads.WINDOW:  # Every row sees all the tiles of keys before the first row's own, so they need no mask.
        masked_start = position // KEYS * KEYS
        softmax = accumulate(
            softmax, query, positions=last_seen, start=prefix_end, stop=masked_start, kv_head=kv_head,
            cache=cache, blocks=blocks, descriptor=descriptor, heads=heads, KEYS=KEYS, MASKED=False, TRIM=False,
        )  # fmt: skip
    softmax = accumulate(
        softmax, query, positions=last_seen, start=masked_start, stop=stop, kv_head=kv_head,
        cache=cache, blocks=blocks, descriptor=descriptor, heads=heads, KEYS=KEYS, MASKED=True, TRIM=False, ahead=ahead,
    )  # fmt: skip

    out_head = (row + token).to(tl.int64) * heads.QUERIES + q_head
    targets = out + out_head * heads.DIM + tl.arange(0, heads.PADDED_DIM)[None, :]
    if prefixes is not None:
        softmax = join_parts(
            softmax, prefixes, row=row, token=token, split=0, splits=1, q_head=q_head, live=live, heads=heads
        )
    if sinks is not None:
        softmax = join_sinks(softmax, sinks, q_head, live)
    weighted, _, weight_sum = softmax
    result = gated(weighted * (1 / weight_sum)[:, None], starts, live, heads)
    tl.store(targets, result, unpadded(live, heads))
