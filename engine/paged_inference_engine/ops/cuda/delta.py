"""Chooses and launches the delta net's kernels for a batch."""

import torch
from torch import Tensor
from triton import cdiv
from triton.language import constexpr

from ..records import Batch, Delta, States
from .delta_heads import Memory, Net
from .delta_step import delta_step
from .delta_tiles import Solved, delta_scan, delta_solve
from .launch import architecture, launch

SCANS = 16  # programs for each head


def recall(projected: Tensor, net: Delta, states: States, batch: Batch) -> Tensor:
    rows, decodes, chunks = len(projected), len(batch.decodes), len(batch.chunks)
    compiled, memory, warps = _net(net, projected), _memory(states, batch), 8 if net.dim == 128 else 4
    out = projected.new_empty(rows, net.heads * net.dim)
    if decodes:
        launch(
            delta_step, grid=(net.heads, decodes), num_warps=warps,
            projected=projected, out=out, slots=batch.decodes, positions=batch.positions, rows=decodes,
            state_lengths=batch.state_lengths, first_row=states.first_row, memory=memory, net=compiled,
        )  # fmt: skip
    if chunks:
        tile = 64 if projected.itemsize == 2 and architecture() in (0, 80, 90) else 16  # as shared memory allows
        solved = _solved(projected, net, tile)
        launch(
            delta_solve, grid=(net.heads, cdiv(rows, tile)), num_warps=warps,
            projected=projected, solved=solved, slots=batch.slots, positions=batch.positions, rows=rows,
            decode_slots=batch.decodes, decodes=decodes, first_row=states.first_row, memory=memory, net=compiled,
            TILE=tile,
        )  # fmt: skip
        launch(
            delta_scan, grid=(net.heads, min(chunks, SCANS)), num_warps=warps, num_stages=2,
            projected=projected, out=out, solved=solved, chunks=batch.chunks, most_chunks=chunks, slots=batch.slots,
            positions=batch.positions, first_row=states.first_row, memory=memory, net=compiled, TILE=tile,
        )  # fmt: skip
    return out


def _solved(projected: Tensor, net: Delta, tile: int) -> Solved:
    by_head = len(projected), net.heads
    values, probes, queries, keys = projected.new_empty(4, *by_head, net.dim)
    return Solved(
        values=values,
        probes=probes,
        queries=queries,
        keys=keys,
        scores=projected.new_empty(*by_head, tile),
        log_decays=projected.new_empty(by_head, dtype=torch.float32),
    )


def _net(net: Delta, projected: Tensor) -> Net:
    return Net(
        conv=net.conv,
        decay_rates=net.decay_rates,
        decay_biases=net.decay_biases,
        gain=net.norm.gain,
        eps=net.norm.eps,
        KEY_HEADS=constexpr(net.key_heads),
        HEADS=constexpr(net.heads),
        DIM=constexpr(net.dim),
        WIDTH=constexpr(projected.shape[1]),
    )


def _memory(states: States, batch: Batch) -> Memory:
    slabs, pages, slab_rows, _ = states.values.shape
    return Memory(
        values=states.values,
        pages=pages,
        page_tables=batch.state_pages,
        table_stride=batch.state_pages.stride(0),
        SLABS=constexpr(slabs),
        SLAB_ROWS=constexpr(slab_rows),
        RECENT=constexpr(states.recent),
    )
