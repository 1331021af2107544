"""This is a vision tower's attention, in which every patch of a tile sees all the others. There is no cache.

Towers have heads of 72 or 80 channels. Padding those to a power of two would waste nearly half of the arithmetic, so a
head is taken as a *main* part, which is a power of two, and a small *rest*.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from ..launch import architecture, constant, launch
from .loop import LOG2_E

LEAST_CHANNELS = 16  # A tensor core multiplies no fewer.


class PatchHeads(NamedTuple):
    COUNT: tl.constexpr
    DIM: tl.constexpr
    MAIN: tl.constexpr
    REST: tl.constexpr  # It is 0 if the main part holds the whole head, and is otherwise padded to a power of two.


class PatchTiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # This limit for each thread lets more programs fit a multiprocessor.


def rotate_patches(qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
    groups, patches, _, heads, _ = qkv.shape
    sections, pairs = cos.shape[1:]
    launch(
        _rotate_patches, grid=(patches, groups), num_warps=4,
        qkv=qkv, cos=cos, sin=sin, HEADS=heads, SECTIONS=sections, PAIRS=pairs,
        PADDED_HEADS=next_power_of_2(2 * heads), PADDED_PAIRS=next_power_of_2(pairs),
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["cos", "sin"])
def _rotate_patches(
    qkv, cos, sin, HEADS: tl.constexpr, SECTIONS: tl.constexpr, PAIRS: tl.constexpr,
    PADDED_HEADS: tl.constexpr, PADDED_PAIRS: tl.constexpr,
):  # fmt: skip
    """Rotates all of one patch's queries and keys. The grid is (patch, group)."""
    DIM: tl.constexpr = SECTIONS * 2 * PAIRS
    patch = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + patch
    head = tl.arange(0, PADDED_HEADS)[:, None]
    pair = tl.arange(0, PADDED_PAIRS)[None, :]
    inside = (head < 2 * HEADS) & (pair < PAIRS)
    for section in tl.static_range(SECTIONS):
        angle = (patch * SECTIONS + section) * PAIRS + pair
        cosines = tl.load(cos + angle, pair < PAIRS)
        sines = tl.load(sin + angle, pair < PAIRS)
        first_half = qkv + (row * 3 * HEADS + head) * DIM + section * 2 * PAIRS + pair
        first = tl.load(first_half, inside).to(tl.float32)
        second = tl.load(first_half + PAIRS, inside).to(tl.float32)
        tl.store(first_half, first * cosines - second * sines, inside)
        tl.store(first_half + PAIRS, second * cosines + first * sines, inside)


def attend_to_patches(qkv: Tensor, patches: range, scale: float) -> Tensor:
    groups, length, _, heads, dim = qkv.shape
    out = qkv.new_empty(groups, len(patches), heads, dim)
    tiling = _tiling(dim * qkv.itemsize)
    launch(
        _attend_to_patches, grid=(cdiv(len(patches), tiling.queries), heads, groups),
        num_warps=tiling.warps, num_stages=tiling.stages, maxnreg=tiling.registers,
        qkv=qkv, out=out, first=patches.start, count=len(patches), length=length, heads=_patch_heads(heads, dim),
        SCALE=scale, QUERIES=tiling.queries, KEYS=tiling.keys,
    )  # fmt: skip
    return out


def _tiling(head_bytes: int) -> PatchTiling:
    if head_bytes > 192:
        return PatchTiling(queries=64, keys=32, warps=4, stages=2)
    if architecture() == 90:
        return PatchTiling(queries=128, keys=64, warps=8, stages=3, registers=128)
    return PatchTiling(queries=128, keys=64, warps=8, stages=2)


def _patch_heads(count: int, dim: int) -> PatchHeads:
    main = max(LEAST_CHANNELS, next_power_of_2(dim + 1) // 2)
    rest = max(LEAST_CHANNELS, next_power_of_2(dim - main)) if dim > main else 0
    return PatchHeads(COUNT=constant(count), DIM=constant(dim), MAIN=constant(main), REST=constant(rest))


@triton.jit(do_not_specialize=["first", "count", "length"])
def _attend_to_patches(
    qkv, out, first, count, length, heads, SCALE: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr
):
    """Attends for `count` of a group's `length` patches, from `first` on. The grid is (tile of those, head, group)."""
    WIDTH: tl.constexpr = heads.COUNT * heads.DIM
    head = tl.program_id(1)
    group = tl.program_id(2).to(tl.int64)
    start = qkv + group * length * 3 * WIDTH + head * heads.DIM
    place = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None]
    query = _load_heads(start + (first + place).to(tl.int64) * 3 * WIDTH, place < count, heads)

    main_sums = tl.zeros([QUERIES, heads.MAIN], tl.float32)
    rest_sums = tl.zeros([QUERIES, max(heads.REST, 1)], tl.float32)
    max_score = tl.full([QUERIES], -1e30, tl.float32)
    weight_sum = tl.zeros([QUERIES], tl.float32)
    softmax = main_sums, rest_sums, max_score, weight_sum
    whole_tiles = length // KEYS * KEYS
    for done in range(0, whole_tiles, KEYS):
        softmax = _add_keys(softmax, query, start, done, None, heads, SCALE, KEYS)
    if whole_tiles < length:
        softmax = _add_keys(softmax, query, start, whole_tiles, length - whole_tiles, heads, SCALE, KEYS)

    main_sums, rest_sums, _, weight_sum = softmax
    factor = (1 / weight_sum)[:, None]
    targets = out + (group * count + place) * WIDTH + head * heads.DIM
    channel = tl.arange(0, heads.MAIN)[None, :]
    tl.store(targets + channel, main_sums * factor, (place < count) & (channel < heads.DIM))
    if heads.REST:
        rest_channel = heads.MAIN + tl.arange(0, heads.REST)[None, :]
        tl.store(targets + rest_channel, rest_sums * factor, (place < count) & (rest_channel < heads.DIM))


@triton.jit
def _add_keys(softmax, query, start, done, used, heads, SCALE: tl.constexpr, KEYS: tl.constexpr):
    """Folds the KEYS patches after the first `done` into an online softmax. If `used` is given, only so many exist."""
    WIDTH: tl.constexpr = heads.COUNT * heads.DIM
    main_sums, rest_sums, max_score, weight_sum = softmax
    key = tl.arange(0, KEYS)
    exists = key[:, None] < (KEYS if used is None else used)
    patches = start + tl.cast(done, tl.int64) * 3 * WIDTH + key[:, None] * 3 * WIDTH
    keys = _load_heads(patches + WIDTH, exists, heads)
    scores = tl.dot(query[0], keys[0].T, input_precision="ieee")
    if heads.REST:
        scores = tl.dot(query[1], keys[1].T, scores, input_precision="ieee")
    if used is not None:
        scores = tl.where(key[None, :] < used, scores, -float("inf"))

    new_max = tl.maximum(max_score, tl.max(scores, 1) * (LOG2_E * SCALE))
    weights = tl.exp2(scores * (LOG2_E * SCALE) - new_max[:, None])
    rescale = tl.exp2(max_score - new_max)
    weight_sum = weight_sum * rescale + tl.sum(weights, 1)

    values = _load_heads(patches + 2 * WIDTH, exists, heads)
    weights = weights.to(query[0].dtype)
    main_sums = tl.dot(weights, values[0], main_sums * rescale[:, None], input_precision="ieee")
    if heads.REST:
        rest_sums = tl.dot(weights, values[1], rest_sums * rescale[:, None], input_precision="ieee")
    return main_sums, rest_sums, new_max, weight_sum


@triton.jit
def _load_heads(starts, exists, heads):
    """Returns the main part and the rest of the [n, 1] heads that `starts` points at. Padding is zero."""
    channel = tl.arange(0, heads.MAIN)[None, :]
    main = tl.load(starts + channel, exists & (channel < heads.DIM), 0.0)
    if heads.REST:
        rest_channel = heads.MAIN + tl.arange(0, heads.REST)[None, :]
        return main, tl.load(starts + rest_channel, exists & (rest_channel < heads.DIM), 0.0)
    else:
        return (main,)
