"""Describes a model as frozen data, with every weight's name. It needs only config.json, so checks precede a download.

A *part* is usually half a layer: a norm, some products, and their sum with the part's input. Every part's spec has:

- `width`, the number of inputs of its last product;
- `divided`, the counts that tensor parallelism divides among the ranks, by name;
- `working_values`, the number of values that it holds at once for each row;
- `weights_read(rows)`, the number of weights that a step with so many rows reads.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..api import ModelTask
from ..files.quantization import Quantization
from ..files.task import Squash, TokenScorer
from .activation import Activation
from .memory import CONV_HISTORY, INPUT_ROWS, ArraySpec, CacheConfig, Need
from .pooling import PoolingRule
from .rope import RopeSpec
from .weights import ExpertLayout, LinearSpec, NormSpec, Piece, SharedExpert


@dataclass(frozen=True, slots=True)
class EndingSpec:
    """An ending norms a part's output before that is added to its input."""

    norm: NormSpec
    scale: str | None = field(default=None, compare=False)  # This one stored number multiplies the sum.


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionSpec:
    norm: NormSpec
    qkv: LinearSpec
    out: LinearSpec
    heads: int
    kv_heads: int
    dim: int
    scale: float  # It multiplies the scores.
    rope: RopeSpec | None
    window: int = 0  # A row sees so many positions, or all if this is 0.
    q_norm: NormSpec | None = None
    k_norm: NormSpec | None = None
    gated: bool = False  # As stored, each head of Q is followed by as many gates for its result.
    causal: bool = True  # Otherwise each position sees the whole prompt.
    norms_values: bool = False
    sinks: str | None = field(default=None, compare=False)
    borrows: int | None = None  # It has only Q, and reads the KV of this one of `ModelSpec.keepers`.
    ending: EndingSpec | None = None

    @property
    def width(self) -> int:
        return self.out.inputs

    @property
    def divided(self) -> dict[str, int]:
        return {"attention heads": self.heads, "KV heads": self.kv_heads}

    @property
    def working_values(self) -> int:
        # What cuDNN adds for long chunks fits in the MLP's share.
        return self.norm.width + self.qkv.outputs + self.width

    def weights_read(self, rows: float) -> float:
        return self.qkv.size + self.out.size

    def need(self, cache: CacheConfig) -> Need:
        """Declares K and V, and then their scales if they are kept as int8."""
        kv_heads = self.kv_heads // cache.ranks
        arrays = [ArraySpec(shape=(2, kv_heads, self.dim), dtype="int8" if cache.int8_kv else cache.dtype)]
        if cache.int8_kv:
            arrays.append(ArraySpec(shape=(2, kv_heads, 1), dtype="float16"))
        return Need(keeps="window" if self.window else "all", window=self.window, arrays=tuple(arrays))


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaSpec:
    """Describes a gated delta net. `ops.records.Delta` says what it computes."""

    norm: NormSpec
    projection: LinearSpec
    out: LinearSpec
    key_heads: int
    heads: int
    dim: int
    conv: str = field(compare=False)
    log_decay_rates: str = field(compare=False)
    decay_biases: str = field(compare=False)
    head_norm: NormSpec

    @property
    def convolved(self) -> tuple[Piece, ...]:
        """Returns the pieces that pass the convolution, which are Q, K and V."""
        return self.projection.pieces[:3]

    @property
    def width(self) -> int:
        return self.out.inputs

    @property
    def divided(self) -> dict[str, int]:
        return {"delta-net key heads": self.key_heads}

    @property
    def working_values(self) -> int:
        return self.norm.width + 2 * self.projection.outputs + self.width  # A prefill's scratch fits in that too.

    def weights_read(self, rows: float) -> float:
        return self.projection.size + self.out.size

    def need(self, cache: CacheConfig) -> Need:
        """Declares each head's state, and then the inputs of its recent tokens."""
        heads = self.heads // cache.ranks
        states = ArraySpec(shape=(heads * self.dim, self.dim), dtype="float32")
        inputs = ArraySpec(shape=(heads * recent_tokens(cache) * INPUT_ROWS, self.dim), dtype="float32")
        return Need(keeps="state", arrays=(states, inputs))


def recent_tokens(cache: CacheConfig) -> int:
    """Returns how many tokens' inputs a delta net keeps: its convolution's, those that its state lacks, and drafts."""
    return CONV_HISTORY + cache.state_interval - 1 + cache.speculative_tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class MlpSpec:
    norm: NormSpec
    up: LinearSpec
    down: LinearSpec
    activation: Activation
    beside: "BesideSpec | None" = None
    ending: EndingSpec | None = None

    @property
    def width(self) -> int:
        return self.down.inputs

    @property
    def divided(self) -> dict[str, int]:
        return {"MLP units": self.width} | (self.beside.experts.divided if self.beside else {})

    @property
    def working_values(self) -> int:
        return self.norm.width + 4 * self.width + (self.beside.experts.working_values if self.beside else 0)

    def weights_read(self, rows: float) -> float:
        return self.up.size + self.down.size + (self.beside.experts.weights_read(rows) if self.beside else 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertsSpec:
    """Describes a mixture of experts (MoE)."""

    norm: NormSpec
    layouts: tuple[ExpertLayout, ...] = field(compare=False)  # The family may be saved in any of these ways.
    count: int
    chosen: int
    width: int  # This is each expert's.
    renormalize: bool
    scale: float = 1.0  # It multiplies the result.
    shared: SharedExpert | None = None  # Neither `count` nor `chosen` includes it.
    activation: Activation = "swiglu"
    # The router's own norm has these gains, divided by the root of its width.
    router_gains: str | None = field(default=None, compare=False)
    share_scales: str | None = field(default=None, compare=False)

    @property
    def divided(self) -> dict[str, int]:
        return {"units in each expert": self.width}

    @property
    def working_values(self) -> int:
        taken = self.chosen + (1 if self.shared else 0)
        routing = 2 * self.count
        return self.norm.width + taken * (self.width + self.norm.width) + routing

    def weights_read(self, rows: float) -> float:
        """Returns the average for rows that choose evenly."""
        used = self.count * (1 - (1 - self.chosen / self.count) ** rows) + (1 if self.shared else 0)
        return self.norm.width * (self.count + used * 3 * self.width)


@dataclass(frozen=True, slots=True, kw_only=True)
class BesideSpec:
    """These experts read the same input as an MLP. The two results are each normed, and then summed."""

    experts: ExpertsSpec
    mlp_norm: NormSpec
    experts_norm: NormSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerInputSpec:
    """Adds this layer's own embedding of the token, gated by the hidden state. Every rank does all of it."""

    layer: int = field(compare=False)
    gate: LinearSpec
    out: LinearSpec
    ending: EndingSpec

    @property
    def width(self) -> int:
        return self.out.inputs

    @property
    def divided(self) -> dict[str, int]:
        return {}

    @property
    def working_values(self) -> int:
        return 2 * (self.width + self.gate.inputs)

    def weights_read(self, rows: float) -> float:
        return self.gate.size + self.out.size


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerInputsSpec:
    """Makes those embeddings: a table's row, plus a normed product with the token's usual embedding."""

    table: str
    projection: LinearSpec
    norm: NormSpec


# A mixer's result for one position depends on other positions. So it keeps memory, which its `need` declares.
MixerSpec = AttentionSpec | DeltaSpec
PartSpec = MixerSpec | MlpSpec | ExpertsSpec | LayerInputSpec


@dataclass(frozen=True, slots=True, kw_only=True)
class DecisionHeadSpec:
    file: Path
    width: int
    heads: int
    feedforward: int
    option_layers: int
    question_layers: int


@dataclass(frozen=True, slots=True, kw_only=True)
class DenseSpec:
    name: str
    inputs: int
    outputs: int
    bias: bool
    squash: Squash | None = None
    file: Path | None = None  # It has a file of its own if it is not in the checkpoint.


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingSpec:
    """Pooling takes the mean of some positions' normed hidden states, and then applies small products."""

    rule: PoolingRule
    steps: tuple[DenseSpec, ...] = ()
    answers: TokenScorer | None = None  # These rows of the language model's head take the place of `steps`.


class SegmentsSpec(NamedTuple):
    """This embedding says which text of a pair a token is in."""

    name: str
    rows: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    max_positions: int
    dtype: str | None  # The weights are stored in this type.
    quantization: Quantization | None = None
    embedding: str
    embedding_scale: float = 1.0
    position_embedding: str | None = None
    first_position: int = 0  # This row of the position embedding is for position 0.
    segments: SegmentsSpec | None = None
    layer_inputs: LayerInputsSpec | None = None
    layers: tuple[tuple[PartSpec, ...], ...]
    norm: NormSpec
    head: str = "lm_head.weight"
    tied_head: bool
    logit_scale: float = 1.0
    logit_cap: float | None = None  # Each logit becomes this times tanh(logit / this).
    outgrows_float16: bool = False
    decision_head: DecisionHeadSpec | None = None  # It takes the place of `head`.
    pooling: PoolingSpec | None = None  # It takes the place of `head`.
    classifier: tuple[str, ...] = ("score",)  # These are the layers of a ForSequenceClassification head.
    prefixes: tuple[str, ...]  # A checkpoint may put one of these before each name. The longest comes first.
    ignored: tuple[str, ...]  # A tensor may be left unread if its name starts with one of these patterns.

    @property
    def hidden(self) -> int:
        return self.norm.width

    @property
    def parts(self) -> list[PartSpec]:
        return [part for layer in self.layers for part in layer]

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [part for part in self.parts if isinstance(part, AttentionSpec)]

    @property
    def keepers(self) -> list[AttentionSpec]:
        """Returns the parts that keep KV, in order."""
        return [attention for attention in self.attentions if attention.borrows is None]

    @property
    def deltas(self) -> list[DeltaSpec]:
        """Returns the parts that keep a recurrent state, in order."""
        return [part for part in self.parts if isinstance(part, DeltaSpec)]

    @property
    def last_mixer(self) -> int:
        """Returns the index of the last part that mixes rows. After it, only the rows that give an output matter."""
        return max(index for index, part in enumerate(self.parts) if isinstance(part, MixerSpec))

    @property
    def parts_with_distinct_kernels(self) -> list[int]:
        """Returns the indexes of a few parts that between them launch every kernel that the model does.

        The names of weights take no part in the equality of specs, so equal specs launch the same kernels. The parts
        from the last mixer on work on other rows, and may have another precision, so they all count.
        """
        last_mixer = self.last_mixer
        one_of_each = {part: index for index, part in enumerate(self.parts[:last_mixer])}
        return [*one_of_each.values(), *range(last_mixer, len(self.parts))]

    def needs(self, cache: CacheConfig) -> list[Need | None]:
        """Returns what each of `parts` keeps. A decision head adds one more, for every position's last hidden state."""
        needs: list[Need | None] = []
        kept_kv: list[Need] = []
        for part in self.parts:
            if isinstance(part, AttentionSpec) and part.borrows is not None:
                needs.append(kept_kv[part.borrows])
            elif isinstance(part, MixerSpec):
                need = part.need(cache)
                needs.append(need)
                if isinstance(part, AttentionSpec):
                    kept_kv.append(need)
            else:
                needs.append(None)
        if self.decision_head:
            hidden = ArraySpec(shape=(1, 1, self.hidden), dtype=cache.dtype, spare_page=True)
            needs.append(Need(keeps="all", arrays=(hidden,)))
        return needs

    @property
    def causal(self) -> bool:
        return all(attention.causal for attention in self.attentions)

    @property
    def task(self) -> ModelTask:
        if self.decision_head:
            return "decision"
        return "pooling" if self.pooling else "generate"

    @property
    def largest_matrix(self) -> int:
        """Returns a bound on the weights in one product of the layers, apart from the experts'."""
        return int(max(part.weights_read(1) for part in self.parts if not isinstance(part, ExpertsSpec)))

    @property
    def has_experts(self) -> bool:
        return any(isinstance(part, ExpertsSpec) or (isinstance(part, MlpSpec) and part.beside) for part in self.parts)

    def weights_read(self, rows: float = math.inf) -> float:
        """Returns how many of the layers' weights a step with so many rows reads. By default, that is all of them."""
        return sum(part.weights_read(rows) for part in self.parts)
