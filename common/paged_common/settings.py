"""Every setting, declared once. Each is a flag, a `PAGED_*` variable and a `.env` line, in that order of precedence.

A description is the flag's help text. Building any of these classes raises `SetupError` for a bad value.
"""

import difflib
import logging
import os
import re
from typing import Any, Literal, Self

from dotenv import dotenv_values
from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from paged_inference_engine.api import EngineConfig, SetupError

from .endpoints import Endpoint

log = logging.getLogger("paged.settings")

PREFIX = "PAGED_"
DEFAULT_ENDPOINT = "tcp://127.0.0.1:5555"
SHORT_FLAGS = {"tensor_parallel_size": "--tp", "data_parallel_size": "--dp"}


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        extra="ignore",  # a .env may hold other programs' lines; `check_variable_names` catches our own typos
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

    def _check_private(self, endpoint: Endpoint) -> None:
        if not endpoint.is_local and not self.link_secret:
            remedy = "give the frontend and the worker the same --link-secret (PAGED_LINK_SECRET)"
            raise SetupError(f"{endpoint} is not loopback or ipc, so the link must be encrypted: {remedy}")


class ServerSettings(Settings):
    model: str | None = Field(None, description="A Hugging Face id, a folder or s3://bucket/prefix.")
    log_format: Literal["text", "json"] = Field("text", description="json writes one object a line.")


class HttpSettings(ServerSettings):
    host: str = Field("127.0.0.1", description="Address to listen on. 0.0.0.0 accepts other machines.")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on. 0 takes a free one.")
    served_model_name: str | None = Field(None, description="The model's name in the API. Default: MODEL.")
    api_key: str | None = Field(None, min_length=1, repr=False, description="A key that clients must send.")
    allowed_origins: str | None = Field(
        None, description="Sites whose pages may call the API (CORS), with commas between, or * for all."
    )
    chat_template: str | None = Field(None, description="A Jinja file, or its text, to use instead of the model's.")
    max_queued_requests: int = Field(
        4096, ge=0, description="With this many requests waiting (not running), new ones get 429."
    )
    resume_timeout: float = Field(120, ge=0, description="Seconds that a request waits for a worker.")
    client_timeout: float = Field(
        30, gt=0, description="Seconds that a client may take to send its request, or leave its reply unread."
    )
    shutdown_timeout: float = Field(25, ge=0, description="Seconds that open requests get to finish after SIGTERM.")
    api_server_count: int = Field(1, ge=1, le=64, description="Frontend processes that share the port.")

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

    step_timeout: float = Field(60, gt=0, description="Seconds after which a worker that is stuck in a step exits.")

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

    data_parallel_size: int = Field(
        1, ge=1, le=64, description="Workers to run, each with its own GPUs or its share of the CPU cores."
    )


def _parse_list(endpoints: str) -> list[Endpoint]:
    return [Endpoint.parse(endpoint.strip()) for endpoint in endpoints.strip(", ").split(",")]


def bad_value(errors: ValidationError, variable: bool = False) -> str:
    """The first of them in one line that names the flag and, if it may have come from there, the variable."""
    error = errors.errors()[0]
    name, problem = str(error["loc"][0]), error["msg"].removeprefix("Value error, ")
    flag = f"--{name.replace('_', '-')}" + f" ({PREFIX}{name.upper()})" * variable
    return f"{flag} cannot be {error['input']!r}: {problem[0].lower()}{problem[1:]}"


def check_variable_names() -> None:
    """A near miss is a typo. Anything else only gets a warning: Kubernetes makes such names for its services."""
    known = {*ServeSettings.model_fields, *FrontendSettings.model_fields, *WorkerSettings.model_fields}
    for variable in [*os.environ, *dotenv_values(".env", encoding="utf-8-sig")]:
        name = variable.lower().removeprefix(PREFIX.lower())
        if variable.upper().startswith(PREFIX) and name not in known:
            spelt_out = [long for long, short in SHORT_FLAGS.items() if short == f"--{name}"]
            if near := spelt_out or difflib.get_close_matches(name, known, n=1, cutoff=0.75):
                raise SetupError(f"{variable} is not a setting: did you mean {PREFIX}{near[0].upper()}?")
            log.warning("%s is not a setting, and is ignored", variable)
