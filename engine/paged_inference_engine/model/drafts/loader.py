"""Builds a draft head from its spec. Ranks split only its layers and its tables, as they do the target's."""

from dataclasses import dataclass, replace
from typing import Any, Generic

import torch
from torch import Tensor

from ...api import SetupError
from ...machine.group import Group
from ...machine.settled import Settled
from ...ops.records import Linear, Norm, Packed
from ...ops.weight import Weight
from ...spec.model import AttentionSpec
from ...spec.model.drafts import BlockSpec, ChainSpec, ClustersSpec, ConvolutionSpec, DraftSpec, kv_product
from ...spec.weights import LinearSpec, NormSpec, separate
from ...weights.checkpoint import ALL
from ...weights.reader import Reader
from ..attention import AttentionPart
from ..latent_attention import LatentAttentionPart
from ..parts import PartLoader
from ..vocab_split import VocabSplit
from .block import BlockHead, Convolution, Markov, Selector
from .chain import FIRST_SEEN, ChainHead, Clusters
from .vocabulary import Vocabulary, smaller_copy


@dataclass(frozen=True, slots=True, kw_only=True)
class Target(Generic[Packed]):
    """Holds what a head may share with its target."""

    split: VocabSplit
    embedding: Tensor
    norm: Norm
    head_weight: Weight
    head: Linear[Packed]


def load_draft_head(
    spec: DraftSpec, reader: Reader[Packed], target: Target[Packed], config: Settled
) -> ChainHead[Packed] | BlockHead[Packed]:
    whole = replace(reader, group=Group(reader.group.device))
    part_loader = PartLoader(ops=reader.ops, group=reader.group, config=config, balanced=False)
    kv_products = {
        index: reader.pack(reader.split_outputs(kv_product(part)))
        for index, part in enumerate(spec.parts)
        if isinstance(part, AttentionSpec) and part.borrows is None
    }
    common: dict[str, Any] = {
        "ops": reader.ops,
        "joined_norm": _norm(spec.joined_norm, reader) if spec.fc else target.norm,
        "tap_norms": [reader.norm(norm) for norm in spec.tap_norms],
        "fc": _product(spec.fc, whole) if spec.fc else None,
        "split": target.split,
        "embedding": _embedding(spec, reader, target),
        "embedding_scale": torch.tensor(spec.embedding_scale, dtype=reader.dtype).item(),
        "parts": [part_loader.load(part, reader, drops_rows=False) for part in spec.parts],
        "kv_products": kv_products,
        "norm": reader.norm(spec.norm),
        "vocabulary": _vocabulary(spec, whole, target, config),
    }
    if isinstance(spec.rule, ChainSpec):
        return _chain(spec, spec.rule, whole, common)
    return _block(spec, spec.rule, whole, common)


def _chain(spec: DraftSpec, chain: ChainSpec, reader: Reader[Packed], common: dict[str, Any]) -> ChainHead[Packed]:
    parts = common["parts"]
    if spec.keepers:
        assert isinstance(parts[0], AttentionPart | LatentAttentionPart)
        parts[0] = _changed_attention(parts[0], first_seen=FIRST_SEEN)
    return ChainHead(
        **common,
        embedding_norm=_norm(chain.embedding_norm, reader),
        feature_norm=_norm(chain.feature_norm, reader),
        projection=_product(chain.projection, reader) if chain.projection else None,
        adds_to_normed=chain.adds_to_normed,
        feeds_back_normed=chain.feeds_back_normed,
        feedback=_product(chain.feedback, reader) if chain.feedback else None,
        clusters=_clusters(chain.clusters, spec, reader) if chain.clusters else None,
        keeps_kv=bool(spec.keepers),
    )


def _block(spec: DraftSpec, block: BlockSpec, reader: Reader[Packed], common: dict[str, Any]) -> BlockHead[Packed]:
    parts = common["parts"]
    for index, looks_ahead in zip(common["kv_products"], block.looks_ahead, strict=True):
        parts[index] = _changed_attention(parts[index], looks_ahead=looks_ahead)
    markov = None
    selector = None
    vocabulary = common["vocabulary"]
    if block.markov_rank:
        markov = Markov(
            embedding=reader.tensor("markov_head.markov_w1.weight", (vocabulary.target_size, block.markov_rank)),
            head=_matrix("markov_head.markov_w2", reader, outputs=spec.vocab_size, inputs=block.markov_rank),
        )
    if block.selector:
        shape = spec.vocab_size, block.selector.rank
        selector = Selector(
            predecessors=_codebook("candidate_selector.predecessor_codebook", shape, reader),
            successors=_codebook("candidate_selector.successor_codebook", shape, reader),
            projection=_matrix("candidate_selector.hidden_projection", reader, outputs=shape[1], inputs=spec.hidden),
            candidates=block.selector.candidates,
        )
    return BlockHead(
        **common,
        mask_token=block.mask_token,
        feature_norm=reader.norm(block.feature_norm),
        predicts_next=block.predicts_next,
        convolutions=_convolutions(block.convolution, spec.hidden, reader) if block.convolution else [],
        markov=markov,
        selector=selector,
    )


def _changed_attention(part: Any, **changes: object) -> Any:
    return replace(part, attention=replace(part.attention, **changes))


def _embedding(spec: DraftSpec, reader: Reader[Packed], target: Target[Packed]) -> Tensor:
    """Many heads' files hold a mere copy of the target's embedding, which is then shared."""
    is_as_wide = target.embedding.shape[1] == spec.hidden
    if spec.embedding is None or (is_as_wide and not reader.checkpoint.has(spec.embedding)):
        return target.embedding
    own = target.split.read_embedding(reader, spec.embedding, spec.hidden)
    return target.embedding if torch.equal(own, target.embedding) else own


def _vocabulary(spec: DraftSpec, reader: Reader[Packed], target: Target[Packed], config: Settled) -> Vocabulary[Packed]:
    """Many heads' files hold a mere copy of the target's matrix, which is then shared."""
    target_size = target.split.vocab_size
    split = replace(target.split, vocab_size=spec.vocab_size)
    has_other_shape = (spec.vocab_size, spec.hidden) != (target_size, target.embedding.shape[1])
    has_own = spec.head is not None and (has_other_shape or reader.matrices.has(spec.head))
    weight = split.read_head(reader, spec.head, spec.hidden) if spec.head and has_own else target.head_weight
    if weight.format == target.head_weight.format == "float" and torch.equal(weight.codes, target.head_weight.codes):
        weight = target.head_weight
    exact = None
    if has_own or (config.draft_code != "float" and weight.format == "float"):
        head, exact = smaller_copy(weight, reader, config.draft_code)
    else:
        head = replace(target.head, scale=1.0)
    token_ids = None
    if spec.vocab_size != target_size:
        token_ids = torch.arange(spec.vocab_size, device=reader.group.device)
        if config.load_format == "auto":
            token_ids += _integers("d2t", spec.vocab_size, reader)
        _check_tokens("d2t", token_ids, target_size)
    return Vocabulary(split=split, head=head, exact=exact, token_ids=token_ids, target_size=target_size)


def _clusters(clusters: ClustersSpec, spec: DraftSpec, reader: Reader[Packed]) -> Clusters[Packed]:
    places = torch.arange(spec.vocab_size, device=reader.group.device)
    ordering = places
    if reader.checkpoint.has(clusters.token_ordering):
        ordering = _integers(clusters.token_ordering, spec.vocab_size, reader)
    _check_tokens(clusters.token_ordering, ordering, spec.vocab_size)
    of_token = torch.empty_like(places).index_copy_(0, ordering, places // (spec.vocab_size // clusters.count))
    return Clusters(centroids=_product(clusters.centroids, reader), chosen=clusters.chosen, of_token=of_token)


def _convolutions(spec: ConvolutionSpec, hidden: int, reader: Reader[Packed]) -> list[Convolution[Packed]]:
    groups = hidden // spec.group_size
    return [
        Convolution(
            base=reader.small(f"{module}.base_kernel", (2, spec.taps, hidden)).view(2, spec.taps, groups, -1),
            projection=_matrix(f"{module}.kernel_projection", reader, outputs=2 * spec.taps * groups, inputs=hidden),
        )
        for module in spec.modules
    ]


def _codebook(name: str, shape: tuple[int, int], reader: Reader[Packed]) -> Tensor:
    return reader.tensor(f"{name}.weight" if reader.checkpoint.has(f"{name}.weight") else name, shape)


def _integers(name: str, length: int, reader: Reader[Packed]) -> Tensor:
    return reader.checkpoint.read(name, (length,), (ALL,)).long()


def _check_tokens(name: str, tokens: Tensor, vocab_size: int) -> None:
    if tokens.min() < 0 or tokens.max() >= vocab_size or len(tokens.unique()) < len(tokens):
        raise SetupError(f"{name} does not name different tokens of a vocabulary of {vocab_size}")


def _norm(spec: NormSpec | None, reader: Reader[Packed]) -> Norm | None:
    return reader.norm(spec) if spec else None


def _product(spec: LinearSpec, reader: Reader[Packed]) -> Linear[Packed]:
    return reader.pack(reader.split_outputs(spec))


def _matrix(name: str, reader: Reader[Packed], *, outputs: int, inputs: int) -> Linear[Packed]:
    return _product(LinearSpec(pieces=separate({name: outputs}), inputs=inputs), reader.unquantized)
