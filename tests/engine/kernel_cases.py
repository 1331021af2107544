"""Random arguments for the operations, shared by the tests that run the kernels and the one that only compiles them."""

import dataclasses

import numpy as np
import torch
import torch.nn.functional as F

from paged_inference_engine.ops import records, reference
from paged_inference_engine.ops.records import (
    KV,
    Attention,
    Batch,
    Cudnn,
    DecodeRows,
    Delta,
    DraftSpans,
    Experts,
    LatentAttention,
    Linear,
    LowRank,
    Mamba,
    Norm,
    Rotation,
    Shared,
    SigmoidRouting,
    Spread,
    States,
    Table,
)
from paged_inference_engine.ops.reference.states import places_of
from paged_inference_engine.ops.weight import Weight
from paged_inference_engine.run.expanded_chunks import in_rounds
from paged_inference_engine.run.layout import lay_out
from paged_inference_engine.schedule.plan import Plan, Span

QUANTIZED = "fp8", "fp8-bytes", "fp8-blocks", "int4", "int4-zeros", "nvfp4", "mxfp4"
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def in_fp8(x, norm, device):
    """What a product of several rows with an fp8 weight takes in. It is the kernel's, as a tie may round either way."""
    from paged_inference_engine.ops.cuda.pointwise import normalize_to_fp8

    codes, scales = normalize_to_fp8(x.to(device), moved(norm, device))
    assert (codes.float().abs().amax(1) == 448).all()
    rounded = (codes.float() * scales).cpu()
    torch.testing.assert_close(rounded, reference.normalize(x, norm), rtol=2**-4, atol=1e-4)
    return rounded


def assert_near(actual, expected, tolerance):
    """Row by row, so that one wrong row cannot hide among many."""
    actual, expected = actual.cpu().float(), expected.float()
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()


def moved(value, device):
    """A deep copy on `device`. Views keep their strides, which the slot table depends on."""
    if isinstance(value, torch.Tensor):
        whole = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(device, copy=True)
        return whole.as_strided(value.shape, value.stride(), value.storage_offset())
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return type(value)(**moved(fields, device))
    if isinstance(value, dict):
        return {name: moved(item, device) for name, item in value.items()}
    return [moved(item, device) for item in value] if type(value) in (list, tuple) else value


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def norm(width, dtype, layer_norm=False):
    return Norm((1 + torch.randn(width) / 4).to(dtype), torch.randn(width).to(dtype) if layer_norm else None, 1e-5)


def prepared(layer, ops, code="float"):
    """A `Linear` or `Experts` of plain tensors, as `ops` keeps it."""
    names = ["weight"] if isinstance(layer, Linear) else ["up", "down"]
    return dataclasses.replace(layer, **{name: ops.prepare(as_weight(getattr(layer, name)), code) for name in names})


def as_weight(value):
    return value if isinstance(value, Weight) else Weight(value)


def widened(weight):
    assert weight.codes.element_size() == 1
    return (weight.codes.float() * weight.row_scales[..., None]).cpu()


def quantized(kind, *shape):
    """Random codes and scales, of each kind that a checkpoint can give. The values are near those of a plain case."""
    (*rows, inputs), spread = shape, shape[-1] ** -0.5
    group = {"nvfp4": 16, "mxfp4": 32, "int4-zeros": 32}.get(kind, 128)
    sizes = torch.rand(*rows, -(-inputs // group)) + 0.5
    row_scales, pairs = (torch.rand(rows) + 0.5) * spread, torch.randint(256, [*rows, inputs // 2], dtype=torch.uint8)
    eight_bits = (torch.randn(shape) * 10 ** -torch.randint(3, shape).float() * 2).to(torch.float8_e4m3fn)
    return {
        "fp8": Weight(eight_bits, "fp8", row_scales=row_scales),
        "fp8-bytes": Weight(eight_bits.view(torch.uint8), "fp8", row_scales=row_scales),
        "fp8-blocks": Weight(eight_bits, "fp8", group, sizes * spread),
        "int4": Weight(pairs, "int4", group, (sizes * spread / 4).half()),
        "int4-zeros": Weight(pairs, "int4", group, (sizes * spread / 4).half(), (sizes * 11).to(torch.uint8)),
        "nvfp4": Weight(pairs, "nvfp4", group, (sizes / 3).to(torch.float8_e4m3fn).view(torch.uint8), None, row_scales),
        "mxfp4": Weight(pairs, "mxfp4", group, (sizes * 2 + 120).to(torch.uint8)),
    }[kind]


def in_whole_blocks(*shape):
    """FP8 as it is published, with a scale for each 128 rows by 128 inputs. The scales lie far apart."""
    weight = quantized("fp8-blocks", *shape)
    scales = weight.scales[..., ::128, :] * 2 ** (2 * torch.rand_like(weight.scales[..., ::128, :]) - 1)
    return Weight(weight.codes, "fp8", weight.group, scales.repeat_interleave(128, -2))


def adapt_case(dtype, rows, inputs, outputs, count=11, rank=16):
    """`outputs` are each fused matrix's. Rows take adapters in runs, and some take none."""
    low_rank = LowRank(
        down=(torch.randn(len(outputs), count, rank, inputs) / inputs**0.5).to(dtype),
        up=(torch.randn(sum(outputs), count, rank) / rank**0.5).to(dtype),
        matrices=torch.arange(len(outputs)).repeat_interleave(torch.tensor(outputs)).int(),
    )
    adapters = torch.randint(-1, count, [rows]).repeat_interleave(1 + rows // 20)[:rows].int()
    adapters[0] = count - 1
    weight = (torch.randn(sum(outputs), inputs) / inputs**0.5).to(dtype)
    return torch.randn(rows, inputs).to(dtype), Linear(weight, low_rank=low_rank), adapters


def experts_case(dtype, rows, count, chosen, hidden, width, renormalize=True, scale=1.0, shared=0):
    """The input and the experts. Each row leans towards its own choices, so that rounding never changes them."""
    router = torch.linalg.qr(torch.randn(hidden, count)).Q.T.contiguous()
    leanings = torch.stack([torch.randperm(count - shared) for _ in range(rows)]).float()
    leanings[::2, 0] = count  # a popular expert, which fills several tiles
    favoured = torch.zeros(rows, count).scatter_(1, leanings.topk(chosen).indices, 1.0)
    x = (favoured * 6 + torch.rand(rows, count)) @ router + torch.randn(rows, hidden) / 4
    up = torch.randn(count, 2 * width, hidden) / hidden**0.5
    down = torch.randn(count, hidden, width) / width**0.5
    weights = {"router": (router / 4).to(dtype), "up": up.to(dtype), "down": down.to(dtype)}
    return x.to(dtype), Experts(**weights, chosen=chosen, renormalize=renormalize, scale=scale, shared=shared)


def sigmoid_case(dtype, rows, count, chosen, hidden, width, groups=1, chosen_groups=1, **options):
    """The input and experts that route by sigmoids. The biases and the groups change most rows' choices.

    Rows are drawn many times over, and those are kept whose choices would survive more noise than rounding makes.
    """
    _, experts = experts_case(dtype, 1, count, chosen, hidden, width, **options)
    rivals = count - experts.shared
    bias = torch.randn(rivals) / 4
    sigmoid = SigmoidRouting(bias=bias, scale=2.5, groups=groups, chosen_groups=chosen_groups)
    experts = dataclasses.replace(experts, router=experts.router * 4, sigmoid=sigmoid)
    x = torch.randn(40 * rows + 200, hidden).to(dtype)
    scores = (F.rms_norm(x.float(), [hidden]) @ experts.router[:rivals].float().T).sigmoid() + bias
    by_group = scores.view(len(x), groups, -1)
    group_scores = by_group.topk(2).values.sum(2)
    ranked_groups = F.pad(group_scores, (0, 1), value=-9).topk(chosen_groups + 1).values
    by_group[group_scores <= ranked_groups[:, -1:]] = -9
    ranked = scores.topk(chosen + 1).values
    margins = torch.minimum(ranked[:, -2] - ranked[:, -1], ranked_groups[:, -2] - ranked_groups[:, -1])
    return x[margins.topk(rows).indices], experts


def held_by_a_rank(experts, owned):
    """The same routing, with only these experts in the stacks."""
    stacks = {name: getattr(experts, name) for name in ("up", "down", "up_bias", "down_bias")}
    own = {name: stack[owned.start : owned.stop].clone() for name, stack in stacks.items() if stack is not None}
    return dataclasses.replace(experts, owned=owned, **own)


def ungated(experts, latent=None):
    """The same experts with a squared ReLU in place of their gates, and perhaps in a space of `latent` values."""
    width = experts.down.shape[2]
    up = experts.up[:, :width, :latent].contiguous()
    return dataclasses.replace(experts, up=up, down=experts.down[:, :latent].contiguous(), activation="relu2")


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


def latent_case(dtype, heads, latent, rope, plain, value, block, decodes=(), chunks=(), scales=False):
    """Spans are (start, rows). The queries and the latents are columns of one matrix, and the cache is full."""
    blocks = max(start + rows for start, rows in [*decodes, *chunks]) // block + 1
    angles = torch.arange(blocks * block)[:, None] * 10000 ** -torch.linspace(0, 1, rope // 2)
    query_scales = 0.5 + torch.rand(len(angles)) if scales else None
    kv_up = (torch.randn(heads, plain + value, latent) / latent**0.5).to(dtype)
    attention = LatentAttention(
        kv_up=kv_up,
        plain_dim=plain,
        latent_norm=norm(latent, dtype),
        scale=(plain + rope) ** -0.5,
        rotation=Rotation(torch.cat([angles.cos(), angles.sin()], 1), query_scales),
    )
    batch = batch_of(decodes, chunks, blocks, tile_rows=24)
    cache = torch.randn(batch.blocks.numel(), block, latent + rope).to(dtype)
    projected = torch.randn(len(batch.slots), heads * (plain + rope) + latent + rope).to(dtype)
    queries, latents = projected.tensor_split([-latent - rope], 1)
    return queries, latents, attention, cache, batch


def expanding(case, *, least_rows, piece_length):
    """The same `latent_case`, in which the chunks of so many rows are to be expanded."""
    *arguments, batch = case
    chunks = [
        records.ExpandedChunk(slot=int(batch.slots[row]), rows=range(row, row + rows), start=int(batch.positions[row]))
        for row, rows in batch.chunks.tolist()
        if rows >= least_rows
    ]
    others = [tile for tile in batch.tiles.tolist() if not any(tile[0] in chunk.rows for chunk in chunks)]
    tiles = ints(others + [tile for tile in batch.tiles.tolist() if tile not in others])
    rounds = in_rounds(chunks, piece_length, tiles.device)
    expanded = records.Expanded(chunks=chunks, other_tiles=len(others), rounds=rounds)
    return *arguments, dataclasses.replace(batch, tiles=tiles, expanded=expanded)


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


def delta_case(dtype, key_heads, heads, dim, decodes=(), chunks=(), drafts=0, interval=1, slab_rows=20):
    """`decodes` are (positions in the state, position, rows). Other layers' rows lie before and between this one's."""
    net = Delta(
        key_heads=key_heads,
        heads=heads,
        dim=dim,
        conv=torch.randn(4, (2 * key_heads + heads) * dim) / 2,
        decay_rates=torch.logspace(-2.5, 1, heads),
        decay_biases=torch.randn(heads),
        norm=norm(dim, dtype),
    )
    recent, slabs, inputs_at = records.CONV_HISTORY + interval - 1 + drafts, 3, (1 + heads) * dim + 7
    pages = (inputs_at + heads * recent * records.INPUT_ROWS) // (slabs * slab_rows) + 1
    batch = batch_of([span[1:] for span in decodes], chunks, pages, 16, [span[0] for span in decodes])
    if drafts:
        ahead = ints([*(row for _, _, rows in decodes for row in range(rows)), 0])
        batch = dataclasses.replace(batch, draft_spans=DraftSpans(ahead=ahead, longest=1 + drafts))
    values = torch.randn(slabs, batch.state_pages.numel(), slab_rows, dim) / 4
    width = -(-(2 * (key_heads + heads) * dim + 2 * heads) // 16) * 16
    projected = torch.randn(len(batch.slots), width).to(dtype)
    projected[-1] = torch.nan
    states = States(values=values, states_at=dim, inputs_at=inputs_at, recent=recent, interval=interval)
    for own_pages in batch.state_pages:  # heads that share Q and K have seen the same ones
        places = places_of(states, own_pages, inputs_at, key_heads, heads // key_heads, recent, records.INPUT_ROWS)
        kept = values[places]
        kept[:, 1:, :, :2] = kept[:, :1, :, :2].clone()
        values[places] = kept
    return projected, net, states, batch


def mamba_case(dtype, groups, heads, head_dim, state_size, decodes=(), chunks=(), drafts=0, interval=1, slab_rows=20):
    """The spans and the memory are as in `delta_case`. Steps range from a thousandth to several."""
    width = heads * head_dim
    conv_width = width + 2 * groups * state_size
    net = Mamba(
        heads=heads,
        head_dim=head_dim,
        groups=groups,
        state_size=state_size,
        conv=torch.randn(4, conv_width) / 2,
        conv_bias=torch.randn(conv_width) / 2,
        decay_rates=torch.logspace(-2, 0.5, heads),
        step_biases=torch.linspace(0, -5, heads)[torch.randperm(heads)],
        skip_gains=torch.randn(heads),
        norm=norm(width, torch.float32),
    )
    recent = records.CONV_HISTORY + interval - 1 + drafts
    slabs = 3
    states_at = 5
    inputs_at = states_at + width + 7
    pages = (inputs_at + recent * net.kept_rows) // (slabs * slab_rows) + 1
    batch = batch_of([span[1:] for span in decodes], chunks, pages, 16, [span[0] for span in decodes])
    values = torch.randn(slabs, batch.state_pages.numel(), slab_rows, state_size) / 4
    projected = torch.randn(len(batch.slots), -(-(width + net.kept_width) // 16) * 16).to(dtype)
    projected[-1] = torch.nan
    states = States(values=values, states_at=states_at, inputs_at=inputs_at, recent=recent, interval=interval)
    return projected, net, states, batch


def batch_of(decodes, chunks, pages_each, tile_rows, state_lengths=()):
    """Spans are (start, rows), and have shuffled pages. One row of padding follows them."""
    spans = [*decodes, *chunks]
    slots = [slot for slot, (_, rows) in enumerate(spans) for _ in range(rows)]
    positions = [start + row for start, rows in spans for row in range(rows)]
    decoding = row = sum(rows for _, rows in decodes)
    tiles, whole = [], []
    for _, rows in chunks:
        tiles += [(row + first, min(tile_rows, rows - first)) for first in range(0, rows, tile_rows)]
        whole.append((row, rows))
        row += rows
    pages = torch.randperm(len(spans) * pages_each).int().view(len(spans), pages_each)
    lengths = torch.zeros_like(pages)[:, 0]  # strided as the pages are
    lengths[: len(state_lengths)] = ints(state_lengths)
    ends = torch.zeros_like(pages)[:, 0].copy_(ints([start + rows for start, rows in spans]))
    padded_tiles = ints([*tiles, (0, 0)] if tiles else []).view(-1, 2)
    return Batch(
        page_tables={"all": pages, "window": pages, "state": pages},
        state_lengths=lengths,
        lengths=ends,
        second_texts=ends,
        slots=ints([*slots, -1]),
        positions=ints([*positions, 0]),
        tokens=ints([0] * (row + 1)),
        decodes=ints([*slots[:decoding], -1]),
        tiles=padded_tiles,
        tile_rows=tile_rows,
        chunks=ints([*whole, (0, 0)] if whole else []).view(-1, 2),
        outputs=None,
        output_tiles=padded_tiles,
        independent=not chunks,
        shared=Shared(tiles=ints([[0] * 4]), rows=ints([[0] * 3] * (row + 1))) if chunks else None,
    )


def table_of(histories, width=64, state_interval=1):
    cells = torch.zeros(len(histories), records.HEADER + 8 + width, dtype=torch.int32)
    header, blocks, tokens = cells.tensor_split([records.HEADER, records.HEADER + 8], 1)
    table = Table(header=header, page_tables={"all": blocks}, tokens=tokens, state_interval=state_interval)
    for slot, history in enumerate(histories):
        table.header[slot, records.LENGTH] = len(history)
        table.tokens[slot, : len(history)] = ints(history)
    return table


def pick_case(vocab, settings, dtype=torch.float32, spread=3.0):
    """A row for each (temperature, top_k, top_p, min_p)."""
    table = table_of([[1] * (1 + slot % 50) for slot in range(len(settings))])
    for slot, (temperature, top_k, top_p, min_p) in enumerate(settings):
        header = table.header[slot].numpy()
        header[[records.SEED_LOW, records.SEED_HIGH]] = torch.randint(-(2**31), 2**31, [2]).numpy()
        header[records.TOP_K] = top_k
        header.view(np.float32)[[records.TEMPERATURE, records.TOP_P, records.MIN_P]] = temperature, top_p, min_p
    decode_rows = DecodeRows(slots=ints(range(len(settings))), ahead=ints([slot % 3 for slot in range(len(settings))]))
    return (torch.randn(len(settings), vocab) * spread).to(dtype), table, decode_rows
