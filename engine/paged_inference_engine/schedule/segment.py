"""A *segment* is shared host memory that holds pages, with a label on each. One engine writes it, and others read it.

A writer may be killed at any moment, so the labels are all that is trusted. A page's stamp is 0 from before its first
byte changes until after its last one has, and no stamp is used twice. A reader that finds the same stamp before and
after its copy has therefore read a whole page.
"""

import mmap
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

KEY_BYTES = 32
MOST_RANKS = 64
IDENTITY_BYTES = 63  # A label has room for an identity of this length.

HEADER = np.dtype([("key", np.uint8, KEY_BYTES), ("last_reset", np.uint64), ("transferred", np.uint64, MOST_RANKS)])
LABEL = np.dtype([("stamp", np.uint64), ("length", np.uint8), ("identity", np.uint8, IDENTITY_BYTES)])


class PageFormat(NamedTuple):
    """Says what an engine's pages are."""

    key: bytes  # This is a digest of all that decides their bytes, apart from what their identities cover.
    page_bytes: int  # This is one rank's share.
    ranks: int

    @property
    def stride(self) -> int:
        """Rounds a share up to the system's pages, which are the unit in which CUDA registers memory."""
        return _aligned(self.page_bytes)

    def capacity(self, segment_bytes: int) -> int:
        """Returns how many pages fit, after the header and the padding that follows the labels."""
        usable = segment_bytes - HEADER.itemsize - mmap.PAGESIZE
        return max(0, usable // (LABEL.itemsize + self.ranks * self.stride))


class Segment:
    """Lays a header, the labels and the pages over a mapping. A page's place among them is its *index*."""

    def __init__(self, memory: mmap.mmap | memoryview, format: PageFormat) -> None:
        self.format = format
        self.capacity = format.capacity(len(memory))
        self._header = np.frombuffer(memory, HEADER, count=1)
        self._labels = np.frombuffer(memory, LABEL, count=self.capacity, offset=HEADER.itemsize)
        self.stamps: NDArray[np.uint64] = self._labels["stamp"]
        # Each rank of the writer puts here the number of the last transfer that it has finished.
        self.transferred: NDArray[np.uint64] = self._header["transferred"][0, : format.ranks]
        shape = format.ranks, self.capacity, format.stride
        pages_at = _aligned(HEADER.itemsize + self._labels.nbytes)
        self.pages: NDArray[np.uint8] = np.ndarray(shape, np.uint8, memory, offset=pages_at)
        self._last_stamp = 0

    @property
    def has_our_format(self) -> bool:
        """Tells whether its writer has the same key. If not, even the labels lie elsewhere."""
        return self._header["key"].tobytes() == self.format.key

    @property
    def last_reset(self) -> int:
        return int(self._header["last_reset"][0])

    def adopt(self) -> None:
        """Makes the caller its writer. Pages of another format are dropped."""
        if not self.has_our_format:
            self._header["key"] = 0
            self.clear()
            self._header["key"] = np.frombuffer(self.format.key, np.uint8)
        self.transferred[:] = 0
        self._last_stamp = int(self.stamps.max())

    def clear(self) -> None:
        self.stamps[:] = 0

    def note_reset(self, stamp: int) -> None:
        self._header["last_reset"] = stamp

    def unlabel(self, index: int) -> None:
        self.stamps[index] = 0

    def label(self, index: int, identity: bytes) -> None:
        """Says that a page is whole. Its stamp comes from the machine's clock, so that no writer repeats another's."""
        self._labels["length"][index] = len(identity)
        self._labels["identity"][index, : len(identity)] = np.frombuffer(identity, np.uint8)
        self._last_stamp = max(time.monotonic_ns(), self._last_stamp + 1)
        self.stamps[index] = self._last_stamp

    def identities(self, indexes: NDArray[np.intp]) -> Iterator[bytes]:
        labels = self._labels[indexes]
        for length, identity in zip(labels["length"].tolist(), labels["identity"], strict=True):
            yield identity[:length].tobytes()


def _aligned(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
