"""All that the scheduler knows about KV memory. It adds to a plan the block-table entries that it hands out."""

from ..api import Limits
from ..settled import Settled
from .plan import Plan, TableWrite
from .pool import BlockPool
from .sequence import Sequence


class Memory:
    def __init__(self, config: Settled, limits: Limits) -> None:
        self._block_size, self._caching, self._context = config.block_size, config.enable_prefix_caching, limits.context
        self.pool = BlockPool(limits.pool_tokens // config.block_size)

    def admit(self, seq: Sequence, slot: int, reusable: int, plan: Plan) -> int | None:
        """Hold blocks for all its tokens and one more, or nothing. Returns how many positions were found cached."""
        size = self._block_size
        shared = self.pool.find(seq.hashes(reusable // size, size)) if self._caches(seq) else []
        needed = -(-min(len(seq.tokens) + 1, self._context) // size)
        blocks = self.pool.take(needed - len(shared), shared)
        if blocks is None:
            return None
        seq.blocks, seq.published = blocks, len(shared)
        plan.table_writes.append(TableWrite(slot=slot, index=0, blocks=blocks[:]))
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
        return True

    def confirm(self, seq: Sequence, positions: int) -> None:
        """That many positions have their KV, or will before anyone reads it. Others may now share their full blocks."""
        full = positions // self._block_size
        if full > seq.published and self._caches(seq):
            hashes = seq.hashes(full, self._block_size)
            for index in range(seq.published, full):
                self.pool.publish(seq.blocks[index], hashes[index])
            seq.published = full

    def release(self, seq: Sequence) -> None:
        self.pool.release(seq.blocks)
        seq.blocks = []

    def _caches(self, seq: Sequence) -> bool:
        return self._caching and seq.sampling.use_prefix_cache
