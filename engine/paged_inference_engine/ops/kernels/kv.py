"""Heads on their way from the QKV product: QK-norm, RoPE, and the store into the paged cache.

The cache is addressed as rows of DIM values: K of (block, kv head, token), and V `values_at` rows further on.
"""

import triton
import triton.language as tl

from .launch import await_inputs


@triton.jit
def load_heads(heads, live, positions, gain, rope, eps, DIM: tl.constexpr):
    """Read [n, 1] pointers to heads as float32 [n, DIM], normed and rotated."""
    HALF: tl.constexpr = DIM // 2
    d = tl.arange(0, DIM)[None, :]
    partner = (d + HALF) % DIM
    x, y = tl.load(heads + d, live, 0.0).to(tl.float32), tl.load(heads + partner, live, 0.0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        x, y = x * scale * tl.load(gain + d), y * scale * tl.load(gain + partner)
    if rope is not None:
        cosines = rope + positions * DIM + d % HALF
        x = x * tl.load(cosines) + tl.where(d < HALF, -y, y) * tl.load(cosines + HALF)
    return x


@triton.jit
def cache_row(blocks, position, head, KV_HEADS: tl.constexpr, PAGE: tl.constexpr):
    return (tl.load(blocks + position // PAGE) * KV_HEADS + head) * PAGE + position % PAGE


@triton.jit
def store_heads(
    keys, head, live, position, gain, rope, eps, cache, scales, values_at, blocks,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """Store one token's K and V for the [n, 1] kv heads `head`. `keys` points at its first K head."""
    rows = cache_row(blocks, position, head, KV_HEADS, PAGE).to(tl.int64)
    key = load_heads(keys + head * DIM, live, position, gain, rope, eps, DIM)
    value = tl.load(keys + (KV_HEADS + head) * DIM + tl.arange(0, DIM)[None, :], live, 0.0).to(tl.float32)
    _put(key, live, cache, scales, rows, DIM)
    _put(value, live, cache, scales, rows + values_at, DIM)


@triton.jit
def _put(x, live, cache, scales, rows, DIM: tl.constexpr):
    x = tl.where(tl.abs(x) <= 65504, x, 0.0)  # finite even in float16
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True) / 127, 1e-6).to(tl.float16)
        tl.store(scales + rows, scale, live)
        x = tl.clamp(tl.floor(x / scale.to(tl.float32) + 0.5), -127.0, 127.0)
    tl.store(cache + rows * DIM + tl.arange(0, DIM)[None, :], x, live)


@triton.jit(do_not_specialize=["values_at"])
def store(
    qkv, slots, positions, gain, rope, eps, cache, scales, values_at, blocks, stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, BH: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """One program for each row of the batch."""
    row, head = tl.program_id(0).to(tl.int64), tl.arange(0, BH)[:, None]
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row)
    await_inputs(OVERLAP)
    if slot >= 0:
        store_heads(
            qkv + (row * (HEADS + 2 * KV_HEADS) + HEADS) * DIM, head, head < KV_HEADS, position, gain, rope, eps,
            cache, scales, values_at, blocks + slot * stride, KV_HEADS, DIM, PAGE,
        )  # fmt: skip
