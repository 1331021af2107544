"""Moves tokens in and out of the slot table. Drafts sit just past a slot's length until accepted or overwritten."""

import numpy as np
import torch
from torch import Tensor

from ...spec.tokens import REJECTED
from ..records import LENGTH, LONGEST_NGRAM, STATE_LENGTH, DecodeRows, Table


def propose(table: Table, decodes: DecodeRows) -> None:
    for slot, ahead in each_decode_row(decodes):
        if ahead:
            row = table.tokens[slot].numpy()
            length = int(table.header[slot, LENGTH])
            starts = np.arange(length)  # A continuation could begin at any of these.
            for back in range(1, min(LONGEST_NGRAM, length) + 1):
                matching = starts[(starts >= back) & (row[starts - back] == row[length - back])]
                if not len(matching):
                    break
                starts = matching
            draft = ahead - 1
            row[length + draft] = row[starts[-1] + draft % (length - starts[-1])]  # A match near the end repeats.


def locate(table: Table, slots: Tensor, positions: Tensor, decodes: DecodeRows) -> tuple[Tensor, Tensor]:
    lengths = table.header[:, LENGTH].numpy()
    found = positions.numpy().copy()
    for row, (slot, ahead) in enumerate(each_decode_row(decodes)):
        if slot >= 0:
            found[row] = lengths[slot] - 1 + ahead
    positions = torch.from_numpy(found)
    return positions, torch.where(slots < 0, 0, table.tokens[slots, positions])


def append(table: Table, rows: DecodeRows, tokens: Tensor) -> Tensor:
    lengths = table.header[:, LENGTH].numpy()
    history = table.tokens.numpy()
    state_lengths = table.header[:, STATE_LENGTH].numpy()
    kept = []
    foreseen = False
    for token, (slot, ahead) in zip(tokens.tolist(), each_decode_row(rows), strict=True):
        if ahead and (token == REJECTED or not foreseen):
            foreseen = False
            kept.append(REJECTED)
            continue
        if not ahead and lengths[slot] - state_lengths[slot] >= table.state_interval:
            state_lengths[slot] = lengths[slot]
        foreseen = history[slot, lengths[slot]] == token
        history[slot, lengths[slot]] = max(token, 0)
        lengths[slot] += 1
        kept.append(token)
    return torch.tensor(kept, dtype=torch.int32)


def each_decode_row(decode_rows: DecodeRows) -> list[tuple[int, int]]:
    """Returns each row's slot, and how far ahead of its newest token the row is."""
    return list(zip(decode_rows.slots.tolist(), decode_rows.ahead.tolist(), strict=True))
