"""Describes a whole model: its embeddings, its layers of parts, and its head."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ...api import ModelTask
from ...files.quantization import Quantization, Scheme
from ..memory import ArraySpec, CacheConfig, Need
from ..rope import RopeSpec
from ..weights import NormSpec
from .drafts import DraftSpec
from .feedforward import ExpertsSpec, LayerInputSpec, LayerInputsSpec, MlpSpec
from .heads import DecisionHeadSpec, PoolingSpec
from .latent_attention import LatentAttentionSpec
from .mixers import KV_HEADS, AttentionSpec, MixerSpec, RecurrentSpec
from .tower import TowerSpec

PartSpec = MixerSpec | MlpSpec | ExpertsSpec | LayerInputSpec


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
    embedding_eps: float | None = None  # With one, each row of the embedding gets an RMSNorm without gains.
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
    tower: TowerSpec | None = None  # A model that reads images has one. See `Settled.tower_of`.
    classifier: tuple[str, ...] = ("score",)  # These are the layers of a ForSequenceClassification head.
    prefixes: tuple[str, ...]  # A checkpoint may put one of these before each name. The longest comes first.
    ignored: tuple[str, ...]  # A tensor may be left unread if its name starts with one of these patterns.
    mtp: str | None = None  # This one of `ignored` matches the multi-token prediction (MTP) head.
    # No draft changes an answer, so these two take no part in equality.
    mtp_head: DraftSpec | None = field(default=None, compare=False)  # config.json promises it, and it can be run.
    draft: DraftSpec | None = field(default=None, compare=False)  # A start has chosen to load this head.

    @property
    def hidden(self) -> int:
        return self.norm.width

    @property
    def parts(self) -> list[PartSpec]:
        return [part for layer in self.layers for part in layer]

    @property
    def all_parts(self) -> list[PartSpec]:
        """Returns the model's parts, and then those of its draft head."""
        return [*self.parts, *(self.draft.parts if self.draft else ())]

    @property
    def taps(self) -> tuple[int, ...]:
        """Returns how many of `parts` come before each hidden state that the draft head reads."""
        return tuple(sum(map(len, self.layers[:tap])) for tap in self.draft.taps) if self.draft else ()

    @property
    def taps_last_parts(self) -> bool:
        """Tells whether the draft head reads every row after the last mixer, which then cannot drop any."""
        return max(self.taps, default=0) > self.last_mixer

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [part for part in self.parts if isinstance(part, AttentionSpec)]

    @property
    def latent_attentions(self) -> list[LatentAttentionSpec]:
        return [part for part in self.parts if isinstance(part, LatentAttentionSpec)]

    @property
    def ropes(self) -> set[RopeSpec]:
        return {part.rope for part in self.parts if isinstance(part, AttentionSpec | LatentAttentionSpec) and part.rope}

    @property
    def keepers(self) -> list[AttentionSpec]:
        """Returns the parts that keep KV, in order."""
        return [attention for attention in self.attentions if attention.borrows is None]

    @property
    def recurrent_parts(self) -> list[RecurrentSpec]:
        """Returns the parts that keep a recurrent state, in order."""
        return [part for part in self.parts if isinstance(part, RecurrentSpec)]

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
        """Returns what each of `all_parts` keeps. A decision head adds one, for every position's last hidden state."""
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
        if self.draft:
            needs += self.draft.needs(cache, kept_kv)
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
    def mixtures(self) -> list[ExpertsSpec]:
        """Returns every mixture of experts, be it a part or beside an MLP."""
        beside = [part.beside.experts for part in self.parts if isinstance(part, MlpSpec) and part.beside]
        return [part for part in self.parts if isinstance(part, ExpertsSpec)] + beside

    @property
    def has_experts(self) -> bool:
        return bool(self.mixtures)

    def problem_with_ranks(self, ranks: int, *, expert_parallel: bool) -> str | None:
        """Says why so many ranks cannot share the model, or returns None if they can."""
        routed = [mixture.routed_divided(expert_parallel=expert_parallel) for mixture in self.mixtures]
        for divided in *(part.divided for part in self.all_parts), *routed:
            for name, count in divided.items():
                may_copy = name == KV_HEADS
                if count % ranks and not (may_copy and ranks % count == 0):
                    remedy = "choose a number that does" + (", or a multiple of them" if may_copy else "")
                    return f"--tp {ranks} does not divide the model's {count} {name}; {remedy}"
        return None

    def scheme_of(self, *names: str) -> Scheme | None:
        """Returns how config.json says that the matrix with one of these names is quantised, or None if it is plain."""
        if not self.quantization:
            return None
        modules = [name.removesuffix(".weight") for name in names]
        return self.quantization.scheme_of([prefix + module for module in modules for prefix in (*self.prefixes, "")])

    def weights_read(self, rows: float = math.inf) -> float:
        """Returns how many of the layers' weights a step with so many rows reads. By default, that is all of them."""
        return sum(part.weights_read(rows) for part in self.parts)
