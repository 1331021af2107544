"""Reads the config of a LoRA adapter, as PEFT saves it."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..api import SetupError
from .json_files import problem_in, read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# With any key that matches this set, an adapter is more than two small matrices beside an unchanged weight. PEFT names
# the switch of a new variant use_* or *ora_config, so such a variant is refused before we have heard of it.
VARIANT = re.compile(
    r"use_.*|(.*ora|arrow|kasa)_config|lora_bias|alora_invocation_tokens"
    r"|modules_to_save|trainable_token_indices|layer_replication|target_parameters"
)
# These keys only look like such switches. Trainers add them to say how the adapter was trained.
HARMLESS = re.compile(
    r"(use_)?(q|rs|ve)?lora(_?plus)?(_config)?"
    r"|use_.*(cache|checkpoint|reentrant|peft|unsloth|liger|flash|fast|kernel|deepspeed|fsdp|ddp|wandb|tensorboard).*"
    r"|use_.*(\dbit|int8|fp8|bf16|fp16|amp|bnb|quant|cpu|gpu|auth_token|safetensors|template|packing|vllm).*"
)
# PEFT saves a classifier's head under `modules_to_save`, and lists the first three names whichever the model has.
HEAD_MODULES = "classifier", "score", "pre_classifier", "pooler"
Alpha = Annotated[float, Field(ge=0)]


class AdapterConfig(BaseModel):
    """These are the keys that change an adapter's values. The tensors themselves show the ranks and the targets."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    peft_type: Literal["LORA"] = "LORA"
    bias: Literal["none"] = "none"
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True  # The others change the model too.
    lora_alpha: Alpha = 8
    alpha_pattern: dict[re.Pattern[str], Alpha] = {}
    use_rslora: bool = False

    def scale(self, module: str, rank: int) -> float:
        """Returns the factor of B times A. `module` is a whole name, and a pattern need match only its end."""
        divisor = rank**0.5 if self.use_rslora else rank
        for ending, alpha in self.alpha_pattern.items():
            if re.fullmatch(rf"(.*\.)?({ending.pattern})", module):
                return alpha / divisor
        return self.lora_alpha / divisor


def read_adapter_config(folder: Path) -> AdapterConfig:
    path = folder / ADAPTER_CONFIG
    given = {key: value for key, value in read_json(path).items() if value is not None}
    saved_whole = given.get("modules_to_save")
    if isinstance(saved_whole, list):
        given["modules_to_save"] = [module for module in saved_whole if module not in HEAD_MODULES]
    for key, value in given.items():
        if value and VARIANT.fullmatch(key) and not HARMLESS.fullmatch(key):
            remedy = "merge the adapter into its model, and serve that"
            raise SetupError(f"{path} sets {key}, which is not supported: {remedy}")
    try:
        return AdapterConfig.model_validate(given)
    except ValidationError as errors:
        raise SetupError(f"{path} {problem_in(errors)}") from None
