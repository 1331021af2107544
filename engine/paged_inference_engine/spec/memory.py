"""A part declares once, in these records, what it keeps of each sequence. All code that handles memory follows that."""

import math
from dataclasses import dataclass
from typing import Literal

DType = Literal["int8", "bfloat16", "float16", "float32"]
ITEM_BYTES: dict[DType, int] = {"int8": 1, "bfloat16": 2, "float16": 2, "float32": 4}

CONV_HISTORY = 3  # The convolution of a delta net or of Mamba-2 reads this many earlier tokens.
# One token's inputs to one head of a delta net take a row each for Q, K and V, and one for its strength and decay.
INPUT_ROWS = 4


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheConfig:
    """These settings decide the size of what a part keeps."""

    block_size: int
    ranks: int
    dtype: DType
    int8_kv: bool
    state_interval: int  # See `ops.records.States`.
    speculative_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ArraySpec:
    """Describes one rank's share of an array.

    An array that is kept by position has the shape (slabs, heads, dim) at each position. The K and the V of a layer
    are a *slab* each. A state has the shape (rows, dim), once for the whole sequence.
    """

    shape: tuple[int, ...]
    dtype: DType
    spare_page: bool = False  # The array has one page more than the pool, and padding rows write to that one.

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Need:
    """Says what one part keeps, and for how long. Parts that have the very same `Need` object share that memory."""

    keeps: str  # This is the `KEEPS` of a kind of store, such as "all", "window" or "state".
    window: int = 0  # If this is not 0, only so many of the latest positions are kept.
    arrays: tuple[ArraySpec, ...]
