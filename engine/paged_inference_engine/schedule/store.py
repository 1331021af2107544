"""A *store* is one kind of memory that each running sequence holds in pages of the pool. Each has its own page table.

A subclass of `Store` holds all that is known about its kind: where its arrays lie in the pages, which pages a sequence
holds, and what the prefix cache keeps. A new way to keep memory is one such subclass, listed in `kinds.KINDS`.
"""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from ..api import StoreShape
from ..spec.memory import ArraySpec, Need
from ..spec.paging import PagePlanner
from .plan import Move, Plan, TableWrite
from .pool import PagePool
from .sequence import Sequence

UNLIMITED = sys.maxsize


@dataclass(slots=True, kw_only=True)
class Admission:
    """Describes a sequence that is about to start, and what the prefix cache has for it."""

    hashes: list[bytes]  # These identify the leading blocks that it may reuse. It has none if it bypasses the cache.
    found: list[int]  # These pages hold the longest run of those blocks that was published whole.
    reused: int  # It starts after this many blocks. The number falls until every store accepts it.
    blocks: int  # All its tokens and one more fill this many blocks.
    caches: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Wanted:
    """Lists the pages that one store needs for a sequence to start."""

    fresh: int
    cached: list[int] = field(default_factory=list)  # It holds these together with whoever else reads them.
    copied: list[int] = field(default_factory=list)  # It copies these into the fresh ones, and does not hold them.


class Store(ABC):
    KEEPS: ClassVar[str]  # A `Need` asks for this kind by this name, and `Batch.page_tables` has its table under it.

    def __init__(self, pool: PagePool, shape: StoreShape, *, index: int, block_size: int) -> None:
        self._pool = pool
        self._shape = shape
        self._index = index  # This is its place in `Geometry.stores`, and so in `Sequence.held`.
        self._block_size = block_size

    @classmethod
    @abstractmethod
    def main_array(cls, needs: list[Need], block_size: int) -> ArraySpec | None:
        """Proposes the main array of a page. The first of a model's stores that proposes one decides."""

    @classmethod
    @abstractmethod
    def place(cls, needs: list[Need], planner: PagePlanner) -> StoreShape:
        """Gives each of the needs its `planner.places`, and returns how many pages they take together."""

    def begin(self, running: list[Sequence], plan: Plan) -> None:  # noqa: B027
        """Does what is due between two plans, before any span is planned."""

    @abstractmethod
    def usable(self, admission: Admission) -> int | None:
        """Returns the most blocks, up to `admission.reused`, that it can go on from. None asks to wait for a step."""

    @abstractmethod
    def wants(self, admission: Admission) -> Wanted:
        """Returns the pages that it needs to go on from `admission.reused`."""

    @abstractmethod
    def start(self, seq: Sequence, admission: Admission, wanted: Wanted, fresh: list[int], plan: Plan) -> None:
        """Gives the sequence the pages that were wanted for it."""

    @abstractmethod
    def reach(self, seq: Sequence, end: int, plan: Plan) -> int:
        """Takes pages for the positions before `end`, as far as any are free.

        Returns the position up to which the sequence may run without asking again, be that before `end` or after it.
        """

    def confirm(self, seq: Sequence, positions: int) -> int:
        """Learns that the sequence has completed a block. Returns how many of its positions are worth caching."""
        return positions

    def publish(self, seq: Sequence, block: int, digest: bytes) -> None:  # noqa: B027
        """Offers the sequence's block with that index to the prefix cache."""

    @abstractmethod
    def release(self, seq: Sequence) -> None:
        """Gives all the sequence's pages back to the pool."""

    def _identity(self, digest: bytes) -> bytes:
        """Tells this store's pages from those that another publishes for the same block."""
        return self.KEEPS.encode() + digest

    def _append(self, seq: Sequence, pages: list[int], plan: Plan) -> None:
        """Adds pages to the end of those that the sequence holds, on the host and in its slot."""
        held = seq.held[self._index]
        column = held.first_block * self._shape.pages_per_block + len(held.pages)
        plan.table_writes.append(TableWrite(slot=seq.slot, store=self._index, index=column, pages=pages))
        held.pages += pages

    def _append_kv(self, seq: Sequence, pages: list[int], plan: Plan) -> None:
        """Adds pages for KV, and clears those whose old bits could read as NaN there."""
        self._append(seq, pages, plan)
        if spoiled := self._pool.take_spoiled(pages):
            plan.moves.append(Move(source=None, target=spoiled))

    def _grow(self, seq: Sequence, end: int, plan: Plan) -> int:
        """Implements `reach` for a store that keeps KV by the block."""
        held = seq.held[self._index]
        pages_per_block = self._shape.pages_per_block
        blocks = held.first_block + len(held.pages) // pages_per_block
        missing = -(-end // self._block_size) - blocks
        added = min(missing, self._pool.free // pages_per_block)
        if added > 0:
            self._append_kv(seq, self._pool.take(added * pages_per_block), plan)
            blocks += added
        return blocks * self._block_size
