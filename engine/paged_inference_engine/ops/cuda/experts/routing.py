"""Chooses each row's experts, and groups a batch by expert, all on the device.

A *pair* is a row and one of its experts, numbered row * CHOSEN + choice. Grouping is a counting sort of the pairs
into tiles that each belong to one expert. It uses no atomics, so a step repeats to the last bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ... import records
from ..keys import LOWEST_KEY, from_key, to_key
from ..launch import await_inputs
from ..matmul.gemm import add_product, by_rows, empty_sums
from ..matmul.weight import load_tile

LEAST_TOTAL_SHARE = tl.constexpr(records.LEAST_TOTAL_SHARE)


class Routing(NamedTuple):
    """A routing kernel is compiled for these facts about an MoE layer. A tile's sides are padded to powers of two."""

    share_scales: Tensor | None
    choice_bias: Tensor | None  # With one, experts are scored by sigmoids. See `SigmoidRouting`.
    EXPERTS: tl.constexpr
    PADDED_EXPERTS: tl.constexpr
    PADDED_RIVALS: tl.constexpr  # *Rivals* are the routed experts. Counting a shared one too would double this.
    CHOSEN: tl.constexpr  # This is the k of top-k routing.
    PADDED_CHOSEN: tl.constexpr
    RENORMALIZE: tl.constexpr
    SCALE: tl.constexpr
    SHARED: tl.constexpr  # So many last experts are every row's last choices. EXPERTS and CHOSEN include them.
    ROUTED_SCALE: tl.constexpr  # Only sigmoid routing reads these three.
    GROUPS: tl.constexpr
    CHOSEN_GROUPS: tl.constexpr
    FIRST_HELD: tl.constexpr  # The stacks hold HELD experts from this one on. That is all, without expert parallelism.
    HELD: tl.constexpr


class Choices(NamedTuple):
    """Holds the results of `route`, which takes the rows in runs."""

    experts: Tensor  # [pair]. Padding has -1, and so has an expert that another rank holds.
    shares: Tensor  # [pair]. These are the routing weights.
    counts: Tensor  # [row, padded expert]. So many rows of its run, up to and including this one, chose that expert.


class Groups(NamedTuple):
    """Holds the results of `group`. Tiles are in order of expert, and only an expert's last may be partly empty."""

    used: Tensor  # [1]. This is the number of tiles.
    experts: Tensor  # [tile]
    sizes: Tensor  # [tile]. Each tile has so many pairs.
    pairs: Tensor  # [tile, row]


@triton.jit(do_not_specialize=["rows"])
def score(
    x, router, bias, logits, rows, routing,
    INPUTS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Computes the router's logits, in float32. Small tiles spread so small a matrix over enough multiprocessors."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    x_starts = x + tl.minimum(row, rows - 1).to(tl.int64) * INPUTS
    router_starts = router + expert[:, None] % routing.EXPERTS * INPUTS  # Padding wraps: rereading one row is slow.
    await_inputs(OVERLAP)
    sums = empty_sums(ROWS, OUTPUTS)
    for done in range(0, INPUTS, DEPTH):
        values = load_tile(x_starts, done, INPUTS, DEPTH)
        weights = load_tile(router_starts, done, INPUTS, DEPTH)
        sums = add_product(sums, values, weights)
        if weights.dtype != values.dtype:
            sums = _add_lost_bits(sums, values, weights)
    inside = (row < rows) & (expert[None, :] < routing.EXPERTS)
    scores = by_rows(sums, ROWS)
    if bias is not None:
        scores += tl.load(bias + expert, expert < routing.EXPERTS, 0.0)[None, :]
    tl.store(logits + row * routing.EXPERTS + expert[None, :], scores, inside)


@triton.jit
def _add_lost_bits(sums, values, weights):
    """Completes a product of 16-bit values with float32 weights, of which tensor cores take only the leading bits.

    What rounding left out is multiplied in turn. Three pieces of 8 bits hold all of a float32.
    """
    for _ in tl.static_range(2):
        weights -= weights.to(values.dtype).to(tl.float32)
        sums = add_product(sums, values, weights)
    return sums


@triton.jit
def choose(logits, row, routing):
    """Picks the top-k experts of [n, 1] rows.

    It returns the experts and their shares as [n, padded choices], and a mask of the rivals that were taken as
    [n, padded rivals]. A logit gives up its last few bits to its expert's number, so that one maximum finds both. Even
    a row of NaN gets real experts.
    """
    LAST: tl.constexpr = routing.PADDED_RIVALS - 1
    RIVALS: tl.constexpr = routing.EXPERTS - routing.SHARED
    WINNERS: tl.constexpr = routing.CHOSEN - routing.SHARED
    expert = tl.arange(0, routing.PADDED_RIVALS)[None, :]
    choice = tl.arange(0, routing.PADDED_CHOSEN)[None, :]
    starts = logits + row * routing.EXPERTS
    rival = expert < RIVALS
    scores = tl.load(starts + expert, rival, 0.0, cache_modifier=".cg")  # This reads past the L1 cache.
    if routing.choice_bias is not None:
        scores = tl.sigmoid(scores) + tl.load(routing.choice_bias + expert, rival, 0.0)
    keys = tl.where(rival, (to_key(scores) | LAST) - expert, LOWEST_KEY)  # The first expert wins a tie.
    if routing.CHOSEN_GROUPS < routing.GROUPS:
        keys = _only_in_best_groups(keys, routing)
    best_keys = tl.zeros([row.shape[0], routing.PADDED_CHOSEN], tl.int32)
    remaining = keys
    for place in tl.static_range(WINNERS):
        best = tl.max(remaining, 1, keep_dims=True)
        if place == 0:
            max_score = from_key(best)
        best_keys = tl.where(choice == place, best, best_keys)
        remaining = tl.where(remaining == best, LOWEST_KEY, remaining)
    taken = rival & (keys >= best)
    is_winner = choice < WINNERS

    if routing.choice_bias is None:
        in_softmax = taken if routing.RENORMALIZE else rival
        total = tl.sum(tl.where(in_softmax, tl.exp(scores - max_score), 0.0), 1, keep_dims=True)
        shares = tl.where(is_winner, tl.exp(from_key(best_keys) - max_score) * (routing.SCALE / total), 0.0)
    experts = tl.where(is_winner, LAST - (best_keys & LAST), 0)
    if routing.choice_bias is not None:
        shares = tl.where(is_winner, tl.sigmoid(tl.load(starts + experts, cache_modifier=".cg")), 0.0)
        if routing.RENORMALIZE:
            shares /= tl.sum(shares, 1, keep_dims=True) + LEAST_TOTAL_SHARE
        shares *= routing.ROUTED_SCALE * routing.SCALE
    if routing.share_scales is not None:
        shares *= tl.load(routing.share_scales + experts)
    if routing.SHARED:
        if routing.choice_bias is None:
            share = tl.sigmoid(tl.load(starts + RIVALS, cache_modifier=".cg")) * routing.SCALE
        else:
            share = routing.SCALE
        for index in tl.static_range(routing.SHARED):
            experts = tl.where(choice == WINNERS + index, RIVALS + index, experts)
            shares = tl.where(choice == WINNERS + index, share, shares)
    return experts, shares, taken


@triton.jit
def is_held(experts, routing):
    return (experts >= routing.FIRST_HELD) & (experts < routing.FIRST_HELD + routing.HELD)


@triton.jit
def _only_in_best_groups(keys, routing):
    """Lowers the keys of the experts whose groups lose. Every expert first gets a key for its whole group."""
    LAST: tl.constexpr = routing.PADDED_RIVALS - 1
    SIZE: tl.constexpr = (routing.EXPERTS - routing.SHARED) // routing.GROUPS
    group_of = tl.arange(0, routing.PADDED_RIVALS)[None, :] // SIZE
    group_keys = tl.full(keys.shape, LOWEST_KEY, tl.int32)
    for index in tl.static_range(routing.GROUPS):
        members = tl.where(group_of == index, keys, LOWEST_KEY)
        first = tl.max(members, 1, keep_dims=True)
        second = tl.max(tl.where(members == first, LOWEST_KEY, members), 1, keep_dims=True)
        group_key = (to_key(from_key(first) + from_key(second)) | LAST) - index
        group_keys = tl.where(group_of == index, group_key, group_keys)
    remaining = group_keys
    for _ in tl.static_range(routing.CHOSEN_GROUPS):
        best = tl.max(remaining, 1, keep_dims=True)
        remaining = tl.where(remaining == best, LOWEST_KEY, remaining)
    return tl.where(group_keys >= best, keys, LOWEST_KEY)


@triton.jit(do_not_specialize=["rows"])
def route(logits, slots, rows, choices, routing, RUN: tl.constexpr, OVERLAP: tl.constexpr):
    """Chooses the rows' experts, and counts the choices. Each program takes one run of RUN rows."""
    row = tl.program_id(0) * RUN + tl.arange(0, RUN)[:, None]
    live = row < rows
    if slots is not None:
        live = tl.load(slots + row, live, -1) >= 0
    await_inputs(OVERLAP)
    experts, shares, taken = choose(logits, tl.minimum(row, rows - 1), routing)
    expert = tl.arange(0, routing.PADDED_RIVALS)[None, :]
    choice = tl.arange(0, routing.PADDED_CHOSEN)[None, :]
    if routing.HELD < routing.EXPERTS:
        experts = tl.where(is_held(experts, routing), experts, -1)
        taken &= is_held(expert, routing)
    pair = row * routing.CHOSEN + choice
    inside = (row < rows) & (choice < routing.CHOSEN)
    tl.store(choices.experts + pair, tl.where(live, experts, -1), inside)
    tl.store(choices.shares + pair, shares, inside)
    counts = choices.counts + row * routing.PADDED_EXPERTS
    rivals = routing.EXPERTS - routing.SHARED
    tl.store(counts + expert, tl.cumsum((taken & live).to(tl.int32), 0), expert < rivals)
    for index in tl.static_range(routing.SHARED):
        tl.store(counts + (rivals + index), tl.cumsum(live.to(tl.int32), 0))


@triton.jit(do_not_specialize=["rows"])
def group(rows, choices, groups, routing, RUN: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr):
    """Sorts the pairs into tiles by expert. Each program takes one run of RUN rows.

    A pair's *rank* is the number of earlier pairs that have its expert. The program that has a tile's first pair also
    writes that tile's expert and size.
    """
    run = tl.program_id(0)
    runs = tl.num_programs(0)
    expert = tl.arange(0, routing.PADDED_EXPERTS)
    place = tl.arange(0, RUN * routing.PADDED_CHOSEN)
    pair = run * RUN * routing.CHOSEN + place
    await_inputs(OVERLAP)
    chosen = tl.load(choices.experts + pair, (place < RUN * routing.CHOSEN) & (pair < rows * routing.CHOSEN), -1)
    live = chosen >= 0
    chosen = tl.maximum(chosen, 0)
    rank_in_run = tl.load(choices.counts + pair // routing.CHOSEN * routing.PADDED_EXPERTS + chosen, live, 1) - 1

    totals = tl.zeros(expert.shape, tl.int32)
    in_earlier_runs = tl.zeros(expert.shape, tl.int32)
    for first in range(0, runs, RUN):
        other = first + tl.arange(0, RUN)[:, None]
        last_row = other * RUN + RUN - 1  # A run's last row has the counts of the whole run.
        counts = tl.load(
            choices.counts + last_row * routing.PADDED_EXPERTS + expert, (other < runs) & (expert < routing.EXPERTS), 0
        )
        totals += tl.sum(counts, 0)
        in_earlier_runs += tl.sum(tl.where(other < run, counts, 0), 0)
    tiles = tl.cdiv(totals, TILE)
    rank = rank_in_run + tl.gather(in_earlier_runs, chosen, 0)
    first_tiles = tl.cumsum(tiles, 0) - tiles
    tile = tl.gather(first_tiles, chosen, 0) + rank // TILE
    tl.store(groups.pairs + tile * TILE + rank % TILE, pair, live)
    opens_tile = live & (rank % TILE == 0)
    tl.store(groups.experts + tile, chosen, opens_tile)
    tl.store(groups.sizes + tile, tl.minimum(tl.gather(totals, chosen, 0) - rank, TILE), opens_tile)
    tl.store(groups.used, tl.sum(tiles), run == 0)
