"""Describes Mistral, Ministral (a window in only some layers), Ministral 3, and the text part of Mistral 3."""

from dataclasses import replace
from typing import Literal

from ..files.json_files import Json
from ..spec.model import ModelSpec, PartSpec
from .config import Config, Count, Size
from .llama_like import Windowed
from .mistral4 import mistral4
from .multimodal import text_of
from .parts import attention, language_model, mlp


class MistralConfig(Windowed):
    num_key_value_heads: Size | None = 8


class Ministral3Config(MistralConfig):
    head_dim: Size = 128
    rms_norm_eps: float = 1e-5
    sliding_window: Count | None = None
    rope_parameters: Json = {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    }


class TextConfig(Config):
    model_type: Literal["mistral", "ministral", "ministral3", "mistral4"] = "mistral"


class Mistral3Config(Config):
    text_config: TextConfig
    tie_word_embeddings: bool = True


def mistral(config: Json) -> ModelSpec:
    return _model(MistralConfig.model_validate(config))


def ministral3(config: Json) -> ModelSpec:
    return _model(Ministral3Config.model_validate(config))


def mistral3(config: Json) -> ModelSpec:
    keys = Mistral3Config.model_validate(config)
    family = {"ministral3": ministral3, "mistral4": mistral4}.get(keys.text_config.model_type, mistral)
    text = text_of(config | {"tie_word_embeddings": keys.tie_word_embeddings}, family)
    return replace(
        text,
        prefixes=("model.language_model.", "language_model.model.", "language_model.", "model."),
        ignored=(*text.ignored, r"vision_tower\.", r"multi_modal_projector\."),
    )


def _model(keys: MistralConfig) -> ModelSpec:
    def layer(index: int, prefix: str) -> tuple[PartSpec, ...]:
        return attention(keys, prefix, window=keys.window(index, by_default=True)), mlp(keys, prefix)

    return language_model(keys, layer)
