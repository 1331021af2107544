"""Computes the largest of a draft's logits again, from the exact matrix. See `Ops.rescore`."""

import triton
import triton.language as tl
from torch import Tensor

from .. import records
from .launch import await_inputs, launch

LANES = tl.constexpr(records.RESCORED_LANES)
RUN = tl.constexpr(records.RESCORED_RUN)


def rescore(logits: Tensor, x: Tensor, matrix: Tensor) -> None:
    vocab, hidden = matrix.shape
    launch(
        _rescore, grid=(LANES.value, len(logits)), num_warps=8,
        logits=logits, x=x, matrix=matrix, VOCAB=vocab, HIDDEN=hidden, PADDED_HIDDEN=triton.next_power_of_2(hidden),
        RUNS=triton.next_power_of_2(triton.cdiv(vocab, LANES.value * RUN.value)),
    )  # fmt: skip


@triton.jit
def _rescore(
    logits, x, matrix, VOCAB: tl.constexpr, HIDDEN: tl.constexpr, PADDED_HIDDEN: tl.constexpr, RUNS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program has one lane of one row. Where a lane has no token to choose, it gets VOCAB, and stores nothing."""
    row = tl.program_id(1).to(tl.int64)
    place = tl.arange(0, RUNS * RUN)
    tokens = (place // RUN * LANES + tl.program_id(0)) * RUN + place % RUN
    channel = tl.arange(0, PADDED_HIDDEN)
    await_inputs(OVERLAP)
    scores = tl.load(logits + row * VOCAB + tokens, tokens < VOCAB, -float("inf")).to(tl.float32)
    values = tl.load(x + row * HIDDEN + channel, channel < HIDDEN, 0.0).to(tl.float32)
    best = _largest(scores, tokens, VOCAB)
    second = _largest(tl.where(tokens == best, -float("inf"), scores), tokens, VOCAB)
    best_weights = _load_row(matrix, best, channel, VOCAB, HIDDEN)
    second_weights = _load_row(matrix, second, channel, VOCAB, HIDDEN)
    best_logit = tl.sum(best_weights * values)
    second_logit = tl.sum(second_weights * values)
    tl.store(logits + row * VOCAB + best, best_logit, best < VOCAB)
    tl.store(logits + row * VOCAB + second, second_logit, second < VOCAB)


@triton.jit
def _largest(scores, tokens, VOCAB: tl.constexpr):
    return tl.min(tl.where(scores == tl.max(scores), tokens, VOCAB))


@triton.jit
def _load_row(matrix, token, channel, VOCAB: tl.constexpr, HIDDEN: tl.constexpr):
    inside = (channel < HIDDEN) & (token < VOCAB)
    return tl.load(matrix + token.to(tl.int64) * HIDDEN + channel, inside, 0.0).to(tl.float32)
