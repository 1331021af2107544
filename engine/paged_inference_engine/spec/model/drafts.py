"""Describes a draft head: a few layers that guess the next tokens from the hidden states of the model, its *target*.

A head reads the target at some *taps*. Tap b is the residual stream as it enters layer b, and the tap after the last
layer is before the final norm. The taps of one position are joined into its *feature*.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from ...files.quantization import Quantization
from ..memory import CacheConfig, Need
from ..weights import LinearSpec, NormSpec
from .feedforward import ExpertsSpec, MlpSpec
from .latent_attention import LatentAttentionSpec
from .mixers import AttentionSpec

DraftPartSpec = AttentionSpec | LatentAttentionSpec | MlpSpec | ExpertsSpec
CHAIN_COUNTS = (1, 2, 3, 4)  # Each further draft of a chain is one more pass, and few heads gain by a fifth.


@dataclass(frozen=True, slots=True, kw_only=True)
class ClustersSpec:
    """The vocabulary is divided into equal clusters, and only the tokens of the best few get a logit."""

    count: int
    chosen: int
    centroids: LinearSpec
    token_ordering: str  # This tensor lists the tokens of one cluster after another.


@dataclass(frozen=True, slots=True, kw_only=True)
class ChainSpec:
    """A chain makes one draft in each pass, from a token and the feature of the position before it.

    MTP, EAGLE-3 and Gemma 4's assistant are chains. A pass also guesses its own position's feature, for the next pass.
    """

    embedding_norm: NormSpec | None
    feature_norm: NormSpec | None
    # It narrows the joined embedding and feature. Without it, the first attention reads both, and adds to the feature.
    projection: LinearSpec | None
    adds_to_normed: bool = False  # That attention adds to the feature after its norm.
    feeds_back_normed: bool = True  # The guessed feature is the last part's result after the final norm, or before it.
    feedback: LinearSpec | None = None  # It widens the guess to the target's width.
    clusters: ClustersSpec | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ConvolutionSpec:
    """DFlash2 filters each part's input and output along the block, with taps that depend on that input."""

    modules: tuple[str, ...]  # Each part has one.
    taps: int
    group_size: int  # So many channels share what the input adds to a tap.


@dataclass(frozen=True, slots=True, kw_only=True)
class SelectorSpec:
    """DFlash2 keeps a few candidates for each draft, and scores them by the draft before."""

    rank: int
    candidates: int


@dataclass(frozen=True, slots=True, kw_only=True)
class BlockSpec:
    """A block head makes all its drafts in one pass, over the newest token and a mask token for each draft.

    DFlash, DFlash2 and DSpark are block heads. Every layer's KV of the earlier positions comes from their features.
    """

    mask_token: int
    feature_norm: NormSpec
    looks_ahead: tuple[bool, ...]  # In these layers, a row sees the whole block.
    predicts_next: bool  # A row gives the token after its own, so the block has one row less.
    convolution: ConvolutionSpec | None = None
    selector: SelectorSpec | None = None
    markov_rank: int = 0  # DSpark adds logits that depend on the draft before, through so many channels.


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftSpec:
    method: str  # This is its name in logs and metrics.
    rule: ChainSpec | BlockSpec
    counts: tuple[int, ...]  # The engine chooses among these numbers of drafts, and none.
    most_drafts: int
    is_fixed: bool = False  # The one count was asked for, so every step makes that many.

    taps: tuple[int, ...]
    joined_norm: NormSpec | None = None  # It norms all the taps together.
    tap_norms: tuple[NormSpec, ...] = ()  # These then norm each on its own.
    fc: LinearSpec | None = None  # It makes the feature. Without it, that is the one tap after the target's final norm.

    parts: tuple[DraftPartSpec, ...]
    norm: NormSpec
    vocab_size: int  # If it is smaller than the target's, the tensor `d2t` says which tokens it has.
    # The target's own tables serve where these are None, or the head's files lack them.
    embedding: str | None = None
    head: str | None = None
    embedding_scale: float = 1.0
    outgrows_float16: bool = False

    folder: Path | None = None  # A built-in head has none, since it lies in the target's files and shares their format.
    quantization: Quantization | None = None
    prefixes: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()

    @property
    def hidden(self) -> int:
        return self.norm.width

    @property
    def keepers(self) -> list[AttentionSpec | LatentAttentionSpec]:
        """Returns the parts that keep KV of their own."""
        mixers = [part for part in self.parts if isinstance(part, AttentionSpec | LatentAttentionSpec)]
        return [part for part in mixers if isinstance(part, LatentAttentionSpec) or part.borrows is None]

    @property
    def whole_products(self) -> list[LinearSpec]:
        """Returns the large products outside the layers, which every rank has whole."""
        of_chain = [self.rule.projection, self.rule.feedback] if isinstance(self.rule, ChainSpec) else []
        return [product for product in (self.fc, *of_chain) if product]

    @property
    def norms(self) -> list[NormSpec]:
        """Returns the norms outside the layers."""
        embedding_norm = self.rule.embedding_norm if isinstance(self.rule, ChainSpec) else None
        norms = self.joined_norm, *self.tap_norms, embedding_norm, self.rule.feature_norm, self.norm
        return [norm for norm in norms if norm]

    def chooser_values(self, target_vocab_size: int) -> int:
        """Counts the weights of the tables by which a block's drafts depend on each other."""
        if isinstance(self.rule, ChainSpec):
            return 0
        selector_rank = self.rule.selector.rank if self.rule.selector else 0
        return (self.rule.markov_rank + selector_rank) * (target_vocab_size + self.vocab_size)

    def needs(self, cache: CacheConfig, target_kv: list[Need]) -> list[Need | None]:
        """Returns what each part keeps. A head keeps every position, so that its window never shortens a cache hit."""
        needs: list[Need | None] = []
        for part in self.parts:
            if isinstance(part, AttentionSpec):
                needs.append(replace(part, window=0).need(cache) if part.borrows is None else target_kv[part.borrows])
            else:
                needs.append(part.need(cache) if isinstance(part, LatentAttentionSpec) else None)
        return needs


def kv_product(attention: AttentionSpec) -> LinearSpec:
    """Returns the part of an attention's first product that gives K and V."""
    _, *keys_and_values = attention.qkv.pieces
    return replace(attention.qkv, pieces=tuple(keys_and_values))
