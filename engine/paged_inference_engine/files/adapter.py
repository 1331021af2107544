"""A LoRA adapter's folder, as PEFT saves it."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..api import SetupError
from .json_files import problem_in, read_json

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# With any of these set, an adapter is more than two small matrices beside an unchanged weight. PEFT names each new
# variant's key use_* or *_config, so those are refused before we have heard of them.
VARIANT = re.compile(
    r"use_(?!rslora$).*|(?!eva_config$).*_config|modules_to_save|lora_bias|trainable_token_indices|layer_replication"
    r"|alora_invocation_tokens|target_parameters"
)
Alpha = Annotated[float, Field(ge=0)]


class AdapterConfig(BaseModel):
    """Ranks and targets are left out, since the tensors show them."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    peft_type: Literal["LORA"] = "LORA"
    bias: Literal["none"] = "none"
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True  # others also change the model
    lora_alpha: Alpha = 8
    alpha_pattern: dict[re.Pattern[str], Alpha] = {}
    use_rslora: bool = False

    def scale(self, module: str, rank: int) -> float:
        """`module` is a whole name, and a pattern is for its end."""
        own = (alpha for end, alpha in self.alpha_pattern.items() if re.fullmatch(rf"(.*\.)?({end.pattern})", module))
        return next(own, self.lora_alpha) / (rank**0.5 if self.use_rslora else rank)


def read_adapter_config(folder: Path) -> AdapterConfig:
    path = folder / ADAPTER_CONFIG
    given = {key: value for key, value in read_json(path).items() if value is not None}
    remedy = "merge the adapter into its model, and serve that"
    for key, value in given.items():
        if value and VARIANT.fullmatch(key):
            raise SetupError(f"{path} sets {key}, which is not supported: {remedy}")
    try:
        return AdapterConfig.model_validate(given)
    except ValidationError as errors:
        raise SetupError(f"{path} {problem_in(errors)}") from None
