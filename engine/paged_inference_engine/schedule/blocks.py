"""This store serves layers that keep every position. A sequence holds a page for each of its blocks until it ends."""

from ..api import StoreShape
from ..spec.memory import ArraySpec, Need
from ..spec.paging import PagePlanner, without_slabs
from .plan import Plan
from .sequence import Sequence
from .store import Admission, Store, Wanted


class BlockStore(Store):
    KEEPS = "all"

    @classmethod
    def main_array(cls, needs: list[Need], block_size: int) -> ArraySpec | None:
        """Proposes an empty stack, which `place` fills. Other stores could not step over a spare page."""
        return next((without_slabs(need.arrays[0]) for need in needs if not need.arrays[0].spare_page), None)

    @classmethod
    def place(cls, needs: list[Need], planner: PagePlanner) -> StoreShape:
        for need in needs:
            planner.places[need] = tuple(planner.stack(array) for array in need.arrays)
        return StoreShape(keeps=cls.KEEPS, pages_per_block=1)

    def usable(self, admission: Admission) -> int:
        return min(admission.reused, len(admission.found))

    def wants(self, admission: Admission) -> Wanted:
        return Wanted(cached=admission.found[: admission.reused], fresh=admission.blocks - admission.reused)

    def start(self, seq: Sequence, admission: Admission, wanted: Wanted, fresh: list[int], plan: Plan) -> None:
        self._append_kv(seq, wanted.cached + fresh, plan)

    def reach(self, seq: Sequence, end: int, plan: Plan) -> int:
        return self._grow(seq, end, plan)

    def publish(self, seq: Sequence, block: int, digest: bytes) -> None:
        self._pool.publish(seq.held[self._index].pages[block], digest)

    def release(self, seq: Sequence) -> None:
        self._pool.release(seq.held[self._index].pages)
