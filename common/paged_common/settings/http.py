"""The settings of the HTTP side, which `paged frontend` and `paged serve` both have."""

import ipaddress
import re
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator

from paged_inference_engine.api import LOGPROBS_CEILING, MAX_TOP_LOGPROBS, LogprobsMode, SetupError

from ..sources.model_files import model_name
from .base import flag_of
from .model import ServerSettings
from .values import JsonObject, OneOrMoreTexts, Text, Texts, Words, several

_ORIGIN = re.compile(r"\*|[a-z][a-z+.-]*://[a-z0-9_.:\[\]-]+")
_HOST_NAME = re.compile(r"\*|(\*\.)?[a-z0-9_.-]+")

# These hold for a whole frontend process, so one model of several cannot have its own.
SERVER_WIDE = {
    *("models", "host", "port", "root_path", "api_server_count", "client_timeout", "shutdown_timeout"),
    *("api_key", "tenants", "admin_key", "link_secret", "allowed_origins", "allowed_hosts"),
    *("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers"),
    *("disable_fastapi_docs", "log_format", "otlp_traces_endpoint"),
    *("nnodes", "node_rank", "master_addr", "master_port", "headless"),
}


def _model_entries(value: object) -> list[Any]:
    """Reads a list of models. A bare name stands for a model with no settings of its own."""
    return [{"model": entry} if isinstance(entry, str) else entry for entry in several(value)]


class HttpSettings(ServerSettings):
    models: Annotated[list[dict[str, Any]], BeforeValidator(_model_entries)] = []  # Each has its own settings, by name.
    host: str = Field("127.0.0.1", description="Address to listen on. 0.0.0.0 accepts other machines.")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on. 0 takes a free one.")
    served_model_name: Texts = Field([], description="The model's names in the API. Default: MODEL.")
    api_key: OneOrMoreTexts | None = Field(None, repr=False, description="Keys, of which a client must send one.")
    tenants: Text | None = Field(None, description="A YAML file of named clients, with their keys and limits.")
    admin_key: OneOrMoreTexts | None = Field(None, repr=False, description="Keys that may change the server.")
    ssl_certfile: str | None = Field(None, description="Serve HTTPS, with the certificates in this PEM file.")
    ssl_keyfile: str | None = Field(None, description="Their private key, if it is in a file of its own.")
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = Field(0, ge=0, le=2)
    ssl_ciphers: str | None = None
    root_path: str | None = None
    disable_fastapi_docs: bool = False
    allowed_origins: Words = Field(
        [], description="Sites whose pages may call the API (CORS), with commas between, or * for all."
    )
    allowed_hosts: Words = Field(
        [], description="Host names, besides local ones, under which a server with no API key answers, or * for all."
    )
    chat_template: str | None = Field(None, description="A Jinja file, or its text, to use instead of the model's.")
    default_chat_template_kwargs: JsonObject = None
    override_generation_config: JsonObject = None
    seed: int | None = Field(None, description="Seeds the requests that bring no seed, in order of arrival.")
    max_logprobs: int = Field(MAX_TOP_LOGPROBS, ge=0, le=LOGPROBS_CEILING)
    logprobs_mode: LogprobsMode = "raw_logprobs"
    return_tokens_as_token_ids: bool = False
    max_queued_requests: int = Field(
        4096, ge=0, description="With this many requests waiting (not running), new ones get 429."
    )
    max_queued_image_bytes: int = Field(2**30, ge=0)
    resume_timeout: float = Field(120, ge=0, description="Seconds that a request waits for a worker.")
    client_timeout: float = Field(
        30, gt=0, description="Seconds that a client may take to send its request, or leave its reply unread."
    )
    api_server_count: int = Field(1, ge=1, le=64, description="Frontend processes that share the port.")
    otlp_traces_endpoint: str | None = Field(None, description="An OpenTelemetry collector to send traces to.")

    def each_model(self) -> list[Self]:
        """Returns the settings of each model that is served. What a model's entry leaves out comes from these."""
        if not self.models:
            return [self]
        each = [self._of_entry(number, entry) for number, entry in enumerate(self.models, 1)]
        taken: set[str] = set()
        for settings in each:
            names = {*settings.model_names, *(adapter.name for adapter in settings.adapters)}
            if repeated := names & taken:
                remedy = "give each its own served-model-name or lora-modules, under `models:` in --config"
                raise SetupError(f"two of the models or their adapters are named {min(repeated)}: {remedy}")
            taken |= names
        return each

    def _of_entry(self, number: int, entry: dict[str, Any]) -> Self:
        if not entry.get("model"):
            raise SetupError(f"entry {number} of `models` has no `model`")
        try:
            for name in entry:
                if name in SERVER_WIDE:
                    raise SetupError(f"{flag_of(name)} holds for the whole server: give it outside `models`")
                if name not in type(self).model_fields:
                    raise SetupError(f"{name} is not a setting of this command")
            shared = self.model_dump(exclude_unset=True, exclude={"models"})
            return type(self)(_env_file=None, **shared | entry)
        except SetupError as error:
            raise SetupError(f"{entry['model']}: {error}") from None

    @property
    def api_keys(self) -> list[str]:
        """Lists the keys of --api-key."""
        return self.api_key or []

    @property
    def cors_origins(self) -> list[str]:
        """Lists the allowed origins as browsers send them."""
        return [_as_browsers_send_it(origin) for origin in self.allowed_origins]

    @property
    def model_names(self) -> list[str]:
        """Lists the names that the model answers to. Replies and metrics carry the first."""
        names = self.served_model_name or [model_name(self.model)]
        for adapter in self.adapters:
            if adapter.name in names:
                raise SetupError(
                    f"the model and an adapter are both named {adapter.name}: rename one in --lora-modules"
                )
        return names

    @field_validator("allowed_origins")
    @classmethod
    def _are_origins(cls, origins: list[str]) -> list[str]:
        if not all(_ORIGIN.fullmatch(_as_browsers_send_it(origin)) for origin in origins):
            raise ValueError("each must be * or a scheme and host with no path, such as http://localhost:3000")
        return origins

    @field_validator("allowed_hosts")
    @classmethod
    def _are_hosts(cls, hosts: list[str]) -> list[str]:
        return [_plain_host(host) for host in hosts]


def _as_browsers_send_it(origin: str) -> str:
    return origin.lower().rstrip("/")


def _plain_host(host: str) -> str:
    """Returns a name in lower case with no final dot, or an IPv6 address with no brackets."""
    name = host.lower().removesuffix(".")
    if _HOST_NAME.fullmatch(name):
        return name
    try:
        return str(ipaddress.IPv6Address(name.removeprefix("[").removesuffix("]")))
    except ValueError:
        raise ValueError("each must be * or a host with no scheme or port, such as llm.example.com") from None
