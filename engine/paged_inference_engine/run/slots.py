"""Each running sequence has a row on the device: its length and sampling settings, its page tables, and its tokens.

The sampler appends here and the next step reads from here, so a token never has to visit the host in between.
"""

from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..api import Limits, PoolingParams
from ..machine.settled import Settled
from ..ops.records import (
    HEADER,
    LENGTH,
    MIN_P,
    SECOND_TEXT,
    SEED_HIGH,
    SEED_LOW,
    STATE_LENGTH,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    Table,
)
from ..schedule.plan import Plan
from ..schedule.sequence import Sequence
from .step_copies import upload

Changes = NDArray[np.int64]  # The shape is [2, n]: cells of the table, and their new values.
COLDEST = 1e-5  # Lower temperatures are greedy, since dividing by them could overflow.
ALIGNED_CELLS = 4  # Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.


def aligned(cells: int) -> int:
    """Rounds a number of int32 cells up, so that whatever follows them starts at a multiple of 16 bytes."""
    return -(-cells // ALIGNED_CELLS) * ALIGNED_CELLS


class SlotTable:
    def __init__(self, config: Settled, limits: Limits, device: torch.device) -> None:
        self._vocab_size = limits.vocab_size
        stores = limits.geometry.stores
        blocks = aligned(limits.context // limits.block_size + 1)
        table_widths = [aligned(store.fixed_pages + blocks * store.pages_per_block) for store in stores]
        *self._tables_at, self._tokens_at = accumulate(table_widths, initial=HEADER)
        self._width = self._tokens_at + aligned(limits.context + 1)
        self._cells = torch.zeros(config.max_num_seqs, self._width, dtype=torch.int32, device=device)

        header, *page_tables, tokens = self._cells.tensor_split([*self._tables_at, self._tokens_at], 1)
        by_kind = {store.keeps: table for store, table in zip(stores, page_tables, strict=True)}
        self.table = Table(header=header, page_tables=by_kind, tokens=tokens, state_interval=config.state_interval)

    def changes(self, plan: Plan) -> Changes | None:
        """Works out on the host which cells the plan changes."""
        runs = [(write.slot, self._tables_at[write.store] + write.index, write.pages) for write in plan.table_writes]
        for seq in plan.loads:
            runs.append((seq.slot, 0, self._header(seq)))
            runs.append((seq.slot, self._tokens_at, seq.tokens))
        if not runs:
            return None
        cells = [np.arange(len(values)) + (slot * self._width + column) for slot, column, values in runs]
        contents = [np.fromiter(values, np.int64, len(values)) for _, _, values in runs]
        return np.stack([np.concatenate(cells), np.concatenate(contents)])

    def write(self, changes: Changes) -> None:
        cells, values = upload(changes, self._cells.device)
        self._cells.view(-1).index_copy_(0, cells, values.int())

    def drafts(self, slots: list[int], count: int) -> Tensor:
        """Returns the drafts that lie past the ends of these slots, as [slot, draft]."""
        device = self._cells.device
        rows = upload(np.array(slots, np.int64), device)[:, None]
        return self.table.tokens[rows, self.table.header[rows, LENGTH] + torch.arange(count, device=device)]

    def _header(self, seq: Sequence) -> list[int]:
        sampling = seq.sampling
        pooling = seq.request.pooling
        header = np.zeros(HEADER, np.int32)
        header[LENGTH] = header[STATE_LENGTH] = header[SECOND_TEXT] = len(seq.tokens)
        if isinstance(pooling, PoolingParams) and pooling.second_text is not None:
            header[SECOND_TEXT] = pooling.second_text
        header[TOP_K] = sampling.top_k if 0 < sampling.top_k < self._vocab_size else 0

        unsigned = header.view(np.uint32)
        unsigned[SEED_HIGH], unsigned[SEED_LOW] = divmod(seq.seed, 2**32)
        floats = header.view(np.float32)
        greedy = sampling.temperature < COLDEST or sampling.top_k == 1 or sampling.top_p == 0
        floats[TEMPERATURE] = 0 if greedy else sampling.temperature
        floats[TOP_P] = sampling.top_p
        floats[MIN_P] = sampling.min_p
        return header.tolist()
