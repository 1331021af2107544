"""Chooses and launches the delta net's kernels for a batch."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from ...records import CONV_HISTORY, Batch, Delta, States
from ..launch import architecture, constant, is_sm90_or_later, launch
from ..states import Rows, state_cache
from .decode import delta_step
from .heads import Net
from .prefill import Solved, Tiled, delta_convolve, delta_finish, delta_scan, delta_solve
from .spans import delta_spans

CONVOLVED_ROWS = 16  # Each program of the convolution, and of the final norm, takes this many rows.
SCANS = 16  # This many chunks are scanned at once.
SCANNED_CHANNELS = 64  # Each program scans this many channels of V, the fewest that the fastest instructions take.
TMA_ALIGNMENT = 128  # A tile's bytes must be a multiple of this, since Triton lays a loop's stages of it end to end.
SOLVE_REGISTERS = 168  # With this many for each thread, three programs fit a multiprocessor.
WIDEST_SPAN_HEAD = 256  # With more bytes in a head, `delta_spans` would outgrow a small card's shared memory.
SPAN_REGISTERS = 128  # With this limit, two programs fit a multiprocessor, but each is slower.
FEW_SPAN_ROWS = 16  # So many rows have about one program for each multiprocessor, and get no limit.


def delta_rule(projected: Tensor, net: Delta, states: States, batch: Batch) -> Tensor:
    """Runs a gated delta net on the batch's decodes and chunks, and updates their states. See `Ops.delta_rule`."""
    out = projected.new_empty(len(projected), net.heads * net.dim)
    decodes = len(batch.decodes)
    if decodes and batch.draft_spans and net.dim * projected.itemsize <= WIDEST_SPAN_HEAD:
        _delta_rule_spans(projected, out, net, states, batch)
    elif decodes:
        launch(
            delta_step, grid=(net.heads, decodes), num_warps=4,  # With more, Triton keeps the state in two layouts.
            projected=projected, out=out, slots=batch.decodes, positions=batch.positions, rows=decodes,
            state_lengths=batch.state_lengths, states_at=states.states_at, inputs_at=states.inputs_at,
            cache=state_cache(states, batch), net=_net(net, projected),
        )  # fmt: skip
    if len(batch.chunks):
        _delta_rule_chunks(projected, out, net, states, batch)
    return out


def _delta_rule_spans(projected: Tensor, out: Tensor, net: Delta, states: States, batch: Batch) -> None:
    rows = len(batch.decodes)
    most_behind = states.recent - CONV_HISTORY
    most_drafts = most_behind - (states.interval - 1)
    launch(
        delta_spans, grid=(net.heads, rows), num_warps=8, maxnreg=SPAN_REGISTERS if rows > FEW_SPAN_ROWS else None,
        projected=projected, out=out, slots=batch.decodes, positions=batch.positions,
        rows=rows, state_lengths=batch.state_lengths, states_at=states.states_at, inputs_at=states.inputs_at,
        cache=state_cache(states, batch), net=_net(net, projected),
        TOKENS=max(16, next_power_of_2(most_behind + 1 + most_drafts)),
    )  # fmt: skip


def _delta_rule_chunks(projected: Tensor, out: Tensor, net: Delta, states: States, batch: Batch) -> None:
    rows = len(projected)
    decodes = len(batch.decodes)
    chunks = len(batch.chunks)
    tile = _tile_rows(projected)
    tiles = cdiv(rows, tile)
    channels = min(net.dim, SCANNED_CHANNELS)
    kernel_net = _net(net, projected)
    cache = state_cache(states, batch)
    batch_rows = Rows(slots=batch.slots, positions=batch.positions, decode_slots=batch.decodes)
    convolved = projected.new_empty(tiles * tile, net.conv.shape[1])
    mixing, scores = projected.new_empty(2, net.heads * tiles * tile, tile)
    since_start, to_end = projected.new_empty(2, net.heads * tiles, tile, dtype=torch.float32)
    solved = Solved(mixing=mixing, scores=scores, since_start=since_start, to_end=to_end)
    launch(
        delta_convolve, grid=(2 * net.key_heads + net.heads, len(convolved) // CONVOLVED_ROWS), num_warps=4,
        projected=projected, convolved=convolved, batch=batch_rows, rows=rows, decodes=decodes,
        inputs_at=states.inputs_at, cache=cache, net=kernel_net, TILE=CONVOLVED_ROWS,
    )  # fmt: skip
    heads = _tiled(convolved, tile, net.dim)
    launch(
        delta_solve, grid=(net.heads, tiles), num_warps=4, maxnreg=SOLVE_REGISTERS,
        projected=projected, convolved=heads, solved=solved, batch=batch_rows, rows=rows,
        decodes=decodes, net=kernel_net, TILE=tile,
    )  # fmt: skip
    launch(
        delta_scan, grid=(net.heads * net.dim // channels, min(chunks, SCANS)), num_warps=4,
        num_stages=3 if is_sm90_or_later() else 2,
        projected=projected, heads=heads, values=_tiled(convolved, tile, channels), out=out,
        mixing=_tiled(mixing, tile, tile), scores=_tiled(scores, tile, tile),
        since_start=_tiled(since_start, 1, tile), to_end=_tiled(to_end, 1, tile),
        batch=batch_rows, chunks=batch.chunks, most_chunks=chunks, tiles=tiles, states_at=states.states_at,
        inputs_at=states.inputs_at, cache=cache, net=kernel_net, TILE=tile, CHANNELS=channels,
    )  # fmt: skip
    launch(
        delta_finish, grid=(net.heads, cdiv(rows, CONVOLVED_ROWS)), num_warps=4,
        projected=projected, out=out, batch=batch_rows, rows=rows, decodes=decodes, net=kernel_net, TILE=CONVOLVED_ROWS,
    )  # fmt: skip


def _tile_rows(projected: Tensor) -> int:
    """Returns how many rows a tile has. Only some cards have the shared memory for 64, and only in 16 bits."""
    return 64 if projected.itemsize == 2 and architecture() in (0, 80, 90) else 16


def _tiled(matrix: Tensor, rows: int, columns: int) -> Tiled:
    """Returns a TMA descriptor for tiles of the given size, or the matrix itself where TMA cannot read them."""
    by_tma = is_sm90_or_later() and rows * columns * matrix.itemsize % TMA_ALIGNMENT == 0
    return TensorDescriptor.from_tensor(matrix, [rows, columns]) if by_tma else matrix


def _net(net: Delta, projected: Tensor) -> Net:
    return Net(
        conv=net.conv,
        decay_rates=net.decay_rates,
        decay_biases=net.decay_biases,
        gain=net.norm.gain,
        eps=net.norm.eps,
        KEY_HEADS=constant(net.key_heads),
        HEADS=constant(net.heads),
        DIM=constant(net.dim),
        WIDTH=constant(projected.shape[1]),
    )
