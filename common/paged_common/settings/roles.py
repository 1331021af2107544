"""The settings of each kind of process: a frontend, a worker, and `paged serve`, which runs both."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from paged_inference_engine.api import EngineConfig, SetupError

from ..link.endpoints import Endpoint
from .base import Settings
from .http import HttpSettings
from .model import ServerSettings

DEFAULT_ENDPOINT = "tcp://127.0.0.1:5555"
DEFAULT_LORA_RANK = 16

_LEFT_TO_THE_ENGINE = [name for name, field in EngineConfig.model_fields.items() if field.default is None]


class FrontendSettings(HttpSettings):
    workers: str = Field(
        DEFAULT_ENDPOINT, description="Worker endpoints, with commas between. A host name stands for all its addresses."
    )

    @property
    def endpoints(self) -> list[Endpoint]:
        return _parse_endpoints(self.workers)

    def each_model(self) -> list[Self]:
        each = super().each_model()
        endpoints = [endpoint for settings in each for endpoint in set(settings.endpoints)]
        if len(set(endpoints)) < len(endpoints):  # A frontend cannot tell two fine-tunes of one model apart.
            raise SetupError("a worker serves one model: give each model its own workers, under `models:` in --config")
        return each

    @field_validator("workers")
    @classmethod
    def _well_formed(cls, workers: str) -> str:
        _parse_endpoints(workers)
        return workers

    @model_validator(mode="after")
    def _private(self) -> Self:
        for endpoint in self.endpoints:
            self._check_private(endpoint)
        return self


class EngineSettings(EngineConfig, ServerSettings):
    model_config = Settings.model_config

    draft: str | None = Field(None, description="A separate draft head: a Hugging Face id, a folder or an S3 prefix.")
    step_timeout: float = Field(60, gt=0, description="Seconds after which a worker that is stuck in a step exits.")
    kv_offloading_size: float | None = Field(
        None,
        ge=0,
        description="GiB of host memory in which each worker also keeps cached KV, which then outlives it. 0 is off.",
    )
    standby: bool = Field(False, description="On a CPU, keep a second worker warm, to take over if the first dies.")

    @field_validator(*_LEFT_TO_THE_ENGINE, mode="before")
    @classmethod
    def _none_leaves_it_open(cls, value: object) -> object:
        return None if str(value).lower() in ("none", "null") else value

    @property
    def engine_config(self) -> EngineConfig:
        """Holds only what was given, since the engine tells a default from the same value given on purpose."""
        given = self.model_dump(include=set(EngineConfig.model_fields), exclude_unset=True)
        if not self.enable_lora:
            given.pop("max_lora_rank", None)
        elif "enable_lora" in self.model_fields_set and not self.lora_modules:  # It can only mean later ones.
            given.setdefault("max_lora_rank", DEFAULT_LORA_RANK)
        return EngineConfig(**given)


class WorkerSettings(EngineSettings):
    bind: str = Field(DEFAULT_ENDPOINT, description="Where frontends connect: tcp://HOST:PORT or ipc://PATH.")

    @field_validator("bind")
    @classmethod
    def _well_formed(cls, bind: str) -> str:
        return str(Endpoint.parse(bind))

    @model_validator(mode="after")
    def _private(self) -> Self:
        self._check_private(Endpoint.parse(self.bind))
        return self


class ServeSettings(EngineSettings, HttpSettings):
    model_config = Settings.model_config

    data_parallel_size: int = Field(
        1, ge=1, le=64, description="Workers to run, each with its own GPUs or its share of the CPU cores."
    )

    def for_frontend(self, workers: list[str]) -> dict[str, Any]:
        """Returns what was given, as a frontend takes it. `workers` has the endpoints of each model's workers."""
        given = self.model_dump(exclude_unset=True)
        if not self.models:
            return given | {"workers": workers[0]}
        entries = []
        for entry, endpoints in zip(self.models, workers, strict=True):
            taken = {name: value for name, value in entry.items() if name in FrontendSettings.model_fields}
            entries.append(taken | {"workers": endpoints})
        return given | {"models": entries}


ALL_SETTINGS = {*ServeSettings.model_fields, *FrontendSettings.model_fields, *WorkerSettings.model_fields}


def _parse_endpoints(text: str) -> list[Endpoint]:
    return [Endpoint.parse(endpoint.strip()) for endpoint in text.strip(", ").split(",")]
