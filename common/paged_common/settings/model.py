"""The settings that a frontend and a worker both have. Most of them say which model is served."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from ..sources.adapters import Adapter, parse_adapters
from ..sources.model_files import Variant
from .base import Settings
from .images import ImageSettings
from .values import JsonObject, several

POOLER_KEYS = ("pooling_type", "seq_pooling_type", "use_activation", "normalize", "activation", "softmax")

AdapterEntries = Annotated[list[str | dict[str, Any]], BeforeValidator(several)]


class ServerSettings(ImageSettings, Settings):
    model_config = Settings.model_config

    model: str | None = None  # The commands also take it as their first argument.
    revision: str | None = Field(None, description="A branch, tag or commit of a model on Hugging Face.")
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    hf_overrides: JsonObject = None
    generation_config: str = "auto"
    runner: Literal["auto", "generate", "pooling"] = "auto"
    convert: Literal["auto", "none", "embed", "classify"] = "auto"
    pooler_config: JsonObject = None
    lora_modules: AdapterEntries = Field([], description="LoRA adapters to serve too, each as NAME=SOURCE.")
    enable_lora: bool = True
    language_model_only: bool = False  # A frontend then refuses images. A worker has `EngineConfig`'s own field.
    log_format: Literal["text", "json"] = Field("text", description="json writes one object a line.")
    shutdown_timeout: float = Field(25, ge=0, description="Seconds that open requests get to finish after SIGTERM.")

    @property
    def variant(self) -> Variant:
        task = self.model_dump(include={"runner", "convert", "pooler_config"}, exclude_defaults=True)
        overrides = (self.hf_overrides or {}) | task
        names_a_folder = self.generation_config not in ("auto", "vllm")
        return Variant(
            revision=self.revision,
            tokenizer=self.tokenizer,
            tokenizer_revision=self.tokenizer_revision,
            config_overrides=overrides or None,
            generation_config=self.generation_config if names_a_folder else None,
        )

    @property
    def adapters(self) -> list[Adapter]:
        return parse_adapters(self.lora_modules) if self.enable_lora else []

    @field_validator("lora_modules")
    @classmethod
    def _are_adapters(cls, entries: AdapterEntries) -> AdapterEntries:
        parse_adapters(entries)
        return entries

    @field_validator("pooler_config")
    @classmethod
    def _known_keys(cls, config: dict[str, Any] | None) -> dict[str, Any] | None:
        """An unknown key passes if it is null or false, since it then asks for nothing."""
        for key, value in (config or {}).items():
            if value and key not in POOLER_KEYS:
                raise ValueError(f"{key} is not supported, only pooling_type and use_activation")
        return config
