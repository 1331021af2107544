"""Each running sequence's row on the device: length, sampling settings, pages and tokens.

The sampler appends here and the next step reads from here, so a token never has to visit the host in between.
"""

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

Changes = NDArray[np.int64]  # [2, n]: cells of the table, and their new values
COLDEST = 1e-5  # lower temperatures are greedy; dividing by them could overflow


def staged(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Ready for a copy that does not wait for the GPU. Torch reuses pinned memory only after its copy is done."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[np.generic], device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


class SlotTable:
    def __init__(self, config: Settled, limits: Limits, state_pages: int, device: torch.device) -> None:
        self._vocab_size = limits.vocab_size
        blocks = (limits.context // config.block_size // 4 + 1) * 4
        self._windows_at = HEADER + blocks
        self._states_at = self._windows_at + (blocks * limits.windows.pages if limits.windows else 0)
        self._tokens_at = self._states_at + -(-state_pages // 4) * 4
        self._width = self._tokens_at + (limits.context // 4 + 1) * 4
        self._cells = torch.zeros(config.max_num_seqs, self._width, dtype=torch.int32, device=device)
        edges = [HEADER, self._windows_at, self._states_at, self._tokens_at]
        header, full, windows, states, tokens = self._cells.tensor_split(edges, 1)
        self.table = Table(
            header=header,
            blocks=full,
            windows=windows,
            states=states,
            tokens=tokens,
            state_interval=config.state_interval,
        )

    def changes(self, plan: Plan) -> Changes | None:
        runs = [
            (write.slot, (self._windows_at if write.windowed else HEADER) + write.index, write.blocks)
            for write in plan.table_writes
        ]
        for seq in plan.loads:
            runs += [(seq.slot, 0, self._header(seq)), (seq.slot, self._tokens_at, seq.tokens)]
            if seq.state:
                runs.append((seq.slot, self._states_at, seq.state))
        if not runs:
            return None
        cells = [np.arange(len(values)) + (slot * self._width + column) for slot, column, values in runs]
        contents = [np.fromiter(values, np.int64, len(values)) for _, _, values in runs]
        return np.stack([np.concatenate(cells), np.concatenate(contents)])

    def write(self, changes: Changes) -> None:
        cells, values = upload(changes, self._cells.device)
        self._cells.view(-1).index_copy_(0, cells, values.int())

    def _header(self, seq: Sequence) -> list[int]:
        sampling, header = seq.sampling, np.zeros(HEADER, np.int32)
        greedy = sampling.temperature < COLDEST or sampling.top_k == 1 or sampling.top_p == 0
        header[LENGTH] = header[STATE_LENGTH] = header[SECOND_TEXT] = len(seq.tokens)
        if isinstance(pooling := seq.request.pooling, PoolingParams) and pooling.second_text is not None:
            header[SECOND_TEXT] = pooling.second_text
        header[TOP_K] = sampling.top_k if 0 < sampling.top_k < self._vocab_size else 0
        header.view(np.uint32)[[SEED_HIGH, SEED_LOW]] = divmod(seq.seed, 2**32)
        temperature = 0 if greedy else sampling.temperature
        header.view(np.float32)[[TEMPERATURE, TOP_P, MIN_P]] = temperature, sampling.top_p, sampling.min_p
        return header.tolist()
