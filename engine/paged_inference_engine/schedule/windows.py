"""The KV of layers that see only a window. A sequence holds the entries that its next rows can see, and no others.

An entry is published before it is let go, so it stays in the prefix cache until its pages are wanted. A prompt can
start at any block whose whole window is there.
"""

from ..api import WindowPages
from .plan import Plan, TableWrite
from .pool import PagePool
from .sequence import Sequence


class Windows:
    def __init__(self, pool: PagePool, shape: WindowPages) -> None:
        self._pool, self._shape = pool, shape

    def usable(self, blocks: list[bytes]) -> int:
        """The most of these leading blocks that end in a whole cached window."""
        count = len(blocks)
        for index in reversed(range(len(blocks))):
            if not self._pool.find_whole(blocks[index], self._shape.pages):
                count = index
            elif index <= self._first_seen(count * self._shape.block_size):
                return count
        return 0

    def needs(self, reused: list[bytes], blocks: int) -> tuple[list[int], int]:
        """To go on after the `reused` blocks, up to `blocks`: the cached pages, and how many fresh ones."""
        shape = self._shape
        first = self._first_seen(len(reused) * shape.block_size)
        cached = [page for block in reused[first:] for page in self._pool.find_whole(block, shape.pages)]
        return cached, (min(blocks, first + shape.entries) - len(reused)) * shape.pages

    def start(self, seq: Sequence, position: int, pages: list[int], plan: Plan) -> None:
        seq.window_from, seq.window = self._first_seen(position), []
        self._append(seq, pages, plan)

    def cover(self, seq: Sequence, positions: int, plan: Plan) -> int:
        """Take entries for that many positions, or all that are free. Returns the positions that now have one."""
        size, each = self._shape.block_size, self._shape.pages
        held = seq.window_from + len(seq.window) // each
        more = max(0, min(-(-positions // size) - held, self._pool.free // each))
        if more:
            self._append(seq, self._pool.take(more * each, []) or [], plan)
        return min(positions, (held + more) * size)

    def trim(self, seq: Sequence) -> None:
        """Only between plans, since a plan's rows all run together. Drafts in flight do not count."""
        first = self._first_seen(min(seq.planned, len(seq.tokens) - 1))
        if (behind := (first - seq.window_from) * self._shape.pages) > 0:
            self._pool.release(seq.window[:behind][::-1])  # the oldest are evicted first
            seq.window_from, seq.window = first, seq.window[behind:]

    def publish(self, seq: Sequence, index: int, block: bytes) -> None:
        first = (index - seq.window_from) * self._shape.pages
        self._pool.publish_whole(seq.window[first : first + self._shape.pages], block)

    def release(self, seq: Sequence) -> None:
        self._pool.release(seq.window[::-1])
        seq.window = []

    def _append(self, seq: Sequence, pages: list[int], plan: Plan) -> None:
        index = seq.window_from * self._shape.pages + len(seq.window)
        plan.table_writes.append(TableWrite(slot=seq.slot, index=index, blocks=pages, windowed=True))
        seq.window += pages

    def _first_seen(self, position: int) -> int:
        """The first block that this position attends to."""
        return max(0, position + 1 - self._shape.positions) // self._shape.block_size
