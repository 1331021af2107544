"""Manages the scheduler's memory by looping over the model's stores. It treats no kind of store apart.

Lookups go through the stores in order, since the first is the quickest to shorten a prefix. Changes go in reverse. A
snapshot is then copied before its pages can be cleared for KV, and is evicted before the blocks that lead up to it.
"""

from ..api import Limits
from .kinds import kind_named
from .plan import Plan
from .pool import PagePool
from .sequence import Held, Sequence
from .store import UNLIMITED, Admission, Wanted


class Memory:
    def __init__(self, limits: Limits, *, caching: bool, pool: PagePool | None = None) -> None:
        self.pool = pool or PagePool(limits.pages)
        self._block_size = limits.block_size
        self._context = limits.context
        self._caching = caching
        self._stores = [
            kind_named(shape.keeps)(self.pool, shape, index=index, block_size=limits.block_size)
            for index, shape in enumerate(limits.geometry.stores)
        ]

    def begin(self, running: list[Sequence], plan: Plan) -> None:
        for store in self._stores:
            store.begin(running, plan)

    def admit(self, seq: Sequence, slot: int, reusable: int, plan: Plan) -> int | None:
        """Gives the sequence the slot and what every store wants for it, or else nothing.

        Returns how many of its `reusable` leading positions were found cached, or None if it cannot start yet.
        """
        admission = self.look_up(seq, reusable)
        if admission is None:
            return None
        wanted = self.wants(admission)
        cached = [page for each in wanted for page in each.cached]
        if not self.pool.has_room(sum(each.fresh for each in wanted), cached):
            return None
        self.pool.hold(cached)
        fresh = [self.pool.take(each.fresh) for each in wanted]

        seq.slot = slot
        seq.held = [Held() for _ in self._stores]
        seq.published = admission.reused
        seq.room = 0
        seq.next_boundary = (admission.reused + 1) * self._block_size
        for index in reversed(range(len(self._stores))):
            self._stores[index].start(seq, admission, wanted[index], fresh[index], plan)
        return admission.reused * self._block_size

    def reach(self, seq: Sequence, end: int, plan: Plan) -> int:
        """Makes room for the positions before `end`, as far as it can. Returns how far the sequence may run."""
        room = UNLIMITED
        for store in reversed(self._stores):
            room = min(room, store.reach(seq, min(end, room), plan))
        seq.room = room
        return min(end, room)

    def confirm(self, seq: Sequence, positions: int) -> None:
        """Learns that so many positions are computed, or will be before anyone reads them. Others may share them."""
        if positions < seq.next_boundary:
            return
        seq.next_boundary = (positions // self._block_size + 1) * self._block_size
        worthwhile = min(store.confirm(seq, positions) for store in self._stores)
        full = worthwhile // self._block_size
        if full > seq.published and self._caches(seq):
            hashes = seq.hashes(full, self._block_size)
            for block in range(seq.published, full):
                for store in self._stores:
                    store.publish(seq, block, hashes[block])
            seq.published = full

    def release(self, seq: Sequence) -> None:
        for store in reversed(self._stores):
            store.release(seq)
        seq.held = []

    def look_up(self, seq: Sequence, reusable: int) -> Admission | None:
        """Finds the longest prefix that every store accepts.

        A store that accepts a prefix need not accept a shorter one, so all are asked again until none shortens it.
        """
        caches = self._caches(seq)
        hashes = seq.hashes(reusable // self._block_size, self._block_size) if caches else []
        positions = min(len(seq.tokens) + 1, self._context)
        admission = Admission(
            hashes=hashes,
            found=self.pool.find(hashes),
            reused=len(hashes),
            blocks=-(-positions // self._block_size),
            caches=caches,
        )
        while True:
            offered = admission.reused
            for store in self._stores:
                usable = store.usable(admission)
                if usable is None:
                    return None
                admission.reused = usable
            if admission.reused == offered:
                return admission

    def wants(self, admission: Admission) -> list[Wanted]:
        return [store.wants(admission) for store in self._stores]

    def _caches(self, seq: Sequence) -> bool:
        return self._caching and seq.sampling.use_prefix_cache
