"""Every setting, declared once. Each is a flag, a `PAGED_*` variable and a `.env` line, in that order of precedence.

A description is the flag's help text. Building any of these classes raises `SetupError` for a bad value.
"""

import json
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from cyclopts import Parameter
from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from paged_inference_engine.api import EngineConfig, SetupError

from ..link.endpoints import Endpoint
from ..sources.adapters import Adapter, parse_adapters
from ..sources.model_files import Variant, model_name
from .variables import PREFIX, is_service_link

DEFAULT_ENDPOINT = "tcp://127.0.0.1:5555"
SECRETS = ("api_key", "link_secret")
RARE = Parameter(show=False)  # in the docs, but not in --help


def _parse_json(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})") from None


JsonObject = Annotated[dict[str, Any] | None, NoDecode, BeforeValidator(_parse_json), RARE]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        extra="ignore",  # a .env may hold other programs' lines; `check_names` catches our own typos
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    link_secret: str | None = Field(
        None, repr=False, description="Encrypts the link and authenticates both ends. Required off loopback."
    )

    def __init__(self, **flags: Any) -> None:
        try:
            super().__init__(**flags)
        except UnicodeDecodeError:
            raise SetupError(".env is not UTF-8 text: save it again as UTF-8") from None
        except ValidationError as errors:
            raise SetupError(bad_value(errors, variable=True)) from None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """In order of precedence. A server that was keyed for vLLM must never come up open."""
        assert isinstance(env_settings, EnvSettingsSource) and isinstance(dotenv_settings, EnvSettingsSource)
        variables = env_settings.env_vars.items()
        env_settings.env_vars = {name: value for name, value in variables if not is_service_link(name, value)}
        vllm_key = env_settings.env_vars.get("vllm_api_key") or dotenv_settings.env_vars.get("vllm_api_key")
        from_vllm = InitSettingsSource(settings_cls, {"api_key": vllm_key} if vllm_key else {})
        return init_settings, env_settings, dotenv_settings, from_vllm

    def _check_private(self, endpoint: Endpoint) -> None:
        if not endpoint.is_local and not self.link_secret:
            remedy = "give the frontend and the worker the same --link-secret (PAGED_LINK_SECRET)"
            raise SetupError(f"{endpoint} is not loopback or ipc, so the link must be encrypted: {remedy}")


class ServerSettings(Settings):
    model: Annotated[str | None, Parameter(parse=False)] = None  # the commands take it as their first argument
    revision: str | None = Field(None, description="A branch, tag or commit of a model on Hugging Face.")
    tokenizer: Annotated[str | None, RARE] = None
    tokenizer_revision: Annotated[str | None, RARE] = None
    hf_overrides: JsonObject = None
    generation_config: Annotated[str, RARE] = "auto"
    runner: Annotated[Literal["auto", "generate", "pooling"], RARE] = "auto"
    convert: Annotated[Literal["auto", "none", "embed", "classify"], RARE] = "auto"
    pooler_config: JsonObject = None
    lora_modules: str | None = Field(None, description="LoRA adapters to serve too, each as NAME=SOURCE.")
    enable_lora: Annotated[bool, RARE] = True
    log_format: Literal["text", "json"] = Field("text", description="json writes one object a line.")
    shutdown_timeout: float = Field(25, ge=0, description="Seconds that open requests get to finish after SIGTERM.")

    @property
    def variant(self) -> Variant:
        task = self.model_dump(include={"runner", "convert", "pooler_config"}, exclude_defaults=True)
        return Variant(
            revision=self.revision,
            tokenizer=self.tokenizer,
            tokenizer_revision=self.tokenizer_revision,
            config_overrides=(self.hf_overrides or {}) | task or None,
            generation_config=None if self.generation_config in ("auto", "vllm") else self.generation_config,
        )

    @property
    def adapters(self) -> list[Adapter]:
        return parse_adapters(several(self.lora_modules)) if self.enable_lora else []

    @field_validator("lora_modules")
    @classmethod
    def _are_adapters(cls, text: str | None) -> str | None:
        parse_adapters(several(text))
        return text

    @field_validator("pooler_config")
    @classmethod
    def _known_keys(cls, config: dict[str, Any] | None) -> dict[str, Any] | None:
        """A key that is null or false, and unknown, asks for nothing."""
        known = ("pooling_type", "seq_pooling_type", "use_activation", "normalize", "activation", "softmax")
        if unknown := [key for key, value in (config or {}).items() if value and key not in known]:
            raise ValueError(f"{unknown[0]} is not supported, only pooling_type and use_activation")
        return config


class HttpSettings(ServerSettings):
    host: str = Field("127.0.0.1", description="Address to listen on. 0.0.0.0 accepts other machines.")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on. 0 takes a free one.")
    served_model_name: str | None = Field(None, description="The model's names in the API. Default: MODEL.")
    api_key: str | None = Field(None, min_length=1, repr=False, description="Keys, of which a client must send one.")
    ssl_certfile: str | None = Field(None, description="Serve HTTPS, with the certificates in this PEM file.")
    ssl_keyfile: str | None = Field(None, description="Their private key, if it is in a file of its own.")
    ssl_ca_certs: Annotated[str | None, RARE] = None
    ssl_cert_reqs: Annotated[int, RARE] = Field(0, ge=0, le=2)
    ssl_ciphers: Annotated[str | None, RARE] = None
    root_path: Annotated[str | None, RARE] = None
    disable_fastapi_docs: Annotated[bool, RARE] = False
    allowed_origins: str | None = Field(
        None, description="Sites whose pages may call the API (CORS), with commas between, or * for all."
    )
    allowed_hosts: Annotated[list[str], NoDecode] = Field(
        [], description="Names, besides the local ones, by which clients may reach a server that has no key, or *."
    )
    chat_template: str | None = Field(None, description="A Jinja file, or its text, to use instead of the model's.")
    default_chat_template_kwargs: JsonObject = None
    override_generation_config: JsonObject = None
    seed: int | None = Field(None, description="Seeds the requests that bring no seed, in order of arrival.")
    max_queued_requests: int = Field(
        4096, ge=0, description="With this many requests waiting (not running), new ones get 429."
    )
    resume_timeout: float = Field(120, ge=0, description="Seconds that a request waits for a worker.")
    client_timeout: float = Field(
        30, gt=0, description="Seconds that a client may take to send its request, or leave its reply unread."
    )
    api_server_count: int = Field(1, ge=1, le=64, description="Frontend processes that share the port.")
    otlp_traces_endpoint: str | None = Field(None, description="An OpenTelemetry collector to send traces to.")

    @property
    def api_keys(self) -> list[str]:
        return several(self.api_key)

    @property
    def cors_origins(self) -> list[str]:
        return self.allowed_origins.split(",") if self.allowed_origins else []

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _host_names(cls, value: str | list[str]) -> list[str]:
        entries = several(value) if isinstance(value, str) else value
        return [host.strip().lower() for entry in entries for host in entry.split(",")]

    @property
    def model_names(self) -> list[str]:
        """Replies and metrics carry the first."""
        names = several(self.served_model_name) or [model_name(self.model)]
        if shared := [adapter.name for adapter in self.adapters if adapter.name in names]:
            raise SetupError(f"the model and an adapter are both named {shared[0]}: rename one in --lora-modules")
        return names

    @field_validator("api_key", "served_model_name")
    @classmethod
    def _none_is_empty(cls, text: str | None) -> str | None:
        values = several(text)
        if text and not (values and all(value and isinstance(value, str) for value in values)):
            raise ValueError("a list needs one or more strings, none of them empty")
        return text

    @field_validator("allowed_origins")
    @classmethod
    def _as_browsers_send_them(cls, text: str | None) -> str | None:
        """Brackets and quotes are dropped, so that vLLM's JSON list works too."""
        listed = re.sub(r"^\[(.*)\]$", r"\1", text or "").lower()
        origins = [origin.rstrip("/") for origin in re.findall(r"[^\s,\"']+", listed)]
        if not all(re.fullmatch(r"\*|[a-z][a-z+.-]*://[a-z0-9_.:\[\]-]+", origin) for origin in origins):
            raise ValueError("each must be * or a scheme and host with no path, such as http://localhost:3000")
        return ",".join(origins) or None


class FrontendSettings(HttpSettings):
    workers: str = Field(
        DEFAULT_ENDPOINT, description="Worker endpoints, with commas between. A host name stands for all its addresses."
    )

    @property
    def endpoints(self) -> list[Endpoint]:
        return _parse_list(self.workers)

    @field_validator("workers")
    @classmethod
    def _well_formed(cls, workers: str) -> str:
        _parse_list(workers)
        return workers

    @model_validator(mode="after")
    def _private(self) -> Self:
        for endpoint in self.endpoints:
            self._check_private(endpoint)
        return self


class EngineSettings(EngineConfig, ServerSettings):
    model_config = Settings.model_config

    tensor_parallel_size: Annotated[int, Parameter(alias="--tp")] = EngineConfig.model_fields["tensor_parallel_size"]  # type: ignore[assignment]
    step_timeout: float = Field(60, gt=0, description="Seconds after which a worker that is stuck in a step exits.")

    @field_validator(
        *(name for name, field in EngineConfig.model_fields.items() if field.default is None), mode="before"
    )
    @classmethod
    def _none_leaves_it_open(cls, value: object) -> object:
        return None if str(value).lower() in ("none", "null") else value

    @property
    def engine_config(self) -> EngineConfig:
        return EngineConfig(**self.model_dump(include=set(EngineConfig.model_fields), exclude_unset=True))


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

    data_parallel_size: Annotated[int, Parameter(alias="--dp")] = Field(
        1, ge=1, le=64, description="Workers to run, each with its own GPUs or its share of the CPU cores."
    )


ALL_SETTINGS = {*ServeSettings.model_fields, *FrontendSettings.model_fields, *WorkerSettings.model_fields}


def _parse_list(endpoints: str) -> list[Endpoint]:
    return [Endpoint.parse(endpoint.strip()) for endpoint in endpoints.strip(", ").split(",")]


def several(text: str | None) -> list[str]:
    """The strings of a JSON list. Any other text is one value, whatever commas or spaces it holds."""
    with suppress(ValueError):
        if isinstance(values := json.loads(text or "[]"), list):
            return values
    return [text] if text else []


def bad_value(errors: ValidationError, variable: bool = False) -> str:
    """The first of them in one line that names the flag and, if it may have come from there, the variable."""
    error = errors.errors()[0]
    name, problem = str(error["loc"][0]), error["msg"].removeprefix("Value error, ")
    flag = f"--{name.replace('_', '-')}" + f" ({PREFIX}{name.upper()})" * variable
    value = "that" if name in SECRETS else repr(error["input"])
    return f"{flag} cannot be {value}: {problem[0].lower()}{problem[1:]}"
