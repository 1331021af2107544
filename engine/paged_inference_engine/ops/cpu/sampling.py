"""Sampling uses the oracle's draw, with filters that sort only the few scores that could survive them."""

import numpy as np
from torch import Tensor

from ..records import DecodeRows, Table
from ..reference.sampling import Scores, draw


def pick(logits: Tensor, table: Table, rows: DecodeRows, *, filtered: bool) -> Tensor:
    return draw(logits, table, rows, _floor)


def _floor(scores: Scores, top_k: int, top_p: float, min_p: float) -> float:
    best = scores.max()
    floor = -np.inf
    if top_k:
        floor = np.partition(scores, -top_k)[-top_k]
        scores = scores[scores >= floor]
    if top_p < 1:
        mass = np.exp(scores - best)
        total = mass.sum()
        least_mass = min(1, (1 - top_p) * total / len(scores))  # All lighter tokens together weigh less than 1 - top_p.
        likely = np.sort(scores[mass >= least_mass])[::-1]
        last_kept = np.searchsorted(np.exp(likely - best).cumsum(), top_p * total)
        floor = likely[min(last_kept, len(likely) - 1)]
    return max(floor, best + np.log(min_p)) if min_p else floor
