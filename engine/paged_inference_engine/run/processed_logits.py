"""Works out the logits that tokens were drawn from, for requests whose `logprobs_mode` is a processed one.

`Ops.pick` applies the temperature and the filters without storing the result, so this repeats them by the rules of
`ops/reference/sampling.py`. It never decides a token, and never waits for the device.
"""

import numpy as np
import torch
from torch import Tensor

from ..schedule.sequence import Sequence
from .slots import COLDEST
from .step_copies import upload

SORTED_ROWS = 32  # So many rows are sorted at a time, since a GPU's sort takes many times the memory of its input.


def processed_logits(steered: Tensor, tokens: Tensor, seqs: list[Sequence]) -> Tensor:
    """Divides by each row's temperature, and gives minus infinity to the tokens that its filters rule out.

    `steered` has had its penalties, biases and masks, and may be overwritten. `tokens` has the token drawn in each row.
    As in vLLM, a row with a temperature of 0 is neither divided nor filtered.
    """
    is_random = [seq.sampling.temperature >= COLDEST for seq in seqs]
    temperatures = [seq.sampling.temperature if is_random[row] else 1.0 for row, seq in enumerate(seqs)]
    logits = steered.float()
    logits /= upload(np.array(temperatures, np.float32), logits.device)[:, None]

    filtered = [row for row, seq in enumerate(seqs) if is_random[row] and seq.filtered]
    for start in range(0, len(filtered), SORTED_ROWS):
        some = filtered[start : start + SORTED_ROWS]
        rows = upload(np.array(some, np.int64), logits.device)
        logits[rows] = _filter(logits[rows], tokens[rows], [seqs[row] for row in some])
    return logits


def _filter(logits: Tensor, tokens: Tensor, seqs: list[Sequence]) -> Tensor:
    """Applies top-k, top-p and min-p in place."""
    vocab_size = logits.shape[1]
    samplings = [seq.sampling for seq in seqs]
    counts = [[each.top_k if 0 < each.top_k < vocab_size else vocab_size] for each in samplings]
    shares = [(each.top_p, each.min_p) for each in samplings]
    top_k = upload(np.array(counts, np.int64), logits.device)
    top_p, min_p = upload(np.array(shares, np.float32), logits.device).split(1, 1)

    columns = tokens.long()[:, None]
    drawn = logits.gather(1, columns)
    floor = _floor(logits, top_k=top_k, top_p=top_p, min_p=min_p)
    floor = torch.minimum(floor, drawn)  # `Ops.pick` sums in another order, so it may have kept a token at the edge.
    floor.masked_fill_((top_k == 1) | (top_p == 0), torch.inf)  # These are greedy, so even a tie had no chance.
    return logits.masked_fill_(logits < floor, -torch.inf).scatter_(1, columns, drawn)


def _floor(logits: Tensor, *, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Returns the lowest logit that each row keeps. The settings and the result have the shape [row, 1]."""
    ordered = logits.sort(1, descending=True).values
    best = ordered[:, :1]
    top_k_floor = ordered.gather(1, top_k - 1)

    mass = (ordered - best).exp_().masked_fill_(ordered < top_k_floor, 0)
    mass_so_far = mass.cumsum(1)
    last_kept = torch.searchsorted(mass_so_far, top_p * mass_so_far[:, -1:])
    last_kept.clamp_(max=logits.shape[1] - 1)  # A row with NaN must still give a valid index.
    top_p_floor = ordered.gather(1, last_kept).masked_fill_(top_p == 1, -torch.inf)

    min_p_floor = best + min_p.log()
    return top_k_floor.maximum(top_p_floor).maximum(min_p_floor)
