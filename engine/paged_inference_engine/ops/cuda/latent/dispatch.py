"""Chooses and launches the kernels of latent attention."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from ...records import KV, PIECE_ALIGNMENT, Attention, Batch, Expanded, LatentAttention, Pieces
from ..attention.decode import SPLIT_ROWS, Spans
from ..attention.dispatch import cache_of, head_prep, heads_of
from ..attention.kv import Cache, Heads
from ..attention.tilings import FEW_DECODES
from ..launch import constant, launch
from . import tilings
from .absorbed import MOST_SPLITS, Loop, Parts, Queries, latent_decode, latent_merge, latent_prefill
from .expanded import Columns, HeadColumns, expanded_prefill, gather_latents
from .rows import PRODUCT_ROWS, HeadProduct, NewRows, multiply_by_head, store_latents
from .tilings import Tiling

FEW_ROWS = 64  # Up to this many, our kernels do the products by head, since they overlap and cuBLAS's do not.
PRODUCT_BYTES = 32 * 1024  # Each of their programs has this much of a head's matrix.
GATHERED = 16  # Each program gathers this many positions. No block is smaller.
FEW_MERGED_CHANNELS = 128  # Few decodes have many parts each, so several programs merge each head.


class _Layer(NamedTuple):
    """Holds what each of a layer's kernels needs."""

    attention: LatentAttention
    new: NewRows
    queries: Queries
    cache: Cache
    heads: Heads  # To the kernels, the latent is one head,
    rope_heads: Heads  # and the shared key is another.

    @property
    def plain_queries(self) -> Tensor:
        return self.new.queries.unflatten(1, (self.attention.heads, -1))[:, :, : self.attention.plain_dim]


def attend_to_latents(
    queries: Tensor,
    latents: Tensor,
    attention: LatentAttention,
    cache: Tensor,
    batch: Batch,
    *,
    only_outputs: bool = False,
) -> Tensor:
    """Stores the batch's latents, and attends. See `Ops.attend_to_latents`."""
    layer = _layer(queries, latents, attention, cache, batch)
    rows = len(queries)
    absorbed = layer.queries.absorbed
    results = queries.new_empty(rows, attention.heads, attention.value_dim)
    value_up = attention.value_up.mT
    tiles = batch.output_tiles if only_outputs else batch.tiles
    expanded = None if only_outputs else batch.expanded
    if not (len(tiles) or len(batch.decodes)):
        _store(layer, absorption=None)
    elif rows <= FEW_ROWS and not expanded:
        _store(layer, absorption=_head_product(layer.plain_queries, attention.key_up, out=absorbed))
        _attend_absorbed(layer, batch, tiles)
        product = _head_product(absorbed, value_up, out=results)
        launch(multiply_by_head, grid=(_programs_of(product),), num_warps=4, product=product, rows=rows)
    else:
        _store(layer, absorption=None)
        if expanded:
            _attend_expanded(layer, expanded, results)
            tiles = tiles[: expanded.other_tiles]
        runs = _absorbed_rows(rows, expanded)
        for run in runs:
            _multiply_by_cublas(layer.plain_queries[run], attention.key_up, out=absorbed[run])
        _attend_absorbed(layer, batch, tiles)
        for run in runs:
            _multiply_by_cublas(absorbed[run], value_up, out=results[run])
    return results.flatten(1)


def _layer(queries: Tensor, latents: Tensor, attention: LatentAttention, cache: Tensor, batch: Batch) -> _Layer:
    rows = len(queries)
    rotated = queries.new_empty(rows, attention.heads, attention.rope_dim)
    new = NewRows(
        latents=latents,
        queries=queries,
        rotated=rotated,
        slots=batch.slots,
        positions=batch.positions,
        latent_prep=head_prep(attention.latent_norm, rope=None, position_scales=None),
        rope_prep=head_prep(None, rope=attention.rotation.table, position_scales=None, shifts=batch.rope_shifts),
        LATENTS_STRIDE=constant(latents.stride(0)),
        QUERIES_STRIDE=constant(queries.stride(0)),
        PLAIN_DIM=constant(attention.plain_dim),
    )
    return _Layer(
        attention=attention,
        new=new,
        queries=Queries(
            absorbed=queries.new_empty(rows, attention.heads, attention.latent_dim),
            rotated=rotated,
            scales=attention.rotation.query_scales,
            shifts=batch.rope_shifts,
        ),
        cache=cache_of(KV(cache[None, :, None], None), batch),
        heads=_one_kv_head(attention, attention.latent_dim),
        rope_heads=_one_kv_head(attention, attention.rope_dim),
    )


def _one_kv_head(attention: LatentAttention, dim: int) -> Heads:
    layer = Attention(
        heads=attention.heads,
        kv_heads=1,
        dim=dim,
        scale=attention.scale,
        rotation=None,
        first_seen=attention.first_seen,
    )
    return heads_of(layer)


def _store(layer: _Layer, *, absorption: HeadProduct | None) -> None:
    rows = len(layer.new.queries)
    launch(
        store_latents, grid=(rows + (_programs_of(absorption) if absorption else 0),), num_warps=4,
        new=layer.new, absorption=absorption, rows=rows,
        cache=layer.cache, heads=layer.heads, rope_heads=layer.rope_heads,
    )  # fmt: skip


def _head_product(x: Tensor, matrices: Tensor, *, out: Tensor) -> HeadProduct:
    heads, inputs, outputs = matrices.shape
    padded_inputs = next_power_of_2(inputs)
    tile_outputs = min(PRODUCT_BYTES // (padded_inputs * matrices.itemsize), next_power_of_2(outputs))
    return HeadProduct(
        x=x,
        matrices=matrices,
        out=out,
        X_ROW_STRIDE=constant(x.stride(0)),
        X_HEAD_STRIDE=constant(x.stride(1)),
        MATRIX_STRIDE=constant(matrices.stride(0)),
        INPUT_STRIDE=constant(matrices.stride(1)),
        OUTPUT_STRIDE=constant(matrices.stride(2)),
        HEADS=constant(heads),
        INPUTS=constant(inputs),
        PADDED_INPUTS=constant(padded_inputs),
        OUTPUTS=constant(outputs),
        TILE_OUTPUTS=constant(max(16, tile_outputs)),
    )


def _programs_of(product: HeadProduct) -> int:
    across = cdiv(product.OUTPUTS.value, product.TILE_OUTPUTS.value)
    return cdiv(len(product.x), PRODUCT_ROWS.value) * product.HEADS.value * across


def _multiply_by_cublas(x: Tensor, matrices: Tensor, *, out: Tensor) -> None:
    """Multiplies [row, head, inputs] by [head, inputs, outputs]. Only the interpreter gets matrices of another type."""
    torch.bmm(x.transpose(0, 1), matrices.to(x.dtype), out=out.transpose(0, 1))


def _absorbed_rows(rows: int, expanded: Expanded | None) -> list[slice]:
    """Returns the runs of rows before, between and after the expanded chunks."""
    taken = [chunk.rows for chunk in expanded.chunks] if expanded else []
    starts = [0, *(each.stop for each in taken)]
    stops = [*(each.start for each in taken), rows]
    return [slice(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]


def _attend_absorbed(layer: _Layer, batch: Batch, tiles: Tensor) -> None:
    if len(tiles):
        _attend_chunks(layer, batch, tiles)
    if len(batch.decodes):
        _attend_decodes(layer, batch)


def _descriptor(layer: _Layer, tiling: Tiling, loop: Loop) -> TensorDescriptor | None:
    kept = layer.cache.data.view(-1, layer.attention.kept_dim)
    tile = [loop.KEYS.value, layer.heads.PADDED_DIM.value]
    return TensorDescriptor.from_tensor(kept, tile) if tiling.by_tma else None


def _loop(layer: _Layer, tiling: Tiling) -> Loop:
    return Loop(
        QUERIES=constant(tiling.queries),
        KEYS=constant(min(tiling.keys, layer.cache.BLOCK_SIZE.value)),
        FETCHES_AHEAD=constant(tiling.fetches_ahead),
    )


def _attend_chunks(layer: _Layer, batch: Batch, tiles: Tensor) -> None:
    tiling = tilings.for_chunks(layer.cache.data.itemsize)
    loop = _loop(layer, tiling)
    launch(
        latent_prefill, grid=(cdiv(batch.tile_rows * layer.attention.heads, tiling.queries), len(tiles)),
        num_warps=tiling.warps, num_stages=tiling.stages,
        queries=layer.queries, tiles=tiles, slots=batch.slots, positions=batch.positions, cache=layer.cache,
        descriptor=_descriptor(layer, tiling, loop), loop=loop, heads=layer.heads, rope_heads=layer.rope_heads,
    )  # fmt: skip


def _attend_decodes(layer: _Layer, batch: Batch) -> None:
    rows = len(batch.decodes)
    heads = layer.attention.heads
    absorbed = layer.queries.absorbed
    longest_span = batch.draft_spans.longest if batch.draft_spans else 1
    tiling = tilings.for_decodes(layer.cache.data.itemsize, span_queries=longest_span * heads)
    loop = _loop(layer, tiling)
    tile_rows = max(1, min(longest_span, tiling.queries // heads))
    spans = None
    if batch.draft_spans and tile_rows > 1:
        spans = Spans(ahead=batch.draft_spans.ahead, TILE_ROWS=constant(tile_rows))
    programs_per_split = cdiv(heads, tiling.queries)
    wanted_splits = cdiv(tiling.programs, programs_per_split)
    most_key_tiles = batch.blocks.shape[1] * layer.cache.BLOCK_SIZE.value // loop.KEYS.value
    most_splits = min(rows + wanted_splits, rows * min(MOST_SPLITS.value, most_key_tiles))
    padded_dim = layer.heads.PADDED_DIM.value
    most_parts = min(rows, SPLIT_ROWS.value) + wanted_splits
    parts = Parts(
        results=absorbed.new_empty(most_parts, tile_rows * heads, layer.attention.latent_dim),
        log_sum_exps=absorbed.new_empty(most_parts, tile_rows * heads, dtype=torch.float32),
        QUERIES=constant(tile_rows * heads),
    )
    launch(
        latent_decode, grid=(programs_per_split, most_splits), num_warps=tiling.warps, num_stages=tiling.stages,
        queries=layer.queries, parts=parts, slots=batch.decodes, positions=batch.positions, spans=spans, rows=rows,
        cache=layer.cache, descriptor=_descriptor(layer, tiling, loop), loop=loop,
        heads=layer.heads, rope_heads=layer.rope_heads, SPLITS=wanted_splits,
    )  # fmt: skip
    has_few_decodes = not len(batch.tiles) and rows <= FEW_DECODES
    channels = min(FEW_MERGED_CHANNELS, padded_dim) if has_few_decodes else padded_dim
    split_rows = min(rows, SPLIT_ROWS.value + tile_rows - 1)  # The last tile that is split may reach further.
    launch(
        latent_merge, grid=(heads, split_rows, padded_dim // channels), num_warps=4,
        parts=parts, out=absorbed, slots=batch.decodes, positions=batch.positions, spans=spans, rows=rows,
        heads=layer.heads, KEYS=loop.KEYS.value, SPLITS=wanted_splits, CHANNELS=channels,
    )  # fmt: skip


def _attend_expanded(layer: _Layer, expanded: Expanded, results: Tensor) -> None:
    assert not layer.attention.first_seen, "only a draft head hides a position, and it attends for no chunks"
    log_sum_exps = results.new_empty(results.shape[:2], dtype=torch.float32)
    for pieces in expanded.rounds:
        _attend_to_pieces(layer, pieces, results=results, log_sum_exps=log_sum_exps)


def _attend_to_pieces(layer: _Layer, pieces: Pieces, *, results: Tensor, log_sum_exps: Tensor) -> None:
    attention = layer.attention
    padded_lengths = [cdiv(piece.length, PIECE_ALIGNMENT) * PIECE_ALIGNMENT for piece in pieces.each]
    gathered = results.new_empty(sum(padded_lengths), attention.kept_dim)
    launch(
        gather_latents, grid=(max(padded_lengths) // GATHERED, len(pieces.each)), num_warps=4,
        gathered=gathered, pieces=pieces.table,
        cache=layer.cache, heads=layer.heads, rope_heads=layer.rope_heads, KEYS=GATHERED,
    )  # fmt: skip
    keys_and_values = gathered[:, : attention.latent_dim] @ attention.kv_up.flatten(0, 1).to(gathered.dtype).T
    tiling = tilings.for_expanded(results.itemsize)
    assert PIECE_ALIGNMENT % tiling.keys == 0
    runs = cdiv(max(piece.rows for piece in pieces.each), tiling.queries)
    columns = _head_columns(attention)

    def source(matrix: Tensor, own: Columns) -> Tensor | TensorDescriptor:
        tile = [tiling.keys, own.PADDED_DIM.value]
        return TensorDescriptor.from_tensor(matrix, tile) if tiling.by_tma and own.DIM.value else matrix

    launch(
        expanded_prefill, grid=(attention.heads, runs, len(pieces.each)),
        num_warps=tiling.warps, num_stages=tiling.stages,
        new=layer.new, queries=layer.queries,
        plain_keys=source(keys_and_values, columns.plain_keys),
        more_plain_keys=source(keys_and_values, columns.more_plain_keys),
        shared_keys=source(gathered, columns.shared_keys),
        head_values=source(keys_and_values, columns.head_values),
        columns=columns, out=results, log_sum_exps=log_sum_exps, pieces=pieces.table,
        heads=layer.heads, rope_heads=layer.rope_heads, QUERIES=tiling.queries, KEYS=tiling.keys,
    )  # fmt: skip


def _head_columns(attention: LatentAttention) -> HeadColumns:
    def columns(*, row_stride: int, head_stride: int, first: int, dim: int) -> Columns:
        return Columns(
            ROW_STRIDE=constant(row_stride),
            HEAD_STRIDE=constant(head_stride),
            FIRST=constant(first),
            DIM=constant(dim),
            PADDED_DIM=constant(next_power_of_2(dim)),
        )

    head_dim = attention.plain_dim + attention.value_dim
    of_each_head = partial(columns, row_stride=attention.heads * head_dim, head_stride=head_dim)
    of_all_heads = partial(columns, row_stride=attention.kept_dim, head_stride=0)
    leading_dim = next_power_of_2(attention.plain_dim + 1) // 2
    return HeadColumns(
        plain_keys=of_each_head(first=0, dim=leading_dim),
        more_plain_keys=of_each_head(first=leading_dim, dim=attention.plain_dim - leading_dim),
        shared_keys=of_all_heads(first=attention.latent_dim, dim=attention.rope_dim),
        head_values=of_each_head(first=attention.plain_dim, dim=attention.value_dim),
    )
