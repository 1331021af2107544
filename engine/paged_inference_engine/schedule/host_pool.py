"""Finds pages in host memory by their identities, and chooses which of its own to overwrite.

It keeps nothing that the segments' labels do not say, so a replacement worker rebuilds it from those.
"""

from collections import OrderedDict

import numpy as np

from .plan import HostPage
from .segment import Segment

OWN = 0  # This engine writes the first of its segments.


class _Directory:
    """Follows the labels of a segment that another engine writes, or wrote."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self.stamps = np.zeros(segment.capacity, np.uint64)  # Each label had this stamp when it was last read.
        self.index_of: dict[bytes, int] = {}
        self.identity_at: dict[int, bytes] = {}

    def refresh(self) -> None:
        """Reads the labels that have changed. One that changes meanwhile keeps its old stamp, and so is never used."""
        stamps = self._segment.stamps.copy() if self._segment.has_our_format else np.zeros_like(self.stamps)
        changed = np.flatnonzero(stamps != self.stamps)
        self.stamps = stamps
        for index in changed.tolist():
            self.remove(index)
        labelled = changed[stamps[changed] != 0]
        for index, identity in zip(labelled.tolist(), self._segment.identities(labelled), strict=True):
            self.add(index, identity)

    def add(self, index: int, identity: bytes) -> None:
        if identity in self.index_of:
            self.remove(self.index_of[identity])
        self.index_of[identity] = index
        self.identity_at[index] = identity

    def remove(self, index: int) -> None:
        if index in self.identity_at:
            del self.index_of[self.identity_at.pop(index)]


class HostPool:
    def __init__(self, segments: list[Segment]) -> None:
        self._segments = segments
        self.own = segments[OWN]
        self.own.adopt()
        self._directories = [_Directory(segment) for segment in segments]
        self._own_directory = self._directories[OWN]
        self._own_directory.refresh()
        self._own_directory.stamps = self.own.stamps  # From here on, only this engine changes them.
        oldest_first = np.argsort(self.own.stamps, kind="stable").tolist()
        self._order: OrderedDict[int, None] = OrderedDict.fromkeys(oldest_first)  # The first is overwritten next.
        self._in_transfer: set[int] = set()

    @property
    def used(self) -> int:
        return len(self._own_directory.index_of)

    def read_siblings(self) -> None:
        for directory in self._directories[OWN + 1 :]:
            directory.refresh()

    def find(self, identity: bytes) -> HostPage | None:
        """Returns a page that was whole when its label was read. Ask `is_unchanged` after copying it."""
        for segment, directory in enumerate(self._directories):
            index = directory.index_of.get(identity)
            if index is not None and directory.stamps[index]:
                return HostPage(segment=segment, place=index, stamp=int(directory.stamps[index]))
        return None

    def is_unchanged(self, page: HostPage) -> bool:
        segment = self._segments[page.segment]
        return int(segment.stamps[page.place]) == page.stamp and segment.has_our_format

    def touch(self, identity: bytes) -> bool:
        """Makes our page with this identity the last to be overwritten. Returns False if we have none, even in part."""
        index = self._own_directory.index_of.get(identity)
        if index is not None:
            self._order.move_to_end(index)
        return index is not None

    def begin_save(self, identity: bytes) -> HostPage | None:
        """Takes the page that was used longest ago, unless all are being copied."""
        index = next((index for index in self._order if index not in self._in_transfer), None)
        if index is None:
            return None
        self.own.unlabel(index)
        self._own_directory.remove(index)
        self._own_directory.add(index, identity)
        self._order.move_to_end(index)
        self._in_transfer.add(index)
        return HostPage(segment=OWN, place=index, stamp=0)

    def end_save(self, page: HostPage, *, is_whole: bool) -> bool:
        """Labels the page, if it is whole and the cache has not been cleared meanwhile. Returns whether it did."""
        index = page.place
        self._in_transfer.remove(index)
        identity = self._own_directory.identity_at.get(index)
        if identity and is_whole:
            self.own.label(index, identity)
            return True
        self._own_directory.remove(index)
        self._order.move_to_end(index, last=False)
        return False

    def begin_restore(self, page: HostPage) -> None:
        if page.segment == OWN:
            self._order.move_to_end(page.place)
            self._in_transfer.add(page.place)

    def end_restore(self, page: HostPage) -> None:
        if page.segment == OWN:
            self._in_transfer.remove(page.place)

    def clear(self) -> None:
        """Empties our own segment."""
        self.own.clear()
        self._own_directory.index_of.clear()
        self._own_directory.identity_at.clear()
