"""Defines sampling. The filters sort, and every set of operations must reproduce the noise."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...spec.tokens import NONE_ALLOWED, NOT_FINITE
from ..records import (
    LENGTH,
    MIN_P,
    RESCORED_LANES,
    RESCORED_RUN,
    SEED_HIGH,
    SEED_LOW,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    DecodeRows,
    Table,
)
from .tokens import each_decode_row

Scores = NDArray[np.float32]
Floor = Callable[[Scores, int, float, float], float]  # It does what `sorted_floor` does.


def pick(logits: Tensor, table: Table, rows: DecodeRows, *, filtered: bool) -> Tensor:
    return draw(logits, table, rows, sorted_floor)


def sorted_floor(scores: Scores, top_k: int, top_p: float, min_p: float) -> float:
    """Returns the lowest score that survives top-k, then top-p, then min-p. Ties at the edge all survive."""
    kept = np.sort(scores)[::-1]
    if top_k:
        kept = kept[kept >= kept[top_k - 1]]
    if top_p < 1:
        mass = np.exp(kept.astype(np.float64) - kept[0])
        kept = kept[: np.searchsorted(mass.cumsum(), top_p * mass.sum()) + 1]
    return max(kept[-1], kept[0] + np.log(min_p)) if min_p else kept[-1]


def draw(logits: Tensor, table: Table, rows: DecodeRows, find_floor: Floor) -> Tensor:
    """Implements `Ops.pick`, given a way to find the lowest score that a row's filters keep."""
    tokens = []
    for scores, (slot, ahead) in zip(logits.float().numpy(), each_decode_row(rows), strict=True):
        tokens.append(_draw_one(scores, table.header[slot].numpy(), ahead, find_floor))
    return torch.tensor(tokens, dtype=torch.int32)


def _draw_one(scores: Scores, header: NDArray[np.int32], ahead: int, find_floor: Floor) -> int:
    temperature, top_p, min_p = header.view(np.float32)[[TEMPERATURE, TOP_P, MIN_P]]
    if temperature:
        with np.errstate(over="ignore"):
            scores = scores / temperature
    likeliest = int(scores.argmax())  # To NumPy, NaN is the greatest of all.
    if scores[likeliest] == -np.inf:
        return NONE_ALLOWED
    if not np.isfinite(scores[likeliest]):
        return NOT_FINITE
    if not temperature:
        return likeliest
    floor = find_floor(scores, header[TOP_K], top_p, min_p)
    allowed = np.flatnonzero(scores >= floor).astype(np.uint32)
    noise = _gumbel(header.view(np.uint32), int(header[LENGTH]) + ahead, allowed)
    return int(allowed[(scores[allowed] + noise).argmax()])


def _gumbel(header: NDArray[np.uint32], position: int, tokens: NDArray[np.uint32]) -> Scores:
    inner = _scramble(_scramble(header[[SEED_LOW]]) + np.uint32(position))
    outer = _scramble(header[[SEED_HIGH]] ^ _scramble(~inner))
    uniform = (_scramble(_scramble(tokens + inner) ^ outer).astype(np.float32) + 0.5) * 2**-32
    return -np.log(-np.log1p(-np.minimum(uniform, 1 - 2**-24)))


def _scramble(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Mixes the bits of each number, with MurmurHash3's constants."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return np.bitwise_xor(x, x >> 16)


def rescore(logits: Tensor, x: Tensor, matrix: Tensor) -> None:
    lane_of_token = torch.arange(len(matrix)) // RESCORED_RUN % RESCORED_LANES
    for own_logits, values in zip(logits, x, strict=True):
        for lane in lane_of_token.unique():
            (tokens,) = torch.where(lane_of_token == lane)
            largest = tokens[own_logits[tokens].argsort(descending=True, stable=True)[:2]]
            own_logits[largest] = (matrix[largest].float() @ values.float()).to(logits.dtype)
