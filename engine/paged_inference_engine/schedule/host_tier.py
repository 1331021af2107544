"""Writes the prefix cache through to host memory, and brings pages back for a sequence that is about to start.

It deals in pages and identities, so it serves every store alike. Copies run beside the steps, which never wait for one:

- A *save* holds nothing on the device. If its page is handed out before the copy has ended, the copy is thrown away.
- A *restore* holds all the pages that its sequence will need, while others pass it in the queue. The restored pages
  then enter the prefix cache, and the sequence starts as any other that finds them there.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ..api import Limits, Stats
from .host_pool import HostPool
from .memory import Memory
from .plan import HostPage, Plan, Transfer
from .pool import PagePool
from .sequence import Sequence

# A step of 8,192 tokens of an 8B model writes this much KV, so saves keep up with prompts.
SAVED_BYTES_PER_STEP = 2**30
SAVES_IN_FLIGHT = 2  # A restore queues behind at most so many steps' saves.


@dataclass(frozen=True, slots=True, kw_only=True)
class _Save:
    transfer: Transfer
    times_taken: list[int]  # Each page had been handed out this often when the copy was planned.


@dataclass(frozen=True, slots=True, kw_only=True)
class _Restore:
    transfer: Transfer
    identities: list[bytes]
    snapshots: set[bytes]  # The pages with these identities hold no KV.
    held: list[int]


class _BothTiers(PagePool):
    """Lets the stores look for a prefix as if host memory were on the device. Its "pages" are indexes into `found`."""

    def __init__(self, device: PagePool, host: HostPool) -> None:
        super().__init__(total=0)
        self._device = device
        self._host = host
        self.found: list[bytes] = []

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        first = len(self.found)
        for identity in hashes:
            if self._device.page_of(identity) is None and self._host.find(identity) is None:
                break
            self.found.append(identity)
        return list(range(first, len(self.found)))


class HostTier:
    def __init__(self, host: HostPool, memory: Memory, limits: Limits) -> None:
        self._host = host
        self._memory = memory
        self._pool = memory.pool
        self._pool.on_use = self._note_use
        self._both_tiers = _BothTiers(self._pool, host)
        self._memory_of_both = Memory(limits, caching=True, pool=self._both_tiers)
        self._block_size = limits.block_size
        self._page_bytes = host.own.format.page_bytes * host.own.format.ranks

        self._unsaved: OrderedDict[bytes, None] = OrderedDict()  # These identities are saved next, in this order.
        self._in_flight: deque[_Save | _Restore] = deque()
        self._last_number = 0
        self._arriving: dict[bytes, int] = {}  # The transfer with this number restores the page with this identity.
        self.restoring: dict[Sequence, int] = {}  # Each of these waits for the transfer with this number.
        # These have had the one restore that a start may have. Without it, they would have reused so many tokens.
        self._reused_before: dict[Sequence, int] = {}
        self._hit_tokens = 0
        self._saved_pages = 0
        self._restored_pages = 0

    @property
    def busy(self) -> bool:
        return bool(self._unsaved or self._in_flight)

    def added_to(self, stats: Stats) -> Stats:
        return replace(
            stats,
            restoring=len(self.restoring),
            host_used_bytes=self._host.used * self._page_bytes,
            host_total_bytes=self._host.own.capacity * self._page_bytes,
            host_hit_tokens=self._hit_tokens,
            host_saved_bytes=self._saved_pages * self._page_bytes,
            host_restored_bytes=self._restored_pages * self._page_bytes,
        )

    def plan_saves(self, plan: Plan) -> None:
        """Comes first in a plan, because a chunk's pages are published one step before they are computed."""
        if not self._unsaved or sum(isinstance(each, _Save) for each in self._in_flight) >= SAVES_IN_FLIGHT:
            return
        most_pages = max(1, SAVED_BYTES_PER_STEP // self._host.own.format.page_bytes)
        pages: list[int] = []
        host_pages: list[HostPage] = []
        while self._unsaved and len(pages) < most_pages:
            identity = next(iter(self._unsaved))
            page = self._pool.page_of(identity)
            if page is not None:  # Otherwise it was evicted while it waited.
                host_page = self._host.begin_save(identity)
                if host_page is None:
                    break
                pages.append(page)
                host_pages.append(host_page)
            del self._unsaved[identity]
        if pages:
            transfer = self._plan_transfer(plan, pages, host_pages, is_save=True)
            times_taken = [self._pool.times_taken[page] for page in pages]
            self._in_flight.append(_Save(transfer=transfer, times_taken=times_taken))

    def plan_restore(self, seq: Sequence, reusable: int, plan: Plan) -> bool:
        """Brings back what lets the sequence reuse more of its prompt. Returns whether it must now wait for that."""
        if seq in self._reused_before:
            return False
        on_device = self._memory.look_up(seq, reusable)
        if on_device is None or on_device.reused == len(on_device.hashes):
            return False
        self._host.read_siblings()
        found = self._both_tiers.found
        found.clear()
        in_both = self._memory_of_both.look_up(seq, reusable)
        if in_both is None or in_both.reused <= on_device.reused:
            return False

        wanted = self._memory_of_both.wants(in_both)
        blocks = [found[index] for each in wanted for index in each.cached]
        snapshots = [found[index] for each in wanted for index in each.copied]
        if awaited := [self._arriving[identity] for identity in blocks + snapshots if identity in self._arriving]:
            self.restoring[seq] = max(awaited)  # Another sequence has the same prefix. This one looks again afterwards.
            return True
        # A sequence may be given the very pages of the snapshot that it copies.
        fresh = sum(max(0, each.fresh - len(each.copied)) for each in wanted)
        number = self._begin_restore(plan, blocks=blocks, snapshots=snapshots, fresh=fresh)
        if number is None:
            return False
        self.restoring[seq] = number
        self._reused_before[seq] = on_device.reused * self._block_size
        return True

    def note_start(self, seq: Sequence, reused: int) -> None:
        reused_before = self._reused_before.pop(seq, reused)
        if not seq.announced:
            self._hit_tokens += max(0, reused - reused_before)

    def forget(self, seq: Sequence) -> None:
        """Learns that a sequence has ended. A restore that it began keeps its pages until the copy is over."""
        self.restoring.pop(seq, None)
        self._reused_before.pop(seq, None)

    def commit(self, transferred: int) -> None:
        """Takes in the transfers up to this number. The steps that computed their pages must have been committed."""
        while self._in_flight and self._in_flight[0].transfer.number <= transferred:
            finished = self._in_flight.popleft()
            if isinstance(finished, _Save):
                self._end_save(finished)
            else:
                self._end_restore(finished)
        if self.restoring:
            self.restoring = {seq: number for seq, number in self.restoring.items() if number > transferred}

    def clear(self) -> None:
        """Empties this engine's segment. Saves that are planned or under way come to nothing."""
        self._unsaved.clear()
        self._host.clear()

    def reset(self, stamp: int) -> None:
        """Clears, unless this engine or an earlier one has done so for this stamp or a later one."""
        if stamp > self._host.own.last_reset:
            self.clear()
            self._host.own.note_reset(stamp)

    def _note_use(self, identity: bytes) -> None:
        if not self._host.touch(identity):
            self._unsaved[identity] = None

    def _plan_transfer(self, plan: Plan, pages: list[int], host_pages: list[HostPage], *, is_save: bool) -> Transfer:
        self._last_number += 1
        transfer = Transfer(number=self._last_number, is_save=is_save, pages=pages, host_pages=host_pages)
        plan.transfers.append(transfer)
        return transfer

    def _begin_restore(self, plan: Plan, *, blocks: list[bytes], snapshots: list[bytes], fresh: int) -> int | None:
        """Holds pages for these identities, and `fresh` more. Returns the transfer's number, if there is room."""
        present = []
        missing: dict[bytes, HostPage] = {}
        for identity in blocks + snapshots:
            if (page := self._pool.page_of(identity)) is not None:
                present.append(page)
            elif host_page := self._host.find(identity):
                missing[identity] = host_page
        if not self._pool.has_room(len(missing) + fresh, present):
            return None
        self._pool.hold(present)
        taken = self._pool.take(len(missing) + fresh)
        for host_page in missing.values():
            self._host.begin_restore(host_page)
        transfer = self._plan_transfer(plan, taken[: len(missing)], list(missing.values()), is_save=False)
        restore = _Restore(transfer=transfer, identities=list(missing), snapshots=set(snapshots), held=present + taken)
        self._in_flight.append(restore)
        self._arriving |= dict.fromkeys(missing, transfer.number)
        return transfer.number

    def _end_save(self, save: _Save) -> None:
        transfer = save.transfer
        for page, host_page, times_taken in zip(transfer.pages, transfer.host_pages, save.times_taken, strict=True):
            is_whole = self._pool.times_taken[page] == times_taken
            self._saved_pages += self._host.end_save(host_page, is_whole=is_whole)

    def _end_restore(self, restore: _Restore) -> None:
        transfer = restore.transfer
        for page, host_page, identity in zip(transfer.pages, transfer.host_pages, restore.identities, strict=True):
            del self._arriving[identity]
            self._host.end_restore(host_page)
            is_whole = self._host.is_unchanged(host_page)
            if is_whole and identity not in restore.snapshots:
                self._pool.take_spoiled([page])  # KV has replaced all of its bits, and must not be cleared.
            else:
                self._pool.spoil([page])
            if is_whole:
                self._pool.publish(page, identity)
                self._restored_pages += 1
        self._pool.release(restore.held)
