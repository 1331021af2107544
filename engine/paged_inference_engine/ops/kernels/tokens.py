"""Tokens in and out of the slot table. Drafts sit just past a slot's length until they are accepted or overwritten."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import records
from ..records import Table
from .launch import await_inputs, launch

LENGTH, LONGEST_NGRAM = tl.constexpr(records.LENGTH), tl.constexpr(records.LONGEST_NGRAM)


@triton.jit(do_not_specialize=["rows"])
def _locate(header, history, stride, slots, offsets, positions, tokens, rows, BLOCK: tl.constexpr):
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot, offset = tl.load(slots + row, row < rows, -1).to(tl.int64), tl.load(offsets + row, row < rows, 0)
    position = tl.where(offset < 0, tl.load(header + slot * stride + LENGTH, offset < 0, 0) - 2 - offset, offset)
    tl.store(positions + row, position, row < rows)
    tl.store(tokens + row, tl.load(history + slot * stride + position, slot >= 0, 0), row < rows)


def locate(table: Table, slots: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    rows = len(slots)
    # Zeros, because these index the embeddings even while kernels are only being compiled.
    positions, tokens = slots.new_zeros(2, triton.cdiv(rows, 4) * 4)[:, :rows]
    launch(_locate, (triton.cdiv(rows, 128),), *_cells(table), slots, offsets, positions, tokens, rows, 128)
    return positions, tokens


@triton.jit
def _append(header, history, stride, picks, tokens, kept, OVERLAP: tl.constexpr):
    """The program of a span's first row walks the whole span."""
    row, rows = tl.program_id(0), tl.num_programs(0)
    await_inputs(OVERLAP)
    if tl.load(picks + 2 * row + 1) == 0:
        at = tl.load(picks + 2 * row).to(tl.int64) * stride
        length = tl.load(header + at + LENGTH)
        foreseen = row >= 0
        more = foreseen
        while more:
            token, draft = tl.load(tokens + row), tl.load(history + at + length, foreseen, -1)
            tl.store(kept + row, tl.where(foreseen, token, -1))
            tl.store(history + at + length, token, foreseen)
            length += foreseen.to(tl.int32)
            foreseen = draft == token
            row += 1
            more = tl.load(picks + 2 * row + 1, row < rows, 0) > 0
        tl.store(header + at + LENGTH, length)


def append(table: Table, picks: Tensor, tokens: Tensor) -> Tensor:
    kept = torch.empty_like(tokens)
    launch(_append, (len(picks),), *_cells(table), picks, tokens, kept, num_warps=1)
    return kept


@triton.jit
def _propose(header, history, stride, slots, offsets, BLOCK: tl.constexpr):
    draft = -2 - tl.load(offsets + tl.program_id(0))
    if draft >= 0:
        at = tl.load(slots + tl.program_id(0)).to(tl.int64) * stride
        length, row = tl.load(header + at + LENGTH), history + at
        best = tl.zeros([BLOCK], tl.int32)  # tokens matched in the high bits, the continuation's start in the low 24
        for first in range(0, length, BLOCK):
            start = first + tl.arange(0, BLOCK)
            matching, rank = start < length, start
            for back in tl.static_range(1, LONGEST_NGRAM + 1):
                earlier = tl.load(row + start - back, (start >= back) & (start < length), -1)
                matching &= earlier == tl.load(row + length - back, length >= back, -2)
                rank += matching.to(tl.int32) << 24
            best = tl.maximum(best, tl.where(start < length, rank, 0))
        source = tl.max(best) & 0xFFFFFF
        tl.store(row + length + draft, tl.load(row + source + draft % (length - source)))


def propose(table: Table, slots: Tensor, offsets: Tensor) -> None:
    launch(_propose, (len(slots),), *_cells(table), slots, offsets, 1024, num_warps=8)


def _cells(table: Table) -> tuple[Tensor, Tensor, int]:
    return table.header, table.tokens, table.header.stride(0)
