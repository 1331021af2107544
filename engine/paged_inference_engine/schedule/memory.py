"""All that the scheduler knows about memory. It adds to a plan the table entries and moves that its choices need."""

from ..api import Limits
from ..machine.settled import Settled
from .plan import Plan, TableWrite
from .pool import PagePool
from .sequence import Sequence
from .states import States
from .windows import Windows


class Memory:
    def __init__(self, config: Settled, limits: Limits) -> None:
        self._block_size, self._caching, self._context = config.block_size, config.enable_prefix_caching, limits.context
        state_pages = limits.state_tokens // config.block_size
        windows = limits.windows
        self.pool = PagePool(windows.total if windows else limits.pool_tokens // config.block_size + state_pages)
        self._states = States(self.pool, pages=state_pages, block_size=config.block_size) if state_pages else None
        self._windows = Windows(self.pool, windows) if windows else None
        self._keeps_all = not windows or bool(windows.full_pages)  # some layer sees every position

    def begin(self, running: list[Sequence], plan: Plan) -> None:
        if self._states:
            self._states.take_snapshots(plan)
        if self._windows:
            for seq in running:
                self._windows.trim(seq)

    def admit(self, seq: Sequence, slot: int, reusable: int, plan: Plan) -> int | None:
        """Give it the slot, its state or window, and blocks for all its tokens and one more, or else nothing.

        Returns the positions found cached.
        """
        size, states, windows = self._block_size, self._states, self._windows
        hashes = seq.hashes(reusable // size, size) if self._caches(seq) else []
        blocks = self.pool.find(hashes)
        cached = hashes[: len(blocks)] if self._keeps_all else hashes
        count = states.usable(cached) if states else windows.usable(cached) if windows else len(cached)
        if count is None:
            return None
        needed, blocks = -(-min(len(seq.tokens) + 1, self._context) // size), blocks[:count]
        snapshot = states.refresh(cached[count - 1]) if states and count else []
        window, other_pages = windows.needs(cached[:count], needed) if windows else ([], states.pages if states else 0)
        new_blocks = needed - count if self._keeps_all else 0
        taken = self.pool.take(new_blocks + other_pages, blocks + window)
        if taken is None:
            return None
        fresh = taken[len(blocks) + len(window) :]
        seq.slot, seq.blocks, seq.published = slot, blocks + fresh[:new_blocks], count
        if self._keeps_all:
            plan.table_writes.append(TableWrite(slot=slot, index=0, blocks=seq.blocks[:]))
        if windows:
            windows.start(seq, count * size, window + fresh[new_blocks:], plan)
        if states:
            states.start(seq, fresh[new_blocks:], snapshot, plan)
            states.clear_for_kv(seq.blocks, plan)
            if self._caches(seq):
                states.choose_cuts(seq, len(cached))
        return count * size

    def extend(self, seq: Sequence, rows: int, plan: Plan) -> bool:
        """Make room for a few rows, which are never more than a block. False means that some sequence must yield."""
        end = seq.planned + rows
        if self._windows and self._windows.cover(seq, end, plan) < end:
            return False
        if end <= len(seq.blocks) * self._block_size or not self._keeps_all:
            return True
        fresh = self.pool.take(1, [])
        if fresh is None:
            return False
        plan.table_writes.append(TableWrite(slot=seq.slot, index=len(seq.blocks), blocks=fresh))
        seq.blocks += fresh
        if self._states:
            self._states.clear_for_kv(fresh, plan)
        return True

    def reach(self, seq: Sequence, end: int, plan: Plan) -> int:
        """How far a chunk may go towards `end`. Only a window's entries were not all taken at admission."""
        return self._windows.cover(seq, end, plan) if self._windows else end

    def confirm(self, seq: Sequence, positions: int) -> None:
        """That many positions have their KV, or will before anyone reads it. Others may now share their full blocks."""
        if self._states:
            self._states.reached(seq, positions)
            positions = min(positions, seq.lasting)  # blocks after the last snapshot are of no use to others
        full = positions // self._block_size
        if full > seq.published and self._caches(seq):
            hashes = seq.hashes(full, self._block_size)
            for index in range(seq.published, full):
                if self._keeps_all:
                    self.pool.publish(seq.blocks[index], hashes[index])
                if self._windows:
                    self._windows.publish(seq, index, hashes[index])
            seq.published = full

    def release(self, seq: Sequence) -> None:
        if self._states:
            self._states.release(seq)
        self.pool.release(seq.blocks)
        if self._windows:
            self._windows.release(seq)
        seq.blocks = []

    def _caches(self, seq: Sequence) -> bool:
        return self._caching and seq.sampling.use_prefix_cache
