"""These records say how much memory a sequence takes, and so which requests fit."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Self

from .config import MAX_DRAFTS
from .errors import PromptTooLong, RequestError
from .requests import Sampling


@dataclass(frozen=True, slots=True, kw_only=True)
class StoreShape:
    """Says how many pages a sequence holds in one *store*, which is one kind of its memory."""

    keeps: str  # This names its kind, such as "all", "window" or "state".
    pages_per_block: int = 0
    fixed_pages: int = 0  # A sequence holds these whatever its length.
    window: int = 0  # If this is not 0, the store keeps only so many of the latest positions.

    def blocks_held(self, blocks: int, block_size: int) -> int:
        """Returns how many of a sequence's blocks the store must hold for it to decode."""
        if not self.window:
            return blocks
        ahead = 2 * (1 + MAX_DRAFTS)  # Two steps' drafts may be ahead of the known tokens.
        return min(blocks, -(-(self.window + ahead) // block_size) + 1)


@dataclass(frozen=True, slots=True, kw_only=True)
class Geometry:
    """Describes a sequence's memory as a list of stores, which all take their pages from one pool."""

    block_size: int
    page_bytes: int  # This is one rank's share.
    stores: tuple[StoreShape, ...]  # One that keeps all positions comes first.

    @property
    def pages_per_block(self) -> int:
        return sum(store.pages_per_block for store in self.stores)

    @property
    def fixed_pages(self) -> int:
        return sum(store.fixed_pages for store in self.stores)

    def pages_for(self, length: int) -> int:
        """Returns the pages that a sequence of that length needs to go on."""
        blocks = -(-length // self.block_size)
        pages = 0
        for store in self.stores:
            pages += store.fixed_pages + store.pages_per_block * store.blocks_held(blocks, self.block_size)
        return pages


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """Says what a request must fit in. A frontend makes the same check before it sends anything."""

    vocab_size: int
    max_model_len: int
    geometry: Geometry
    pages: int  # The pool has this many.
    pool_tokens: int  # The pool holds a sequence of this length, if it runs alone.

    @classmethod
    def of_pool(cls, *, vocab_size: int, max_model_len: int, geometry: Geometry, pages: int) -> Self:
        """Works out `pool_tokens`. Where no store keeps every position, a small pool may hold the whole context."""
        lengths = range(max(max_model_len, pages * geometry.block_size) + 1)
        longest = bisect_right(lengths, pages, key=geometry.pages_for) - 1
        return cls(
            vocab_size=vocab_size, max_model_len=max_model_len, geometry=geometry, pages=pages, pool_tokens=longest
        )

    @property
    def block_size(self) -> int:
        return self.geometry.block_size

    @property
    def context(self) -> int:
        """Returns the longest that prompt plus reply can get."""
        return min(self.max_model_len, self.pool_tokens)

    def held_tokens(self, length: int) -> int:
        """Returns the room that a sequence takes, as the number of tokens whose KV would take as much."""
        unfilled = -length % self.block_size
        return self.geometry.pages_for(length) * self.block_size - unfilled

    def fits(self, length: int, sampling: Sampling) -> bool:
        return length + (sampling.max_tokens != 0) <= self.context

    def check(self, tokens: list[int], sampling: Sampling) -> None:
        if not tokens:
            raise RequestError("prompt is empty", "prompt")
        if not self.fits(len(tokens), sampling):
            holder = "context" if self.context == self.max_model_len else "KV cache"
            raise PromptTooLong(f"{len(tokens)} tokens, but the {holder} holds {self.context} with the reply")
        listed = {"prompt": tokens, "logit_bias": sampling.logit_bias, "stop_token_ids": sampling.stop_token_ids}
        for param, ids in listed.items():
            if ids and (min(ids) < 0 or max(ids) >= self.vocab_size):
                raise RequestError(f"{param} has a token id outside 0 to {self.vocab_size - 1}", param)
