"""Describes DFlash, and its descendants DFlash2 and DSpark. A few Qwen3 layers draft a whole block in one pass."""

from dataclasses import replace
from typing import Annotated

from pydantic import AliasChoices, Field

from ...api import MAX_DRAFTS
from ...api.errors import DraftUnavailable
from ...files.json_files import Json
from ...spec.model import ModelSpec
from ...spec.model.drafts import BlockSpec, ConvolutionSpec, DraftPartSpec, DraftSpec, SelectorSpec
from ..config import Config, Count, Factor, Size
from ..parts import mlp, rms_norm
from .fitting import UNUSED_TENSORS, DoesNotFit, HeadLayers, check_equal, feature_product, read_layers

BLOCK_COUNTS = (3, 7, 15)  # Each count has graphs of its own. These make spans of 4, 8 and 16 rows.


class DFlashConfig(Config):
    """The authors' own layout has some of these keys inside `dflash_config`."""

    block_size: Annotated[Size, Field(ge=2)]
    mask_token_id: Count
    aux_hidden_state_layer_ids: list[Count] | None = None  # These are taps.
    target_layer_ids: list[Count] | None = None  # These are the layers whose outputs are the taps.
    num_target_layers: Size | None = None
    target_hidden_size: Size | None = None
    draft_vocab_size: Size | None = None
    causal: bool | None = Field(None, validation_alias=AliasChoices("causal", "is_causal"))
    sliding_window_non_causal: bool = False
    sample_from_anchor: bool = False
    input_embedding_scale: Factor = 1.0
    attention_mode: str = "gqa"
    projector_type: str | None = None

    @property
    def taps(self) -> list[int]:
        return self.aux_hidden_state_layer_ids or [layer + 1 for layer in self.target_layer_ids or ()]


class DFlash2Config(DFlashConfig):
    conv_kernel_size: Size = 2
    conv_group_size: Size = 16
    selector_rank: Size = 256
    selector_top_k: Size = 16


class DSparkConfig(DFlashConfig):
    sample_from_anchor: bool = True
    markov_rank: Count = 256
    markov_head_type: str = "vanilla"


def dflash(config: Json, target: ModelSpec) -> DraftSpec:
    return _block_head(DFlashConfig.model_validate(_flat(config)), config, target)


def dflash2(config: Json, target: ModelSpec) -> DraftSpec:
    keys = DFlash2Config.model_validate(_flat(config))
    draft = _block_head(keys, config, target)
    check_equal("vocab_size", draft.vocab_size, target.vocab_size)
    if draft.hidden % keys.conv_group_size:
        raise DoesNotFit(f"its conv_group_size, {keys.conv_group_size}, does not divide its hidden size")
    layers = range(len(draft.keepers))
    modules = tuple(f"layers.{layer}.{part}_conv" for layer in layers for part in ("attention", "mlp"))
    assert isinstance(draft.rule, BlockSpec)
    block = replace(
        draft.rule,
        convolution=ConvolutionSpec(modules=modules, taps=keys.conv_kernel_size, group_size=keys.conv_group_size),
        selector=SelectorSpec(rank=keys.selector_rank, candidates=min(keys.selector_top_k, target.vocab_size)),
    )
    return replace(draft, method="dflash2", rule=block)


def dspark(config: Json, target: ModelSpec) -> DraftSpec:
    keys = DSparkConfig.model_validate(_flat(config))
    if keys.markov_head_type != "vanilla":
        raise DraftUnavailable(f"the head's markov_head_type is {keys.markov_head_type}, and only vanilla is supported")
    draft = _block_head(keys, config, target)
    assert isinstance(draft.rule, BlockSpec)
    block = replace(draft.rule, markov_rank=keys.markov_rank)
    return replace(draft, method="dspark", rule=block, ignored=(*draft.ignored, r"confidence_head\."))


def _flat(config: Json) -> Json:
    inner = config.get("dflash_config")
    return config | (inner if isinstance(inner, dict) else {})


def _block_head(keys: DFlashConfig, config: Json, target: ModelSpec) -> DraftSpec:
    if keys.attention_mode != "gqa":
        raise DraftUnavailable(f"the head's attention_mode is {keys.attention_mode}, and only gqa is supported")
    if keys.projector_type not in (None, "dspark"):
        raise DraftUnavailable(f"the head's projector_type is {keys.projector_type}, and only dspark is supported")
    layers = read_layers(config, target).model_copy(update={"model_type": "qwen3"})  # The layers always have QK-norm.
    if not keys.taps:
        raise DoesNotFit("it lists no target_layer_ids")
    if keys.mask_token_id >= target.vocab_size:
        raise DoesNotFit(f"its mask_token_id, {keys.mask_token_id}, is not in the model's vocabulary")
    check_equal("number of layers", keys.num_target_layers or len(target.layers), len(target.layers))
    parts: list[DraftPartSpec] = []
    for index in range(layers.num_hidden_layers):
        parts += [layers.attention(index, f"layers.{index}"), mlp(layers, f"layers.{index}")]
    block = BlockSpec(
        mask_token=keys.mask_token_id,
        feature_norm=rms_norm(layers, "hidden_norm"),
        looks_ahead=tuple(_looks_ahead(keys, layers, index) for index in range(layers.num_hidden_layers)),
        predicts_next=keys.sample_from_anchor,
    )
    most_drafts = min(MAX_DRAFTS, keys.block_size if keys.sample_from_anchor else keys.block_size - 1)
    return DraftSpec(
        method="dflash",
        rule=block,
        counts=tuple(sorted({min(count, most_drafts) for count in BLOCK_COUNTS})),
        most_drafts=most_drafts,
        taps=tuple(keys.taps),
        fc=feature_product(keys.taps, layers, target, target_width=keys.target_hidden_size),
        parts=tuple(parts),
        norm=rms_norm(layers, "norm"),
        vocab_size=keys.draft_vocab_size or target.vocab_size,
        embedding="embed_tokens.weight",
        head="lm_head.weight",
        embedding_scale=keys.input_embedding_scale,
        outgrows_float16=True,
        ignored=UNUSED_TENSORS,
    )


def _looks_ahead(keys: DFlashConfig, layers: HeadLayers, index: int) -> bool:
    if keys.causal is not None:
        return not keys.causal
    return keys.sliding_window_non_causal or not layers.window(index, by_default=False)
