"""Turns config.json into a `ModelSpec`. Only this folder knows one family from another, and it never loads torch."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..api import SetupError
from ..api.errors import ImagesUnavailable
from ..files.decision_head import find_head
from ..files.json_files import Json, problem_in, read_json
from ..files.processor import read_image_processor
from ..files.quantization import read_quantization
from ..files.task import read_task
from ..spec.model import ModelSpec
from .bert import bert, roberta
from .clef import with_decision_head
from .config import Config
from .deepseek_v3 import deepseek_v3, kimi_k25
from .gemma3 import gemma3, gemma3_text
from .gemma3_vision import Gemma3Processor, gemma3_vision
from .gemma4 import gemma4, gemma4_text, gemma4_unified, gemma4_unified_text
from .gemma4_vision import Gemma4Processor, gemma4_unified_vision, gemma4_vision
from .glm4_moe import glm4_moe
from .glm4_moe_lite import glm4_moe_lite
from .gpt2 import gpt2
from .gpt_oss import gpt_oss
from .granite import granite, granite_moe
from .granite4 import granite4
from .hy3 import hy3
from .idefics3 import Idefics3Processor, idefics3, idefics3_vision
from .laguna import laguna
from .llama import llama
from .mimo_v2 import mimo_v2_flash
from .minimax_m2 import minimax_m2
from .mistral import ministral3, mistral, mistral3
from .mistral4 import mistral4
from .mixtral import mixtral
from .muse_glimmer import muse_glimmer
from .nemotron_h import nemotron_h
from .own_code import check_is_stock
from .phi3 import phi3
from .pixtral import PixtralProcessor, mistral3_vision
from .pooling import with_pooling
from .qwen import qwen2, qwen3
from .qwen3_5 import qwen3_5, qwen3_5_moe, qwen3_5_moe_text, qwen3_5_text
from .qwen3_moe import qwen3_moe
from .qwen3_next import qwen3_next
from .qwen_vision import QwenProcessor, qwen2_5_vl_vision, qwen3_5_vision, qwen3_vl_vision
from .qwen_vl import qwen2_5_vl, qwen3_vl, qwen3_vl_moe
from .unsupported import refuse_if_listed
from .vision import ProcessorConfig, Vision

# The key is `model_type`, as in Transformers. Trainers rename the class, as in FSDPLlamaForCausalLM.
FAMILIES: dict[str, Callable[[Json], ModelSpec]] = {
    "bert": bert,
    "deepseek_v3": deepseek_v3,
    "gemma3": gemma3,
    "gemma3_text": gemma3_text,
    "gemma4": gemma4,
    "gemma4_text": gemma4_text,
    "gemma4_unified": gemma4_unified,
    "gemma4_unified_text": gemma4_unified_text,
    "glm4_moe": glm4_moe,
    "glm4_moe_lite": glm4_moe_lite,
    "gpt2": gpt2,
    "gpt_oss": gpt_oss,
    "granite": granite,
    "granitemoe": granite_moe,
    "granitemoehybrid": granite4,
    "hy_v3": hy3,
    "idefics3": idefics3,
    "kimi_k2": deepseek_v3,
    "kimi_k25": kimi_k25,
    "laguna": laguna,
    "llama": llama,
    "mimo_v2_flash": mimo_v2_flash,
    "minimax_m2": minimax_m2,
    "ministral": mistral,
    "ministral3": ministral3,
    "mistral": mistral,
    "mistral3": mistral3,
    "mistral4": mistral4,
    "mixtral": mixtral,
    "muse_glimmer": muse_glimmer,
    "nemotron_h": nemotron_h,
    "phi3": phi3,
    "qwen2": qwen2,
    "qwen2_5_vl": qwen2_5_vl,
    "qwen3": qwen3,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5_moe_text,
    "qwen3_5_text": qwen3_5_text,
    "qwen3_moe": qwen3_moe,
    "qwen3_next": qwen3_next,
    "qwen3_vl": qwen3_vl,
    "qwen3_vl_moe": qwen3_vl_moe,
    "roberta": roberta,
    "smolvlm": idefics3,
    "xlm-roberta": roberta,
}
# These families read images. Each has the keys of its image processor, and a function of config.json and those keys.
VISION_FAMILIES: dict[str, tuple[type[ProcessorConfig], Callable[[Json, Any], Vision]]] = {
    "gemma3": (Gemma3Processor, gemma3_vision),
    "gemma4": (Gemma4Processor, gemma4_vision),
    "gemma4_unified": (Gemma4Processor, gemma4_unified_vision),
    "idefics3": (Idefics3Processor, idefics3_vision),
    "mistral3": (PixtralProcessor, mistral3_vision),
    "qwen2_5_vl": (QwenProcessor, qwen2_5_vl_vision),
    "qwen3_5": (QwenProcessor, qwen3_5_vision),
    "qwen3_5_moe": (QwenProcessor, qwen3_5_vision),
    "qwen3_vl": (QwenProcessor, qwen3_vl_vision),
    "qwen3_vl_moe": (QwenProcessor, qwen3_vl_vision),
    "smolvlm": (Idefics3Processor, idefics3_vision),
}
# These keys of --mm-processor-kwargs say nothing about images.
OTHER_PROCESSOR_KEYS = "fps", "num_frames", "min_frames", "max_frames", "do_sample_frames", "truncation", "use_fast"
TASKS = "CausalLM", "ConditionalGeneration", "SequenceClassification", "MaskedLM", "PreTraining"
ANOTHER_TASK = re.compile(rf"For(?!({'|'.join(TASKS)})$)[A-Z]")  # in the name of an architecture


class _Identity(Config):
    model_type: str
    architectures: list[str] = []
    text_config: Json = {}


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    config = read_json(path)
    try:
        spec = _family(_Identity.model_validate(config))(config)
        spec = replace(spec, quantization=read_quantization(folder, config))
        if task := read_task(folder):
            check_is_stock(folder, config, task, causal=spec.causal)
            return with_pooling(spec, task, config)
    except ValidationError as errors:
        raise SetupError(f"{path} {problem_in(errors)}") from None
    if not spec.causal:
        raise SetupError(f"{path} is an encoder's, but its architectures name none: save the model again")
    if head := find_head(folder):
        spec = with_decision_head(spec, head)
    with suppress(ImagesUnavailable):  # The model still serves text. Whoever prepares images for it says why not.
        if vision := read_vision(folder):
            spec = replace(spec, tower=vision.tower)
    return spec


def read_vision(folder: Path, overrides: Json | None = None) -> Vision | None:
    """Describes how a model reads images. Returns None if its family does not, or if it has no processor's file.

    `overrides` are the operator's --mm-processor-kwargs. A wrong value among them raises `SetupError`. Whatever is only
    unsupported, there or in the model's files, raises `ImagesUnavailable`.
    """
    path = folder / "config.json"
    config = read_json(path)
    family = VISION_FAMILIES.get(str(config.get("model_type")))
    if family is None:
        return None
    keys, describe = family
    try:
        settings = read_image_processor(folder)
        if settings is None:
            return None
        keys.model_validate(settings)
    except ValidationError as errors:
        raise ImagesUnavailable(f"the image processor in {folder} {problem_in(errors)}") from None
    except SetupError as error:
        raise ImagesUnavailable(str(error)) from None
    processor = _adjusted(keys, settings, overrides or {})
    try:
        vision = describe(config, processor)
        vocab_size = FAMILIES[config["model_type"]](config).vocab_size
    except ValidationError as errors:
        raise ImagesUnavailable(f"{path} {problem_in(errors)}") from None
    if vision.tower.token_id >= vocab_size:
        raise ImagesUnavailable(f"{path} has the image token {vision.tower.token_id}, which is not in the vocabulary")
    return vision


def _adjusted(keys: type[ProcessorConfig], settings: Json, overrides: Json) -> ProcessorConfig:
    if others := [key for key in overrides if key not in (*keys.adjustable, *OTHER_PROCESSOR_KEYS)]:
        supported = ", ".join(keys.adjustable)
        raise ImagesUnavailable(f"--mm-processor-kwargs cannot set {others[0]} for this model; supported: {supported}")
    try:
        return keys.model_validate(keys.overridden(settings, overrides))
    except ValidationError as errors:
        raise SetupError(f"--mm-processor-kwargs {problem_in(errors)}") from None


def _family(model: _Identity) -> Callable[[Json], ModelSpec]:
    refuse_if_listed(model.model_type)
    refuse_if_listed(str(model.text_config.get("model_type")))
    if model.model_type not in FAMILIES:
        raise SetupError(f"model_type {model.model_type!r} is not supported; supported: {', '.join(FAMILIES)}")
    if model.architectures and all(map(ANOTHER_TASK.search, model.architectures)):
        supported = (
            "only models that generate text (ForCausalLM), embed it, or score it (ForSequenceClassification) are"
        )
        raise SetupError(f"{model.architectures[0]} is not supported: {supported}")
    return FAMILIES[model.model_type]
