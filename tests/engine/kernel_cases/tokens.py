"""These are the slot table, and the arguments of sampling."""

import numpy as np
import torch

from paged_inference_engine.ops import records
from paged_inference_engine.ops.records import DecodeRows, Table
from tests.engine.kernel_cases.tensors import ints


def table_of(histories, width=64, state_interval=1):
    cells = torch.zeros(len(histories), records.HEADER + 8 + width, dtype=torch.int32)
    header, blocks, tokens = cells.tensor_split([records.HEADER, records.HEADER + 8], 1)
    table = Table(header=header, page_tables={"all": blocks}, tokens=tokens, state_interval=state_interval)
    for slot, history in enumerate(histories):
        table.header[slot, records.LENGTH] = len(history)
        table.tokens[slot, : len(history)] = ints(history)
    return table


def pick_case(vocab, settings, dtype=torch.float32, spread=3.0):
    """A row for each (temperature, top_k, top_p, min_p)."""
    table = table_of([[1] * (1 + slot % 50) for slot in range(len(settings))])
    for slot, (temperature, top_k, top_p, min_p) in enumerate(settings):
        header = table.header[slot].numpy()
        header[[records.SEED_LOW, records.SEED_HIGH]] = torch.randint(-(2**31), 2**31, [2]).numpy()
        header[records.TOP_K] = top_k
        header.view(np.float32)[[records.TEMPERATURE, records.TOP_P, records.MIN_P]] = temperature, top_p, min_p
    decode_rows = DecodeRows(slots=ints(range(len(settings))), ahead=ints([slot % 3 for slot in range(len(settings))]))
    return (torch.randn(len(settings), vocab) * spread).to(dtype), table, decode_rows
