"""These records hold one layer's view of the pages: its KV, or its recurrent states."""

from dataclasses import dataclass

from torch import Tensor

LARGEST_KV = 65504.0  # This is float16's limit.


@dataclass(frozen=True, slots=True, eq=False)
class Spread:
    """Says where the heads of a layer with a window lie. Its table lists `pages` pages for each block."""

    places: Tensor  # int32 [kv head, 2]. Each has which of those pages, and which head of `KV.data` is its K in page 0.
    pages: int


@dataclass(frozen=True, slots=True)
class KV:
    """Holds one layer's cache. A value beyond LARGEST_KV, or NaN, is stored as 0.

    Attention multiplies by what a block's last owner left before it masks that out, so the products must stay finite.
    """

    data: Tensor  # [K or V, block, kv head, token, dim]
    scales: Tensor | None  # float16 [K or V, block, kv head, token]. Only int8 `data` has them.
    spread: Spread | None = None  # With one, `data` is the whole arena, and its first dimension is (layer, K or V).


@dataclass(frozen=True, slots=True, kw_only=True)
class States:
    """Holds one recurrent layer's memory. A sequence's rows are numbered through the slabs of one page after another.

    Writing a state costs as much as reading it, so a decode writes it only once it is `interval` tokens behind. Besides
    its state, a layer keeps the inputs of recent tokens, each at its position modulo `recent`: the last CONV_HISTORY
    that the state holds, and all after them, drafts included.

    A delta net's rows are [head, channel of K] and [head, recent, INPUT_ROWS], so heads that share Q and K have a copy
    each. Mamba-2's are [head, channel of x] and [recent, `Mamba.kept_rows`].
    """

    values: Tensor  # float32 [slab, page, row, dim]
    states_at: int  # The state's rows start here. In a delta net, that is a multiple of `dim`.
    inputs_at: int  # The rows of the kept inputs start here.
    recent: int
    interval: int
