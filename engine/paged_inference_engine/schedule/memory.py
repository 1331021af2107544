"""All that the scheduler knows about memory. It adds to a plan the table entries and moves that its choices need."""

from ..api import Limits
from ..settled import Settled
from .plan import Plan, TableWrite
from .pool import BlockPool
from .sequence import Sequence
from .states import States


class Memory:
    def __init__(self, config: Settled, limits: Limits) -> None:
        self._block_size, self._caching, self._context = config.block_size, config.enable_prefix_caching, limits.context
        state_pages = limits.state_tokens // config.block_size
        self.pool = BlockPool(limits.pool_tokens // config.block_size + state_pages)
        self._states = States(self.pool, pages=state_pages, block_size=config.block_size) if state_pages else None

    def begin(self, plan: Plan) -> None:
        if self._states:
            self._states.take_snapshots(plan)

    def admit(self, seq: Sequence, slot: int, reusable: int, plan: Plan) -> int | None:
        """Hold its state and blocks for all its tokens and one more, or nothing. Returns the positions found cached."""
        size, states = self._block_size, self._states
        hashes = seq.hashes(reusable // size, size) if self._caches(seq) else []
        shared = cached = self.pool.find(hashes)
        snapshot: list[int] = []
        if states:
            usable = states.usable(hashes[: len(cached)])
            if usable is None:
                return None
            shared, snapshot = cached[:usable], states.refresh(hashes[usable - 1]) if usable else []
        needed = -(-min(len(seq.tokens) + 1, self._context) // size)
        pages = self.pool.take(needed - len(shared) + (states.pages if states else 0), shared)
        if pages is None:
            return None
        seq.blocks, seq.published = pages[:needed], len(shared)
        plan.table_writes.append(TableWrite(slot=slot, index=0, blocks=seq.blocks[:]))
        if states:
            states.start(seq, pages[needed:], snapshot, plan)
            states.clear_for_kv(seq.blocks, plan)
            if self._caches(seq):
                states.choose_cuts(seq, len(cached))
        return len(shared) * size

    def extend(self, seq: Sequence, rows: int, plan: Plan) -> bool:
        """Make room for a decode, which is never longer than a block. False means that some sequence must yield."""
        if seq.planned + rows <= len(seq.blocks) * self._block_size:
            return True
        fresh = self.pool.take(1, [])
        if fresh is None:
            return False
        plan.table_writes.append(TableWrite(slot=seq.slot, index=len(seq.blocks), blocks=fresh))
        seq.blocks += fresh
        if self._states:
            self._states.clear_for_kv(fresh, plan)
        return True

    def confirm(self, seq: Sequence, positions: int) -> None:
        """That many positions have their KV, or will before anyone reads it. Others may now share their full blocks."""
        if self._states:
            self._states.reached(seq, positions)
            positions = min(positions, seq.lasting)  # blocks after the last snapshot are of no use to others
        full = positions // self._block_size
        if full > seq.published and self._caches(seq):
            hashes = seq.hashes(full, self._block_size)
            for index in range(seq.published, full):
                self.pool.publish(seq.blocks[index], hashes[index])
            seq.published = full

    def release(self, seq: Sequence) -> None:
        if self._states:
            self._states.release(seq)
        self.pool.release(seq.blocks)
        seq.blocks = []

    def _caches(self, seq: Sequence) -> bool:
        return self._caching and seq.sampling.use_prefix_cache
