"""Counts who holds each page, and finds pages again by their contents.

A page is either held, with a count above zero, or idle. An idle page keeps its identity until it is handed out.
"""

import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable
from hashlib import blake2s, sha256


def chain(parent: bytes, tokens: list[int], images: bytes = b"") -> bytes:
    """Returns a block's identity, from its tokens and all before them. No prompt can pose as another under SHA-256.

    All images have the same tokens, so `images` identifies those that start in the block.
    """
    return sha256(parent + struct.pack(f"{len(tokens)}i", *tokens) + images).digest()


def root(salt: str, adapter: str | None) -> bytes:
    """Returns the parent of a first block. It uses another hash function, so that no salt can spell out a `chain`."""
    return blake2s(repr((salt, adapter)).encode()).digest()


def page_identity(digest: bytes, index: int) -> bytes:
    """Identifies one of several pages that belong to one block. The result is longer than any block's identity."""
    return digest + index.to_bytes(4)


class PagePool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._idle: OrderedDict[int, None] = OrderedDict.fromkeys(range(total))  # The first is handed out next.
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._spoiled: set[int] = set()
        self.times_taken = [0] * total  # While a page's count stays the same, so does what was published in it.
        self.on_use: Callable[[bytes], None] | None = None  # It hears each identity that is published, held or let go.

    @property
    def free(self) -> int:
        return len(self._idle)

    def page_of(self, digest: bytes) -> int | None:
        return self._by_hash.get(digest)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the pages that have these identities, up to the first that is missing."""
        found = []
        for digest in hashes:
            page = self._by_hash.get(digest)
            if page is None:
                break
            found.append(page)
        return found

    def find_whole(self, digest: bytes, count: int) -> list[int]:
        """Returns the pages that `publish_whole` was given, or none if any one of them has been evicted."""
        found = self.find(page_identity(digest, index) for index in range(count))
        return found if len(found) == count else []

    def has_room(self, fresh: int, cached: Iterable[int] = ()) -> bool:
        """Tells whether so many fresh pages can be taken once the cached ones are held."""
        return fresh + sum(page in self._idle for page in cached) <= self.free

    def hold(self, cached: list[int]) -> None:
        """Adds a holder to pages that were found, which saves them from eviction."""
        for page in cached:
            self._idle.pop(page, None)
            self._holders[page] += 1
        self._note_use(cached)

    def take(self, count: int) -> list[int]:
        """Hands out fresh pages, and evicts what they held. The caller has made sure that there is room."""
        fresh = [self._idle.popitem(last=False)[0] for _ in range(count)]
        for page in fresh:
            if digest := self._hash_of.pop(page, None):
                del self._by_hash[digest]
            self._holders[page] = 1
            self.times_taken[page] += 1
        return fresh

    def touch(self, pages: list[int]) -> None:
        """Makes those of these pages that are idle the last to be handed out."""
        for page in pages:
            if page in self._idle:
                self._idle.move_to_end(page)
        self._note_use(pages)

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self._by_hash:
            self._by_hash[digest] = page
            self._hash_of[page] = digest
        if self.on_use:
            self.on_use(digest)

    def publish_whole(self, pages: list[int], digest: bytes) -> None:
        for index, page in enumerate(pages):
            self.publish(page, page_identity(digest, index))

    def forget_all(self) -> None:
        """Empties the prefix cache. Whoever holds a page keeps it."""
        self._by_hash.clear()
        self._hash_of.clear()

    def release(self, pages: list[int]) -> None:
        """Drops one holder of each page. The last page is evicted first, so that a prefix outlives what follows it."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._idle[page] = None
                self._idle.move_to_end(page, last=page in self._hash_of)
        self._note_use(reversed(pages))

    def spoil(self, pages: list[int]) -> None:
        """Notes that these pages hold bits that could read as NaN in KV."""
        self._spoiled.update(pages)

    def take_spoiled(self, pages: Iterable[int]) -> list[int]:
        """Returns those of these pages that the caller must clear before they hold KV."""
        spoiled = [page for page in pages if page in self._spoiled]
        self._spoiled.difference_update(spoiled)
        return spoiled

    def _note_use(self, pages: Iterable[int]) -> None:
        if self.on_use:
            for page in pages:
                if digest := self._hash_of.get(page):
                    self.on_use(digest)
