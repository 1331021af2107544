"""Describes Gemma 4's assistant. Its few narrow layers keep no KV, and attend to that of the target's last layers."""

from dataclasses import replace

from ...api import MAX_DRAFTS
from ...files.json_files import Json
from ...spec.model import AttentionSpec, MlpSpec, ModelSpec
from ...spec.model.drafts import CHAIN_COUNTS, ChainSpec, ClustersSpec, DraftPartSpec, DraftSpec
from ...spec.weights import LinearSpec, separate
from ..config import Config, Size
from ..gemma4 import gemma4_text
from .fitting import DoesNotFit, check_equal


class AssistantConfig(Config):
    text_config: Json
    backbone_hidden_size: Size = 1536
    tie_word_embeddings: bool = True
    use_ordered_embeddings: bool = False
    num_centroids: Size = 2048
    centroid_intermediate_top_k: Size = 32


def gemma4_assistant(config: Json, target: ModelSpec) -> DraftSpec:
    keys = AssistantConfig.model_validate(config)
    # The layers are first described as if they kept their own KV.
    plain = {"num_kv_shared_layers": 0, "enable_moe_block": False}
    plain |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 1}
    model = gemma4_text(keys.text_config | plain)
    check_equal("hidden size", keys.backbone_hidden_size, target.hidden)
    check_equal("vocab_size", model.vocab_size, target.vocab_size)
    parts: list[DraftPartSpec] = []
    for layer, (attends, feeds) in enumerate(model.layers):
        assert isinstance(attends, AttentionSpec) and isinstance(feeds, MlpSpec)
        parts += [_borrowing(attends, target, layer=layer), feeds]
    chain = ChainSpec(
        embedding_norm=None,
        feature_norm=None,
        projection=LinearSpec(pieces=separate({"pre_projection": model.hidden}), inputs=2 * target.hidden),
        feedback=LinearSpec(pieces=separate({"post_projection": target.hidden}), inputs=model.hidden),
        clusters=_clusters(keys, model) if keys.use_ordered_embeddings else None,
    )
    return DraftSpec(
        method="gemma4_assistant",
        rule=chain,
        counts=CHAIN_COUNTS,
        most_drafts=MAX_DRAFTS,
        taps=(len(target.layers),),
        parts=tuple(parts),
        norm=model.norm,
        vocab_size=model.vocab_size,
        head=model.embedding if keys.tie_word_embeddings else model.head,
        embedding_scale=target.embedding_scale,
        prefixes=("model.",),
        ignored=(*model.ignored, r"embed_tokens\.", r"lm_head\."),
    )


def _borrowing(attends: AttentionSpec, target: ModelSpec, *, layer: int) -> AttentionSpec:
    """Makes a layer read the KV of the target's last layer of its type."""
    alike = [index for index, keeper in enumerate(target.keepers) if bool(keeper.window) == bool(attends.window)]
    if not alike or not target.keepers[alike[-1]].norms_values:
        raise DoesNotFit(f"the model has no layer of Gemma 4 whose KV its layer {layer} could read")
    keeper = target.keepers[alike[-1]]
    check_equal("head size", attends.dim, keeper.dim)
    if attends.heads % keeper.kv_heads:
        raise DoesNotFit(f"the model's {keeper.kv_heads} KV heads do not divide its {attends.heads} heads")
    return replace(
        attends,
        qkv=replace(attends.qkv, pieces=attends.qkv.pieces[:1]),
        kv_heads=keeper.kv_heads,
        k_norm=None,
        norms_values=False,
        borrows=alike[-1],
        # It attends from the position before the newest token, whose window the target may have let go of in part.
        window=max(1, min(attends.window, keeper.window - 1)) if attends.window else 0,
    )


def _clusters(keys: AssistantConfig, model: ModelSpec) -> ClustersSpec:
    if model.vocab_size % keys.num_centroids or keys.centroid_intermediate_top_k > keys.num_centroids:
        raise DoesNotFit(f"its {keys.num_centroids} centroids do not divide the vocabulary, or are too few")
    return ClustersSpec(
        count=keys.num_centroids,
        chosen=keys.centroid_intermediate_top_k,
        centroids=LinearSpec(pieces=separate({"masked_embedding.centroids": keys.num_centroids}), inputs=model.hidden),
        token_ordering="masked_embedding.token_ordering",
    )
