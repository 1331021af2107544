"""Moves tokens in and out of the slot table. Drafts sit just past a slot's length until accepted or overwritten."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec import tokens as no_token
from .. import records
from ..records import DecodeRows, Table
from .launch import await_inputs, launch

LENGTH = tl.constexpr(records.LENGTH)
LONGEST_NGRAM = tl.constexpr(records.LONGEST_NGRAM)
STATE_LENGTH = tl.constexpr(records.STATE_LENGTH)
REJECTED = tl.constexpr(no_token.REJECTED)
LOCATED = tl.constexpr(128)  # Each program locates so many rows.
MATCHED = tl.constexpr(1024)  # So many earlier positions are matched at a time.


class Cells(NamedTuple):
    """This is a `Table` as kernels take it. A slot's header and its tokens each start at slot * stride."""

    header: Tensor
    tokens: Tensor
    stride: int


def cells_of(table: Table) -> Cells:
    return Cells(header=table.header, tokens=table.tokens, stride=table.header.stride(0))


def locate(table: Table, slots: Tensor, positions: Tensor, decodes: DecodeRows) -> tuple[Tensor, Tensor]:
    rows = len(slots)
    # These start as zeros, because they index the embeddings even while kernels are only compiled.
    found, tokens = slots.new_zeros(2, triton.cdiv(rows, 4) * 4)[:, :rows]
    launch(
        _locate, grid=(triton.cdiv(rows, LOCATED.value),),
        cells=cells_of(table), slots=slots, given=positions, rows=rows,
        decode_slots=decodes.slots, ahead=decodes.ahead, decodes=len(decodes.slots), positions=found, tokens=tokens,
    )  # fmt: skip
    return found, tokens


@triton.jit(do_not_specialize=["rows", "decodes"])
def _locate(cells, slots, given, rows, decode_slots, ahead, decodes, positions, tokens):
    row = tl.program_id(0) * LOCATED + tl.arange(0, LOCATED)
    slot = tl.load(slots + row, row < rows, -1).to(tl.int64)
    decoding = tl.load(decode_slots + row, row < decodes, -1) >= 0
    newest = tl.load(cells.header + slot * cells.stride + LENGTH, decoding, 0) - 1
    decode_position = newest + tl.load(ahead + row, row < decodes, 0)
    position = tl.where(decoding, decode_position, tl.load(given + row, row < rows, 0))
    tl.store(positions + row, position, row < rows)
    tl.store(tokens + row, tl.load(cells.tokens + slot * cells.stride + position, slot >= 0, 0), row < rows)


def append(table: Table, rows: DecodeRows, tokens: Tensor) -> Tensor:
    kept = torch.empty_like(tokens)
    launch(
        _append, grid=(len(tokens),), num_warps=1,
        cells=cells_of(table), slots=rows.slots, ahead=rows.ahead, tokens=tokens, kept=kept,
        STATE_INTERVAL=table.state_interval,
    )  # fmt: skip
    return kept


@triton.jit
def _append(cells, slots, ahead, tokens, kept, STATE_INTERVAL: tl.constexpr, OVERLAP: tl.constexpr):
    """The program of a span's first row walks the whole span."""
    row = tl.program_id(0)
    rows = tl.num_programs(0)
    await_inputs(OVERLAP)
    if tl.load(ahead + row) == 0:
        at = tl.load(slots + row).to(tl.int64) * cells.stride
        previous_length = tl.load(cells.header + at + LENGTH)
        length = previous_length
        behind = previous_length - tl.load(cells.header + at + STATE_LENGTH)
        foreseen = row >= 0  # This is true, as a value that the loop can carry.
        more = foreseen
        while more:
            token = tl.load(tokens + row)
            foreseen &= token != REJECTED
            draft = tl.load(cells.tokens + at + length, foreseen, -1)
            tl.store(kept + row, tl.where(foreseen, token, REJECTED))
            tl.store(cells.tokens + at + length, tl.maximum(token, 0), foreseen)
            length += foreseen.to(tl.int32)
            foreseen &= draft == token
            row += 1
            more = tl.load(ahead + row, row < rows, 0) > 0
        tl.store(cells.header + at + LENGTH, length)
        tl.store(cells.header + at + STATE_LENGTH, previous_length, behind >= STATE_INTERVAL)


def propose(table: Table, decodes: DecodeRows) -> None:
    launch(
        _propose, grid=(len(decodes.slots),), num_warps=8,
        cells=cells_of(table), slots=decodes.slots, ahead=decodes.ahead,
    )  # fmt: skip


@triton.jit
def _propose(cells, slots, ahead):
    draft = tl.load(ahead + tl.program_id(0)) - 1
    if draft >= 0:
        at = tl.load(slots + tl.program_id(0)).to(tl.int64) * cells.stride
        length = tl.load(cells.header + at + LENGTH)
        row = cells.tokens + at
        # The high bits count the tokens that match, and the low 24 say where the continuation starts.
        best = tl.zeros([MATCHED], tl.int32)
        for first in range(0, length, MATCHED):
            start = first + tl.arange(0, MATCHED)
            matching = start < length
            rank = start
            for back in tl.static_range(1, LONGEST_NGRAM + 1):
                earlier = tl.load(row + start - back, (start >= back) & (start < length), -1)
                matching &= earlier == tl.load(row + length - back, length >= back, -2)
                rank += matching.to(tl.int32) << 24
            best = tl.maximum(best, tl.where(start < length, rank, 0))
        source = tl.max(best) & 0xFFFFFF
        tl.store(row + length + draft, tl.load(row + source + draft % (length - source)))
