"""Tokens in and out of the slot table: find a step's inputs, sample, accept, and draft.

`picks` is int32 [sampling rows, 2]: the slot, and how many drafts come before that row.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..records import LENGTH, LONGEST_NGRAM, MIN_P, SEED_HIGH, SEED_LOW, TEMPERATURE, TOP_K, Table


def locate(table: Table, slots: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's position and token. Offset -1 is the slot's newest token, -2 its first draft, and so on."""
    positions = torch.where(offsets < 0, table.header[slots, LENGTH] - 2 - offsets, offsets)
    return positions, torch.where(slots < 0, 0, table.tokens[slots, positions])


def pick(logits: Tensor, table: Table, picks: Tensor, filtered: bool) -> Tensor:
    """Sample a token for each row, as the largest of logit / temperature + Gumbel noise.

    The noise depends only on seed, position and token, so batching, drafts and resuming do not change a draw.
    `filtered` says that some row has top-k, top-p or min-p.
    """
    tokens = []
    for scores, (slot, ahead) in zip(logits.float().numpy(), picks.tolist(), strict=True):
        header = table.header[slot].numpy()
        temperature, top_p, min_p = header[TEMPERATURE : MIN_P + 1].view(np.float32)
        if temperature == 0:
            tokens.append(scores.argmax())
            continue
        scores = scores / temperature
        floor = _floor(scores, header[TOP_K], top_p, min_p) if filtered else -np.inf
        allowed = np.flatnonzero(~(scores < floor)).astype(np.uint32)
        noise = _gumbel(header.view(np.uint32), int(header[LENGTH]) + ahead, allowed)
        tokens.append(allowed[(scores[allowed] + noise).argmax()])
    return torch.tensor(np.array(tokens, np.int32))


def append(table: Table, picks: Tensor, tokens: Tensor) -> Tensor:
    """Add the sampled tokens to their slots, for as long as the drafts foresaw them. Returns them, -1 if rejected."""
    lengths, rows = table.header[:, LENGTH].numpy(), table.tokens.numpy()
    kept, foreseen = [], False
    for token, (slot, ahead) in zip(tokens.tolist(), picks.tolist(), strict=True):
        if ahead and not foreseen:
            kept.append(-1)
            continue
        foreseen = rows[slot, lengths[slot]] == token
        rows[slot, lengths[slot]] = token
        lengths[slot] += 1
        kept.append(token)
    return torch.tensor(kept, dtype=torch.int32)


def propose(table: Table, slots: Tensor, offsets: Tensor) -> None:
    """Fill in the draft rows with what followed the longest, then latest, earlier match of the slot's last tokens."""
    for slot, offset in zip(slots.tolist(), offsets.tolist(), strict=True):
        if offset < -1:
            row, length = table.tokens[slot].numpy(), int(table.header[slot, LENGTH])
            starts = np.arange(length)  # where a continuation could begin
            for back in range(1, min(LONGEST_NGRAM, length) + 1):
                matching = starts[(starts >= back) & (row[starts - back] == row[length - back])]
                if not len(matching):
                    break
                starts = matching
            draft = -2 - offset
            row[length + draft] = row[starts[-1] + draft % (length - starts[-1])]  # a match near the end repeats


def _floor(scores: NDArray[np.float32], top_k: int, top_p: float, min_p: float) -> float:
    """The lowest score that survives top-k, then top-p, then min-p. Ties at the edge all survive."""
    best, floor = scores.max(), -np.inf
    if top_k:
        floor = np.partition(scores, -top_k)[-top_k]
        scores = scores[scores >= floor]
    if top_p < 1 and np.isfinite(best):
        mass = np.exp(scores - best)
        total = mass.sum()
        likely = np.sort(scores[mass >= min(1, (1 - top_p) * total / len(scores))])[::-1]  # the rest cannot get in
        floor = likely[min(np.searchsorted(np.exp(likely - best).cumsum(), top_p * total), len(likely) - 1)]
    return max(floor, best + np.log(min_p)) if min_p else floor


def _gumbel(header: NDArray[np.uint32], position: int, tokens: NDArray[np.uint32]) -> NDArray[np.float32]:
    inner = _mix(_mix(header[[SEED_LOW]]) + np.uint32(position))
    outer = _mix(header[[SEED_HIGH]] ^ _mix(~inner))
    uniform = (_mix(_mix(tokens + inner) ^ outer).astype(np.float32) + 0.5) * 2**-32
    return -np.log(-np.log1p(-np.minimum(uniform, 1 - 2**-24)))


def _mix(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Scrambles 32 bits, with MurmurHash3's constants."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return np.bitwise_xor(x, x >> 16)
