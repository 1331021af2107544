"""These records describe the layers that read other positions: attention, the delta net and Mamba-2."""

from dataclasses import dataclass

from torch import Tensor

from .products import Norm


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

    That is the *expanded* form. In the *absorbed* form, a query's plain channels are multiplied by `key_up` instead,
    and its result by `value_up`. All heads then attend to the latents themselves, and no key or value is ever made.
    """

    kv_up: Tensor  # [head, plain channel and then value channel, latent]
    plain_dim: int
    latent_norm: Norm
    scale: float  # It multiplies the scores before the softmax.
    rotation: Rotation
    first_seen: int = 0  # No decode sees a position before this one.

    @property
    def heads(self) -> int:
        return len(self.kv_up)

    @property
    def key_up(self) -> Tensor:
        return self.kv_up[:, : self.plain_dim]

    @property
    def value_up(self) -> Tensor:
        return self.kv_up[:, self.plain_dim :]

    @property
    def value_dim(self) -> int:
        return self.kv_up.shape[1] - self.plain_dim

    @property
    def latent_dim(self) -> int:
        return self.kv_up.shape[2]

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
