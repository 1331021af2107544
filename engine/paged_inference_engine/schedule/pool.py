"""Who holds which KV block, and which blocks can be found again by their contents.

A block is either held (its count is above zero) or in `_idle`. An idle block keeps its hash until it is handed out.
"""

import struct
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2s, sha256


def chain(parent: bytes, tokens: list[int]) -> bytes:
    """A block's identity: its tokens and all before them. Cryptographic, so no prompt can pose as another."""
    return sha256(parent + struct.pack(f"{len(tokens)}i", *tokens)).digest()


def root(salt: str, adapter: str | None) -> bytes:
    """The parent of a first block. Another hash function, so that no salt can spell out a `chain`."""
    return blake2s(repr((salt, adapter)).encode()).digest()


def page_identity(block: bytes, index: int) -> bytes:
    """For one of several pages that belong to a block. It is longer than any block's."""
    return block + index.to_bytes(4)


class PagePool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._holders = [0] * total
        self._idle: OrderedDict[int, None] = OrderedDict.fromkeys(range(total))  # next to hand out first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._idle)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached prefix."""
        found = []
        for digest in hashes:
            if (block := self._by_hash.get(digest)) is None:
                break
            found.append(block)
        return found

    def find_whole(self, block: bytes, pages: int) -> list[int]:
        """Pages are evicted one at a time, and a set that lacks one is gone."""
        found = self.find(page_identity(block, index) for index in range(pages))
        return found if len(found) == pages else []

    def take(self, count: int, shared: list[int]) -> list[int] | None:
        """Hold `shared` and `count` fresh blocks, or nothing if they do not all fit."""
        if count + sum(block in self._idle for block in shared) > self.free:
            return None
        for block in shared:
            self._idle.pop(block, None)
        fresh = [self._idle.popitem(last=False)[0] for _ in range(count)]
        for block in fresh:
            if digest := self._hash_of.pop(block, None):
                del self._by_hash[digest]
        for block in shared + fresh:
            self._holders[block] += 1
        return shared + fresh

    def touch(self, idle: list[int]) -> None:
        """Make these the last to be handed out."""
        for block in idle:
            self._idle.move_to_end(block)

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._by_hash:
            self._by_hash[digest], self._hash_of[block] = block, digest

    def publish_whole(self, pages: list[int], block: bytes) -> None:
        for index, page in enumerate(pages):
            self.publish(page, page_identity(block, index))

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a prefix outlives its continuations
            self._holders[block] -= 1
            if not self._holders[block]:
                self._idle[block] = None
                self._idle.move_to_end(block, last=block in self._hash_of)
