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
    standby: bool | None = Field(None, description="Keep a second worker warm, to take over if the first dies.")
    node_rank: int = Field(0, ge=0, description="With --nnodes, this machine's number. Node 0 serves the requests.")
    master_addr: str = Field(
        "127.0.0.1", description="With --nnodes, the address at which node 0 listens for the rest."
    )
    master_port: int = Field(29501, ge=1, le=65535, description="The port at that address.")
    headless: bool = Field(False, description="Run only this machine's ranks. Every node but node 0 takes it.")

    @field_validator(*_LEFT_TO_THE_ENGINE, mode="before")
    @classmethod
    def _none_leaves_it_open(cls, value: object) -> object:
        return None if str(value).lower() in ("none", "null") else value

    @model_validator(mode="after")
    def _nodes_fit_together(self) -> Self:
        if self.node_rank >= self.nnodes:
            raise SetupError(f"--node-rank {self.node_rank} must be below --nnodes {self.nnodes}, as it counts from 0")
        if self.headless and not self.node_rank:
            remedy = "for a worker without HTTP, run `paged worker`"
            raise SetupError(f"--headless is only for a --node-rank above 0: {remedy}")
        if self.node_rank and not self.headless:
            raise SetupError(f"only node 0 serves requests: add --headless to --node-rank {self.node_rank}")
        if self.nnodes == 1:
            return self
        if not self.link_secret:
            raise SetupError("--nnodes needs the same --link-secret (PAGED_LINK_SECRET) on every machine")
        if self.master_addr in ("0.0.0.0", "::", "*"):  # The address also chooses the network for the collectives.
            raise SetupError(f"--master-addr cannot be {self.master_addr}: give node 0's address on every machine")
        if self.kv_offloading_size or self.standby:
            flag = "--standby" if self.standby else "--kv-offloading-size"
            raise SetupError(f"{flag} needs all ranks on one machine: leave it out, or --nnodes")
        return self

    @property
    def master(self) -> Endpoint:
        return Endpoint(self.master_addr, self.master_port)

    @property
    def engine_config(self) -> EngineConfig:
        """Holds only what was given, since the engine tells a default from the same value given on purpose."""
        given = self.model_dump(include=set(EngineConfig.model_fields), exclude_unset=True)
        if not self.most_images():
            given["language_model_only"] = True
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

    @model_validator(mode="after")
    def _one_worker_on_nodes(self) -> Self:
        if self.nnodes > 1 and (self.data_parallel_size > 1 or self.models):
            remedy = "run `paged worker` on each set of machines, and name them in `paged frontend --workers`"
            raise SetupError(f"--nnodes runs one worker, so it takes neither --dp nor `models`: {remedy}")
        return self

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
