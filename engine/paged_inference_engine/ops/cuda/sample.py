"""Samples without sorting. It finds the lowest score that the filters keep, and takes the noisy maximum above it."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import libdevice

from ...spec import tokens as no_token
from .. import records
from ..records import DecodeRows, Table
from .keys import HIGHEST_KEY, LOWEST_KEY, MINUS_INFINITY_KEY, to_key
from .launch import HAS_PTX, await_inputs, launch
from .tokens import cells_of

LENGTH = tl.constexpr(records.LENGTH)
TOP_K = tl.constexpr(records.TOP_K)
SEED_LOW = tl.constexpr(records.SEED_LOW)
SEED_HIGH = tl.constexpr(records.SEED_HIGH)
TEMPERATURE = tl.constexpr(records.TEMPERATURE)
TOP_P = tl.constexpr(records.TOP_P)
MIN_P = tl.constexpr(records.MIN_P)
NOT_FINITE = tl.constexpr(no_token.NOT_FINITE)
NONE_ALLOWED = tl.constexpr(no_token.NONE_ALLOWED)
LANES = tl.constexpr(4096)  # `_floor` reads so many of a row's logits at a time.
WIDTH = tl.constexpr(512)  # It reads so many of the candidates at a time.
PIECE = tl.constexpr(2048)  # Each program of `_draw` takes so many of a row's logits.


def pick(logits: Tensor, table: Table, rows: DecodeRows, *, filtered: bool) -> Tensor:
    (count, vocab) = logits.shape
    cells = cells_of(table)
    floors = rows.slots.new_empty(count)
    tokens = rows.slots.new_empty(count)
    if filtered:
        launch(
            _floor, grid=(count,), num_warps=8,
            logits=logits, cells=cells, slots=rows.slots, floors=floors, lanes=floors.new_empty(count, LANES.value),
            scratch=logits.new_empty(count, max(vocab, LANES.value), dtype=torch.float32), VOCAB=vocab,
        )  # fmt: skip
    pieces = triton.cdiv(vocab, PIECE.value)
    winners = tokens.new_empty(count, pieces, dtype=torch.int64)
    launch(
        _draw, grid=(pieces, count),
        logits=logits, cells=cells, slots=rows.slots, ahead=rows.ahead, floors=floors, filtered=int(filtered),
        winners=winners, VOCAB=vocab,
    )  # fmt: skip
    launch(
        _winner, grid=(count,), num_warps=1,
        winners=winners, tokens=tokens, PIECES=pieces, PADDED=triton.next_power_of_2(pieces),
    )  # fmt: skip
    return tokens


@triton.jit
def _setting(header, column):
    return tl.load(header + column).to(tl.float32, bitcast=True)


@triton.jit
def _scores(logits, tokens, temperature, VOCAB: tl.constexpr):
    return tl.load(logits + tokens, tokens < VOCAB, -float("inf")).to(tl.float32) * (1 / temperature)


@triton.jit
def _cutoff(scores, count, best, target, BY_MASS: tl.constexpr, BITS: tl.constexpr):
    """Returns the highest key such that the scores from it upwards reach `target`, in number or in mass.

    Its leading BITS bits are found, four in each pass, and the rest are 0.
    """
    key = tl.full([], LOWEST_KEY, tl.int32)
    n = tl.arange(0, WIDTH)
    for digit in range(BITS // 4):
        pivots = key + (tl.arange(0, 16) << (28 - 4 * digit))
        sums = tl.zeros([16, WIDTH], tl.float32)
        for first in range(0, count, WIDTH):
            x = tl.load(scores + first + n, first + n < count, -float("inf"))
            weights = tl.exp(x - best) if BY_MASS else (first + n < count).to(tl.float32)
            sums += tl.where(to_key(x)[None, :] >= pivots[:, None], weights[None, :], 0.0)
        key = tl.max(tl.where(tl.sum(sums, 1) >= target, pivots, key))
    return key


@triton.jit
def _mass(values, count, scale, best, floor, AT_ONCE: tl.constexpr):
    masses = tl.zeros([AT_ONCE], tl.float32)
    n = tl.arange(0, AT_ONCE)
    for first in tl.range(0, count, AT_ONCE, num_stages=3):
        x = tl.load(values + first + n, first + n < count, -float("inf")).to(tl.float32) * scale
        masses += tl.where(to_key(x) >= floor, tl.exp(x - best), 0.0)
    return tl.sum(masses)


@triton.jit
def _keep(to, values, kept):
    """Stores the kept values side by side, and counts them."""
    tl.store(to + tl.cumsum(kept.to(tl.int32), 0) - 1, values, kept)
    return tl.sum(kept.to(tl.int32))


@triton.jit
def _floor(logits, cells, slots, floors, lanes, scratch, VOCAB: tl.constexpr, OVERLAP: tl.constexpr):
    """Finds the key of the lowest score that each row's top-k, top-p and min-p keep.

    A lane is every LANES-th token. The lanes' maxima are a subset of the row, so their cutoff is a bound on the row's.
    Only the few lanes that reach it are read again, and only their scores that reach it are searched.
    """
    row = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, LANES)
    await_inputs(OVERLAP)
    logits += row * VOCAB
    lanes += row * LANES
    scratch += row * max(VOCAB, LANES)
    header = cells.header + tl.load(slots + row).to(tl.int64) * cells.stride
    top_k = tl.load(header + TOP_K)
    temperature = _setting(header, TEMPERATURE)
    top_p = _setting(header, TOP_P)
    min_p = _setting(header, MIN_P)
    floor = tl.full([], LOWEST_KEY, tl.int32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        maxima = tl.full([LANES], -float("inf"), tl.float32)
        for first in tl.range(0, VOCAB, LANES, num_stages=4):
            maxima = tl.maximum(maxima, _scores(logits, first + lane, temperature, VOCAB))
        best = tl.max(maxima)
        if (top_k > 0) | (top_p < 1):
            tl.store(scratch + lane, maxima)
            tl.debug_barrier()
            if top_k > 0:
                mass = best
                bound = _cutoff(scratch, LANES, best, top_k, BY_MASS=False, BITS=20)
            else:
                mass = _mass(logits, VOCAB, 1 / temperature, best, floor, LANES)
                bound = _cutoff(scratch, LANES, best, top_p * mass, BY_MASS=True, BITS=20)
                # Tokens this unlikely weigh less than 1 - top_p, all together.
                bound = tl.maximum(bound, to_key(best + tl.log(tl.minimum((1 - top_p) * mass / VOCAB, 1.0))))
            reaching = _keep(lanes, lane, to_key(maxima) >= bound)
            count = 0
            tl.debug_barrier()
            for first in range(0, reaching * tl.cdiv(VOCAB, LANES), LANES):
                tokens = tl.load(lanes + (first + lane) % reaching) + (first + lane) // reaching * LANES
                x = _scores(logits, tokens, temperature, VOCAB)
                count += _keep(scratch + count, x, (to_key(x) >= bound) & (tokens < VOCAB))
            tl.debug_barrier()
            if top_k > 0:
                floor = _cutoff(scratch, count, best, top_k, BY_MASS=False, BITS=32)
                mass = _mass(scratch, count, 1.0, best, floor, WIDTH)
            if top_p < 1:
                floor = tl.maximum(floor, _cutoff(scratch, count, best, top_p * mass, BY_MASS=True, BITS=32))
        if min_p > 0:
            floor = tl.maximum(floor, to_key(best + tl.log(min_p)))
        floor = tl.minimum(floor, to_key(best))
    tl.store(floors + row, floor)


@triton.jit
def _scramble(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _gumbel(header, ahead, tokens):
    position = (tl.load(header + LENGTH) + ahead).to(tl.uint32)
    inner = _scramble(_scramble(tl.load(header + SEED_LOW).to(tl.uint32)) + position)
    outer = _scramble(tl.load(header + SEED_HIGH).to(tl.uint32) ^ _scramble(inner ^ 0xFFFFFFFF))
    uniform = (_scramble(_scramble(tokens.to(tl.uint32) + inner) ^ outer).to(tl.float32) + 0.5) * 2.0**-32
    # -log(1 - uniform). The small values are the ones that win, and 1 - uniform would round them away.
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3)))
    return -_quick_log(tl.where(uniform < 2.0**-6, series, -_quick_log(tl.maximum(1 - uniform, 2.0**-24))))


@triton.jit
def _quick_log(x):
    """The GPU's own instruction is off by under 1e-6. Two exact logarithms would be half of a draw's work."""
    return libdevice.fast_logf(x) if HAS_PTX else tl.log(x)


@triton.jit(do_not_specialize=["filtered"])
def _draw(logits, cells, slots, ahead, floors, filtered, winners, VOCAB: tl.constexpr, OVERLAP: tl.constexpr):
    """Finds the winner of one piece of one row.

    A winner has its key in the high half and its token's complement in the low half, so the earliest wins a tie.
    """
    row = tl.program_id(1).to(tl.int64)
    tokens = tl.program_id(0) * PIECE + tl.arange(0, PIECE)
    await_inputs(OVERLAP)
    header = cells.header + tl.load(slots + row).to(tl.int64) * cells.stride
    temperature = _setting(header, TEMPERATURE)
    x = _scores(logits + row * VOCAB, tokens, tl.where(temperature > 0, temperature, 1.0), VOCAB)
    kept = (tokens < VOCAB) & (to_key(x) >= tl.load(floors + row, filtered != 0, LOWEST_KEY))
    if (temperature > 0) & (tl.max(kept.to(tl.int32)) > 0):
        x += _gumbel(header, tl.load(ahead + row), tokens)
    keys = tl.where(kept, to_key(x), LOWEST_KEY)
    keys = tl.where(x < float("inf"), keys, HIGHEST_KEY)  # NaN and infinity beat every score, so `_winner` sees them.
    key = tl.max(keys)
    token = tl.min(tl.where(keys == key, tokens, VOCAB))
    tl.store(winners + row * tl.num_programs(0) + tl.program_id(0), (key.to(tl.int64) << 32) + (0x7FFFFFFF - token))


@triton.jit
def _winner(winners, tokens, PIECES: tl.constexpr, PADDED: tl.constexpr, OVERLAP: tl.constexpr):
    await_inputs(OVERLAP)
    best = tl.max(tl.load(winners + tl.program_id(0) * PIECES + tl.minimum(tl.arange(0, PADDED), PIECES - 1)))
    key = (best >> 32).to(tl.int32)
    token = (0x7FFFFFFF - (best & 0x7FFFFFFF)).to(tl.int32)
    token = tl.where(key > MINUS_INFINITY_KEY, token, NONE_ALLOWED)
    tl.store(tokens + tl.program_id(0), tl.where(key == HIGHEST_KEY, NOT_FINITE, token))
