"""The arguments of the operations."""

from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from torch import Tensor

from ..spec.activation import Activation
from ..spec.memory import CONV_HISTORY as CONV_HISTORY
from ..spec.memory import INPUT_ROWS as INPUT_ROWS

Code = Literal["float", "fp8", "int8"]  # what a plain weight is to become
Packed = TypeVar("Packed")  # a weight as one set of operations keeps it: only they look inside

# The leading int32 columns of a slot's row. TEMPERATURE, TOP_P and MIN_P hold float32 bits.
LENGTH, SEED_LOW, SEED_HIGH, TOP_K, TEMPERATURE, TOP_P, MIN_P, STATE_LENGTH, SECOND_TEXT = range(9)
HEADER = 12  # a multiple of 16 bytes
LONGEST_NGRAM = 8
RUN_ROWS = 1024  # of a `CudnnChunk`, which attend to its past in one call
LARGEST_KV = 65504.0  # float16's limit


@dataclass(frozen=True, slots=True, kw_only=True)
class LowRank:
    """What each adapter adds to a product: up @ down @ x. Zeros pad the ranks, and stand for an adapter that has none.

    A product may fuse several matrices, and each has a `down` of its own.
    """

    down: Tensor  # [matrix, adapter, rank, inputs]
    up: Tensor  # [outputs, adapter, rank], with every scale
    matrices: Tensor  # int32 [outputs]: which matrix each is from


@dataclass(frozen=True, slots=True)
class Linear(Generic[Packed]):
    """(x @ weight.T + bias) * scale"""

    weight: Packed  # [outputs, inputs]
    bias: Tensor | None = None
    scale: float = 1.0
    low_rank: LowRank | None = None  # for `Ops.adapted`
    more: tuple[Packed, ...] = ()  # further outputs, where the matrices that it fuses differ in format

    @property
    def weights(self) -> tuple[Packed, ...]:
        return self.weight, *self.more


@dataclass(frozen=True, slots=True)
class Norm:
    gain: Tensor
    bias: Tensor | None  # with one it is LayerNorm, without it RMSNorm
    eps: float
    replaces_input: bool = False  # see `Site.enter`


@dataclass(frozen=True, slots=True)
class Branch:
    """Stands for norm(values), where the norm is an RMSNorm."""

    values: Tensor
    norm: Norm


@dataclass(frozen=True, slots=True, kw_only=True)
class Experts(Generic[Packed]):
    """Gated MLPs. A row goes to the `chosen` that its router scores highest, and each has its share of a softmax."""

    router: Tensor  # [expert, hidden]
    up: Packed  # [expert, gates then what they gate, hidden]
    down: Packed  # [expert, hidden, width]
    chosen: int
    renormalize: bool  # the softmax is over the chosen, not over all
    scale: float = 1.0  # of the result
    shared: bool = False  # every row also takes the last expert, which is no rival: its share is a sigmoid
    activation: Activation = "swiglu"
    router_norm: Norm | None = None  # if the router has its own
    router_bias: Tensor | None = None
    up_bias: Tensor | None = None  # [expert, outputs]
    down_bias: Tensor | None = None
    share_scales: Tensor | None = None  # float32 [expert]


@dataclass(frozen=True, slots=True, eq=False)
class Rotation:
    """RoPE. It turns a head's leading channels, pairing each in their first half with one in their second."""

    table: Tensor  # float32 [position, turned channels]: the cosines, then the sines
    query_scales: Tensor | None = None  # float32 [position]


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    dim: int
    scale: float  # of the scores, before the softmax
    rotation: Rotation | None
    window: int = 0  # positions seen, its own included; 0 is all
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    gated: bool = False  # a gate for each channel of Q follows V, and its sigmoid multiplies the result
    causal: bool = True  # otherwise each chunk is a whole prompt, all of which its rows see, and no KV need be kept
    norms_values: bool = False  # with no gain, and the epsilon of `k_norm`
    sinks: Tensor | None = None  # float32 [head]: one more score in each softmax, which has no value
    borrows: bool = False  # its input is Q alone, and an earlier layer has stored the KV


@dataclass(frozen=True, slots=True, kw_only=True)
class Delta:
    """A gated delta net. An input row is Q, K, V, an output gate like V, then each head's strength, and its decay.

    Q, K and V pass a causal convolution and SiLU, and Q and K get unit length. A head's state is a matrix from keys to
    values. For each token it decays, moves by that strength towards giving V for K, and is then asked for Q.
    """

    key_heads: int  # of Q and K. Each serves consecutive heads
    heads: int
    dim: int
    conv: Tensor  # float32 [CONV_HISTORY + 1, channels of Q K V], the oldest token's first
    decay_rates: Tensor  # float32 [head]: the decay is exp(-rate * softplus(input + bias))
    decay_biases: Tensor
    norm: Norm  # of each head's result, before SiLU of the output gate multiplies it


@dataclass(frozen=True, slots=True, eq=False)
class Spread:
    """Where the heads of a layer with a window lie. Its table lists an entry of `pages` pages for each block."""

    places: Tensor  # int32 [kv head, 2]: which of those, and its K in page 0, counting the heads of `KV.data`
    pages: int


@dataclass(frozen=True, slots=True)
class KV:
    """One layer's cache. A value beyond LARGEST_KV, or NaN, is stored as 0.

    Attention multiplies by what a block's last owner left before it masks that out, so the products must stay finite.
    """

    data: Tensor  # [K or V, block, kv head, token, dim]
    scales: Tensor | None  # float16 [K or V, block, kv head, token], when `data` is int8
    spread: Spread | None = None  # with one, `data` is the whole arena, and its first dimension is (slab, K or V)


@dataclass(frozen=True, slots=True, kw_only=True)
class States:
    """One delta net's memory. A sequence's rows are numbered through the slabs of its first page, then of the next.

    Writing a state costs as much as reading it, so a decode writes it only once it is `interval` tokens behind. Besides
    its state, a head keeps the inputs of recent tokens, each at its position modulo `recent`: the last CONV_HISTORY
    that the state holds, and all after them, drafts included. Heads that share Q and K have a copy each.
    """

    values: Tensor  # float32 [slab, page, row, dim]
    states_at: int  # the first row of [head, channel of K], a multiple of `dim`
    inputs_at: int  # and of [head, recent, INPUT_ROWS]
    recent: int
    interval: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Table:
    """Views of one int32 matrix with a row for each slot, so that all have the same row stride."""

    header: Tensor
    blocks: Tensor
    windows: Tensor  # see `Spread`
    states: Tensor  # the pages of the slot's recurrent state
    tokens: Tensor
    state_interval: int  # see `States`


@dataclass(frozen=True, slots=True)
class DecodeRows:
    """Rows at the growing ends of their slots. Only the device knows how long a slot is, and so their positions."""

    slots: Tensor  # int32, -1 for padding
    ahead: Tensor  # int32: 0 at the slot's newest token, 1 at its first draft, and so on


@dataclass(frozen=True, slots=True, kw_only=True)
class Shared:
    """Prefixes that several rows see whole. Attending to those apart is optional, and changes no result.

    A tile leaves a *part* for each of its rows, numbered tile * `Batch.tile_rows` + row. A run of rows has consecutive
    tiles, which divide its prefix.
    """

    tiles: Tensor  # [tiles, 4]: first row, row count, first position, and the position after the last
    rows: Tensor  # [rows, 3]: the positions that tiles cover for it, its first part, and how many it has


class CudnnChunk(NamedTuple):
    """All or most of a long chunk. cuDNN has few shapes, so what its rows see is cut into two round lengths.

    Every row sees the whole *past*. The *square* has a row and a column for each position from there on. Of its rows,
    those before and after the chunk's own are padding.
    """

    slot: int
    rows: range  # of the batch: RUN_ROWS or more
    start: int  # the first one's position
    past: int
    side: int  # of the square
    place: int  # the square's first row, among those of all the step's squares

    @property
    def lead(self) -> int:
        """The square's rows before the chunk's."""
        return self.start - self.past


@dataclass(frozen=True, slots=True, kw_only=True)
class Cudnn:
    """The rows that a layer without a window may leave to cuDNN. That is optional, and changes no result."""

    chunks: list[CudnnChunk]
    places: Tensor  # [rows]: among the squares' rows, or -1
    other_tiles: int  # so many leading `Batch.tiles` hold all the other rows of chunks
    space: Tensor  # [K or V, position, kv head, dim]: for one sequence's KV, out of its blocks. It stays finite


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Batch:
    """One step's rows: the decodes, then the chunks, then padding. All tensors are int32."""

    blocks: Tensor  # Table.blocks
    window_pages: Tensor  # Table.windows
    state_pages: Tensor  # Table.states
    state_lengths: Tensor  # [slot], strided like them: the positions that a decoding slot's state holds
    lengths: Tensor  # [slot], likewise
    second_texts: Tensor  # [slot], likewise: the position at which a pair's second text starts
    slots: Tensor  # [rows], -1 for padding
    positions: Tensor  # [rows]
    tokens: Tensor  # [rows]
    decodes: Tensor  # the leading `slots`, with -1 where the row is no decode
    tiles: Tensor  # [tiles, 2]: first row and row count of each piece of a chunk; padding has no rows
    tile_rows: int  # the most in one
    chunks: Tensor  # likewise for whole chunks, with the padding last
    outputs: Tensor | None  # the rows that need logits; None is all
    output_tiles: Tensor  # `tiles`, of which those without any such row are replaced by padding
    layer_inputs: Tensor | None = None  # [rows, layer, width], in a model that has them
    shared: Shared | None = None
    cudnn: Cudnn | None = None
    adapters: Tensor | None = None  # [rows], -1 for none. None if no row has one
    output_adapters: Tensor | None = None  # likewise for `outputs`
    independent: bool  # no row reads K or V that another row stores in this step
