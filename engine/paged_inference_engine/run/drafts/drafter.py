"""Says what a rank needs from a drafter, and holds the simplest one."""

from typing import Any, Protocol

from torch import Tensor

from ...ops.interface import Ops
from ...ops.records import Batch, DecodeRows, Table


class Drafter(Protocol):
    """No method waits for the device, so that CUDA graphs can hold `draft` and `absorb`."""

    def passes(self, count: int) -> list[range]:
        """Returns the passes that make so many drafts. Each lists a sequence's rows, by their `DecodeRows.ahead`."""

    def draft(self, batch: Batch, rows: DecodeRows, *, width: int) -> None:
        """Runs one pass, in which each sequence has `width` rows."""

    def absorb(self, batch: Batch, taps: list[Tensor]) -> None:
        """Learns from the rows that the target has just read. This runs in every step, even one without drafts."""

    def forget(self, slots: Tensor) -> None:
        """Drops what it remembers of these slots' earlier sequences."""


class NgramDrafter:
    """Drafts what followed an earlier match of a sequence's last tokens. It has no weights and remembers nothing."""

    def __init__(self, ops: Ops[Any], table: Table) -> None:
        self._ops = ops
        self._table = table

    def passes(self, count: int) -> list[range]:
        return [range(1, 1 + count)]

    def draft(self, batch: Batch, rows: DecodeRows, *, width: int) -> None:
        self._ops.propose(self._table, rows)

    def absorb(self, batch: Batch, taps: list[Tensor]) -> None:
        pass

    def forget(self, slots: Tensor) -> None:
        pass
