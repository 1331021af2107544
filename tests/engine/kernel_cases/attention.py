"""These are the arguments of attention over paged keys and values."""

import dataclasses

import torch

from paged_inference_engine.ops.records import KV, Attention, Cudnn, DraftSpans, Rotation, Shared, Spread
from paged_inference_engine.run.layout import lay_out
from paged_inference_engine.schedule.plan import Plan, Span
from tests.engine.kernel_cases.batches import batch_of
from tests.engine.kernel_cases.tensors import ints, norm


def attention_case(
    ops, dtype, heads, kv_heads, dim, block, decodes, chunks=(), window=0, int8=False, turned=None, extras=""
):
    """`decodes` are positions and `chunks` are (start, rows). The cache is full of history, in shuffled blocks."""
    spans = [(position, 1) for position in decodes] + list(chunks)
    blocks = max(start + rows for start, rows in spans) // block + 1
    turned = dim if turned is None else turned
    angles = torch.arange(blocks * block)[:, None] * 10000 ** -torch.linspace(0, 1, turned // 2)
    query_scales = 0.5 + torch.rand(len(angles)) if "scales" in extras else None
    attention = Attention(
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        scale=0.07 if "scales" in extras else dim**-0.5,
        rotation=Rotation(torch.cat([angles.cos(), angles.sin()], 1), query_scales) if turned else None,
        window=window,
        q_norm=norm(dim, dtype) if "norm" in extras else None,
        k_norm=norm(dim, dtype) if "norm" in extras and "borrows" not in extras else None,
        gated="gates" in extras,
        causal="encoder" not in extras,
        looks_ahead="ahead" in extras,
        norms_values="values" in extras,
        sinks=torch.randn(heads) * 3 if "sinks" in extras else None,
        borrows="borrows" in extras,
    )
    entry_pages, spread = 1, None
    data = torch.randn(2, len(spans) * blocks, kv_heads, block, dim)
    if "spread" in extras:  # over three pages, which each have two slabs of two heads
        entry_pages, pages, head = 3, 3 * len(spans) * blocks, torch.arange(kv_heads) + 3
        data = torch.randn(4, pages, 2, block, dim)
        spread = Spread(torch.stack([head // 4, head // 2 % 2 * 4 * pages + head % 2], 1).int(), entry_pages)
    scales = (data.abs().amax(4) / 127).half() if int8 else None
    kv = KV((data / scales[..., None]).round().clamp(-127, 127).char() if int8 else data.to(dtype), scales, spread)
    tile_rows = ops.tile_rows(attention) * (3 if "long-tiles" in extras else 1)
    batch = batch_of(spans[: len(decodes)], chunks, blocks * entry_pages, tile_rows)
    if "shifts" in extras:  # Each row is rotated as any position, but padding as its own.
        shifts = torch.randint(len(angles), batch.positions.shape, dtype=torch.int32) - batch.positions
        batch = dataclasses.replace(batch, rope_shifts=shifts * (batch.slots >= 0))
    if "ahead" in extras:  # The first rows of each chunk are one image, then two are text, and the rest is another.
        sees_until = [0] * len(decodes)
        for start, rows in chunks:
            first_image = rows // 4
            sees_until += ([start + first_image] * first_image + [0, 0] + [start + rows] * rows)[:rows]
        batch = dataclasses.replace(batch, sees_until=ints([*sees_until, 0]))
    width = (heads * (1 + attention.gated) + (0 if attention.borrows else 2 * kv_heads)) * dim
    return torch.randn(len(batch.slots), width).to(dtype), attention, kv, batch


def drafts_case(ops, dtype, heads, kv_heads, dim, spans, *, block=64, looks_ahead=False, first_seen=0, **model):
    """Each span is the (start, rows) of a decode with drafts. With `looks_ahead`, a row sees all of its span."""
    qkv, attention, kv, batch = attention_case(ops, dtype, heads, kv_heads, dim, block, [], spans, **model)
    ahead = ints([*(row for _, rows in spans for row in range(rows)), 0])
    batch = dataclasses.replace(
        batch,
        decodes=batch.slots,
        tiles=batch.tiles[:0],
        shared=None,
        draft_spans=DraftSpans(ahead=ahead, longest=max(rows for _, rows in spans)),
        sees_until=ints([*(start + rows for start, rows in spans for _ in range(rows)), 0]),
    )
    return qkv, dataclasses.replace(attention, looks_ahead=looks_ahead, first_seen=first_seen), kv, batch


def cudnn_case(ops, dtype, heads, kv_heads, dim, chunks, **model):
    """A decode and `chunks`, with the tiles and cuDNN's chunks that a step would have."""
    qkv, attention, kv, batch = attention_case(ops, dtype, heads, kv_heads, dim, 64, [70], chunks, **model)
    decode, *spans = (
        Span(seq=None, epoch=0, slot=slot, start=start, rows=rows, samples=1)
        for slot, (start, rows) in enumerate([(70, 1), *chunks])
    )
    layout = lay_out(Plan(decodes=[decode], chunks=spans), ops.tile_rows(attention), [], least_cudnn_pairs=1)
    fields = layout.shape.fields(torch.from_numpy(layout.data))
    space = torch.zeros(2, max(each.past + each.side for each in layout.cudnn_chunks), kv_heads, dim, dtype=dtype)
    cudnn = Cudnn(chunks=layout.cudnn_chunks, places=fields.cudnn_places, other_tiles=layout.other_tiles, space=space)
    shared = Shared(tiles=fields.shared_tiles, rows=fields.shared_rows)
    tiles = {"tiles": fields.tiles, "outputs": fields.outputs, "output_tiles": fields.output_tiles}
    batch = dataclasses.replace(batch, decodes=batch.decodes[:1], cudnn=cudnn, shared=shared, **tiles)
    return qkv, attention, kv, batch
