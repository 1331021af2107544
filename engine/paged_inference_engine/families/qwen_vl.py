"""Describes the text parts of Qwen2.5-VL and Qwen3-VL. M-RoPE is ordinary RoPE for text, so they are Qwen2 and 3."""

from collections.abc import Callable
from dataclasses import replace

from ..files.json_files import Json
from ..spec.model import ExpertsSpec, ModelSpec, PartSpec
from ..spec.weights import StackedExperts
from .multimodal import MultimodalConfig, text_of
from .qwen import qwen2, qwen3
from .qwen3_moe import qwen3_moe

PREFIXES = "model.language_model.", "language_model.", "model."
TOWER_TENSORS = r"visual\."
QWEN2_5_VL_DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80}
QWEN3_VL_DEFAULTS = {"rope_theta": 5e5}
OLD_TYPE = "mrope"  # Qwen2.5-VL's files give this as RoPE's type, which is plain all the same.


def qwen2_5_vl(config: Json) -> ModelSpec:
    return _model(config, qwen2_5_vl_text_keys(config), qwen2)


def qwen3_vl(config: Json) -> ModelSpec:
    return _model(config, qwen3_vl_text_keys(config), qwen3)


def qwen3_vl_moe(config: Json) -> ModelSpec:
    # Only the outer key ties the head. Transformers saves a default of true in the text's keys, which it never reads.
    text_keys = qwen3_vl_text_keys(config) | {"norm_topk_prob": True, "tie_word_embeddings": False}
    model = _model(config, text_keys, qwen3_moe)
    return replace(model, layers=tuple(tuple(map(_as_published, layer)) for layer in model.layers))


def qwen2_5_vl_text_keys(config: Json) -> Json:
    """Returns the text model's keys as Qwen2 has them. The published files do not nest them."""
    nested = config.get("text_config")
    keys = QWEN2_5_VL_DEFAULTS | (nested if isinstance(nested, dict) else config)
    for name in "rope_scaling", "rope_parameters":
        rope = keys.get(name)
        if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) == OLD_TYPE:
            keys[name] = rope | {"rope_type": "default"}
    return keys


def qwen3_vl_text_keys(config: Json) -> Json:
    return QWEN3_VL_DEFAULTS | MultimodalConfig.model_validate(config).text_config


def _model(config: Json, text_keys: Json, family: Callable[[Json], ModelSpec]) -> ModelSpec:
    text = text_of(config | {"text_config": text_keys}, family)
    return replace(text, prefixes=PREFIXES, ignored=(*text.ignored, TOWER_TENSORS))


def _as_published(part: PartSpec) -> PartSpec:
    """Qwen's own files stack the experts with their inputs first, and Transformers 5 saves them the other way."""
    if not isinstance(part, ExpertsSpec):
        return part
    stacked, *others = part.layouts
    assert isinstance(stacked, StackedExperts)
    return replace(part, layouts=(replace(stacked, may_be_transposed=True), *others))
