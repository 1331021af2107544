"""These records are the arguments of the operations."""

from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from torch import Tensor

from ..spec.activation import Activation
from ..spec.memory import CONV_HISTORY as CONV_HISTORY
from ..spec.memory import INPUT_ROWS as INPUT_ROWS

Code = Literal["float", "fp8", "int8"]  # A plain weight is to become one of these.
Packed = TypeVar("Packed")  # This is a weight as one set of operations keeps it. Only they look inside.

# These are the leading int32 columns of a slot's row. TEMPERATURE, TOP_P and MIN_P hold float32 bits.
LENGTH, SEED_LOW, SEED_HIGH, TOP_K, TEMPERATURE, TOP_P, MIN_P, STATE_LENGTH, SECOND_TEXT = range(9)
HEADER = 12  # It is a multiple of 16 bytes.
LONGEST_NGRAM = 8
RUN_ROWS = 1024  # So many rows of a `CudnnChunk` attend to its past in one call.
LARGEST_KV = 65504.0  # This is float16's limit.
LEAST_TOTAL_SHARE = 1e-20  # It is added to the sum that divides routing's shares, since every sigmoid may be 0.


@dataclass(frozen=True, slots=True, kw_only=True)
class LowRank:
    """Each LoRA adapter adds up @ down @ x to a product. Zeros pad the ranks, and stand for an adapter that has none.

    A product may fuse several matrices, and each has a `down` of its own.
    """

    down: Tensor  # [matrix, adapter, rank, inputs]
    up: Tensor  # [outputs, adapter, rank]. Every scale is multiplied into it.
    matrices: Tensor  # int32 [outputs]. Each output is from this matrix.


@dataclass(frozen=True, slots=True)
class Linear(Generic[Packed]):
    """A linear layer computes (x @ weight.T + bias) * scale."""

    weight: Packed  # [outputs, inputs]
    bias: Tensor | None = None
    scale: float = 1.0
    low_rank: LowRank | None = None  # Only `Ops.adapted` reads it.
    more: tuple[Packed, ...] = ()  # These give further outputs, where the matrices that it fuses differ in format.

    @property
    def weights(self) -> tuple[Packed, ...]:
        return self.weight, *self.more


@dataclass(frozen=True, slots=True)
class Norm:
    gain: Tensor
    bias: Tensor | None  # With one it is LayerNorm, and without one it is RMSNorm.
    eps: float
    replaces_input: bool = False  # See `Site.enter`.


@dataclass(frozen=True, slots=True)
class Branch:
    """A branch stands for norm(values), where the norm is an RMSNorm."""

    values: Tensor
    norm: Norm


@dataclass(frozen=True, slots=True, kw_only=True)
class SigmoidRouting:
    """Each expert's score is the sigmoid of its logit. It is chosen by score + bias, but its share is the score alone.

    The experts form `groups` equal runs. A group is as good as the sum of its two best, with their biases, and only the
    experts of the best `chosen_groups` compete.
    """

    bias: Tensor  # float32 [routed expert]
    scale: float = 1.0  # It multiplies the routed experts' shares, but not a shared expert's.
    groups: int = 1
    chosen_groups: int = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Experts(Generic[Packed]):
    """The experts of an MoE are MLPs, which are gated if their activation is.

    A row goes to the `chosen` that its router scores highest, and each has its share of a softmax, or of `sigmoid`.
    """

    router: Tensor  # [expert, hidden]. It may be float32 in a model that is not.
    up: Packed  # [expert, any gates then what they gate, hidden]
    down: Packed  # [expert, hidden, width]
    # Under expert parallelism the stacks and their biases hold only these experts, and a row gets nothing from any
    # other that it chose. There is then no `shared` one.
    owned: range | None = None
    chosen: int
    renormalize: bool  # The shares of the chosen are divided by their sum.
    sigmoid: SigmoidRouting | None = None
    scale: float = 1.0  # It multiplies the result.
    # Every row also takes the last expert, which is no rival. Its share is its logit's sigmoid, or 1 with `sigmoid`.
    shared: bool = False
    activation: Activation = "swiglu"
    router_norm: Norm | None = None  # The router may have a norm of its own.
    router_bias: Tensor | None = None
    up_bias: Tensor | None = None  # [expert, outputs]
    down_bias: Tensor | None = None
    share_scales: Tensor | None = None  # float32 [expert]

    @property
    def held(self) -> range:
        """Returns the experts that the stacks hold, by their rows of the router."""
        return self.owned or range(len(self.router))


@dataclass(frozen=True, slots=True, eq=False)
class Rotation:
    """RoPE rotates a head's leading channels, pairing each in their first half with one in their second."""

    table: Tensor  # float32 [position, rotated channels]. The cosines come first, and then the sines.
    query_scales: Tensor | None = None  # float32 [position]


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    dim: int
    scale: float  # It multiplies the scores before the softmax.
    rotation: Rotation | None
    window: int = 0  # A row sees so many positions, its own included, or all if this is 0.
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    gated: bool = False  # A gate for each channel of Q follows V, and its sigmoid multiplies the result.
    causal: bool = True  # Otherwise each chunk is a whole prompt, all of which its rows see, and no KV need be kept.
    looks_ahead: bool = False  # A row also sees the later positions that `Batch.sees_until` gives it.
    norms_values: bool = False  # That norm has no gain, and the epsilon of `k_norm`.
    sinks: Tensor | None = None  # float32 [head]. A sink is one more score in each softmax, which has no value.
    borrows: bool = False  # Its input is Q alone, and an earlier layer has stored the KV.
    first_seen: int = 0  # No decode sees a position before this one.


@dataclass(frozen=True, slots=True, kw_only=True)
class LatentAttention:
    """In multi-head latent attention (MLA), a position keeps only a normed *latent* and one rotated *shared key*.

    A head's key is `key_up` @ latent, which is its *plain* channels, and then the shared key. Its value is `value_up` @
    latent. Its query has plain channels too, and then rotated ones.

    In the *absorbed* form, a query's plain channels are multiplied by `key_up` instead, and its result by `value_up`.
    All heads then attend to the latents themselves, and no key or value is ever made.
    """

    key_up: Tensor  # [head, plain channel, latent]
    value_up: Tensor  # [head, value channel, latent]
    latent_norm: Norm
    scale: float  # It multiplies the scores before the softmax.
    rotation: Rotation
    first_seen: int = 0  # No decode sees a position before this one.

    @property
    def heads(self) -> int:
        return len(self.key_up)

    @property
    def plain_dim(self) -> int:
        return self.key_up.shape[1]

    @property
    def value_dim(self) -> int:
        return self.value_up.shape[1]

    @property
    def latent_dim(self) -> int:
        return self.key_up.shape[2]

    @property
    def rope_dim(self) -> int:
        return self.rotation.table.shape[1]

    @property
    def kept_dim(self) -> int:
        return self.latent_dim + self.rope_dim


@dataclass(frozen=True, slots=True, kw_only=True)
class Delta:
    """A gated delta net's input row is Q, K, V, an output gate like V, then each head's strength, and its decay.

    Q, K and V pass a causal convolution and SiLU, and Q and K get unit length. A head's state is a matrix from keys to
    values. For each token it decays, moves by that strength towards giving V for K, and is then asked for Q.
    """

    key_heads: int  # Q and K have so many heads, and each serves consecutive heads of V.
    heads: int
    dim: int
    conv: Tensor  # float32 [CONV_HISTORY + 1, channels of Q K V]. The oldest token's taps come first.
    decay_rates: Tensor  # float32 [head]. The decay is exp(-rate * softplus(input + bias)).
    decay_biases: Tensor
    norm: Norm  # It norms each head's result, before SiLU of the output gate multiplies that.


@dataclass(frozen=True, slots=True, kw_only=True)
class Mamba:
    """A Mamba-2 layer's input row is an output gate like x, then x, B and C, then the input of each head's step.

    x, B and C pass a causal convolution and SiLU. A head's state is a matrix S of [head_dim, state_size]. For a token:

        step = softplus(input + bias)
        S = exp(-rate * step) * S + step * outer(x, B)
        y = S @ C + skip gain * x

    y is multiplied by SiLU of the output gate, and then each group of heads is normed on its own.
    """

    heads: int
    head_dim: int
    groups: int  # B and C have `state_size` channels for each of these, which serves consecutive heads.
    state_size: int
    conv: Tensor  # float32 [CONV_HISTORY + 1, channels of x B C]. The oldest token's taps come first.
    conv_bias: Tensor  # float32 [channels of x B C]
    decay_rates: Tensor  # float32 [head]. Checkpoints hold their logarithms, as A_log.
    step_biases: Tensor  # float32 [head]. Checkpoints call them dt_bias.
    skip_gains: Tensor  # float32 [head]. Checkpoints call them D.
    norm: Norm  # It has a gain for each channel of every head.

    @property
    def width(self) -> int:
        """Returns the number of channels of x, which is also that of the output gates and of the result."""
        return self.heads * self.head_dim

    @property
    def conv_width(self) -> int:
        return self.width + 2 * self.groups * self.state_size

    @property
    def kept_width(self) -> int:
        """Returns how many of a token's inputs are kept. They are all but the output gates."""
        return self.conv_width + self.heads

    @property
    def kept_rows(self) -> int:
        """Returns how many rows of `States` those inputs take. Zeros fill the last."""
        return -(-self.kept_width // self.state_size)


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


@dataclass(frozen=True, slots=True, kw_only=True)
class Table:
    """Holds views of one int32 matrix with a row for each slot, so that all have the same row stride."""

    header: Tensor
    page_tables: dict[str, Tensor]  # Each of the model's stores has one, [slot, column], under the name of its kind.
    tokens: Tensor
    state_interval: int  # See `States`.


@dataclass(frozen=True, slots=True)
class DecodeRows:
    """These rows are at the growing ends of their slots. Only the device knows those lengths, and so the positions."""

    slots: Tensor  # int32. Padding has -1.
    ahead: Tensor  # int32. It is 0 at the slot's newest token, 1 at its first draft, and so on.


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftSpans:
    """Says which decodes can read their KV together. Doing so is optional, and changes no result."""

    ahead: Tensor  # int32 [decodes]. It is 0 at a span's first row, 1 at its second, and so on.
    longest: int  # No span has more rows.


@dataclass(frozen=True, slots=True, kw_only=True)
class Shared:
    """Lists prefixes that several rows see whole. Attending to those apart is optional, and changes no result.

    A tile leaves a *part* for each of its rows, numbered tile * `Batch.tile_rows` + row. A run of rows has consecutive
    tiles, which divide its prefix.
    """

    tiles: Tensor  # [tiles, 4]. Each has its first row, row count, first position, and the position after its last.
    rows: Tensor  # [rows, 3]. Each has the positions that tiles cover for it, its first part, and its number of parts.


class CudnnChunk(NamedTuple):
    """This is all or most of a long chunk. cuDNN has few shapes, so what its rows see is cut into two round lengths.

    Every row sees the whole *past*. The *square* has a row and a column for each position from there on. Of its rows,
    those before and after the chunk's own are padding.
    """

    slot: int
    rows: range  # These are RUN_ROWS or more rows of the batch.
    start: int  # This is the first row's position.
    past: int
    side: int  # The square has so many rows and columns.
    place: int  # This is the square's first row, among those of all the step's squares.

    @property
    def lead(self) -> int:
        """Returns how many of the square's rows come before the chunk's."""
        return self.start - self.past


@dataclass(frozen=True, slots=True, kw_only=True)
class Cudnn:
    """Lists the rows that a layer without a window may leave to cuDNN. That is optional, and changes no result."""

    chunks: list[CudnnChunk]
    places: Tensor  # [rows]. Each has its place among the squares' rows, or -1.
    other_tiles: int  # So many leading `Batch.tiles` hold all the other rows of chunks.
    space: Tensor  # [K or V, position, kv head, dim]. One sequence's KV is gathered here. It stays finite.


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ImageRows:
    """Holds the features that take the place of some rows' embeddings."""

    is_image: Tensor  # bool [rows, 1]
    features: Tensor  # [rows, hidden]. The other rows hold whatever an earlier step left.
    deepstack: Tensor  # [rows, level, hidden]. Each level is added after one of the first layers.


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Batch:
    """Describes one step's rows: the decodes, then the chunks, then padding. Its indexes are int32."""

    page_tables: dict[str, Tensor]  # These are `Table.page_tables`.
    state_lengths: Tensor  # [slot], strided like the tables. A decoding slot's state holds so many positions.
    lengths: Tensor  # [slot], strided like the tables
    second_texts: Tensor  # [slot], strided like the tables. A pair's second text starts at this position.
    slots: Tensor  # [rows]. Padding has -1.
    positions: Tensor  # [rows]
    tokens: Tensor  # [rows]
    decodes: Tensor  # These are the leading `slots`, with -1 where the row is no decode.
    tiles: Tensor  # [tiles, 2]. Each piece of a chunk has its first row and row count. Padding has no rows.
    tile_rows: int  # No tile has more rows.
    chunks: Tensor  # This is like `tiles` for whole chunks, with the padding last.
    outputs: Tensor | None  # These rows need logits. None means all.
    output_tiles: Tensor  # This is `tiles`, with padding in place of those that have no output row.
    # float32 [rows]. A step that drops rows sums each one's values here first. A row that overflowed stores zeros as
    # its KV, so no later row's logits would show it, but its sum is not finite.
    row_sums: Tensor | None = None
    layer_inputs: Tensor | None = None  # [rows, layer, width], in a model that has them
    images: ImageRows | None = None  # Only a step with chunks has them, and only in a model with a tower.
    # [rows]. In a layer that looks ahead, a row sees the positions before this one, which lies within its span. A
    # window still counts back from the row's own position. A row that sees nothing ahead has 0.
    sees_until: Tensor | None = None
    rope_shifts: Tensor | None = None  # [rows]. RoPE's table is read at a row's position plus this. Padding has 0.
    draft_spans: DraftSpans | None = None
    shared: Shared | None = None
    cudnn: Cudnn | None = None
    adapters: Tensor | None = None  # [rows], with -1 for none. It is None if no row has one.
    output_adapters: Tensor | None = None  # This is like `adapters`, for `outputs`.
    independent: bool  # No row reads K or V that another row stores in this step.

    @property
    def rope_positions(self) -> Tensor:
        return self.positions if self.rope_shifts is None else self.positions + self.rope_shifts

    @property
    def blocks(self) -> Tensor:
        return self.page_tables["all"]

    @property
    def window_pages(self) -> Tensor:
        """Returns the page table of the layers with a window. See `Spread`."""
        return self.page_tables["window"]

    @property
    def state_pages(self) -> Tensor:
        return self.page_tables["state"]
