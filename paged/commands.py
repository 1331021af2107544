"""The server's commands. Those that take settings read their own arguments, which may have been written for vLLM."""

import logging
import os
from pathlib import Path
from typing import Annotated, TypeVar

from cyclopts import Parameter
from pydantic import BaseModel, Field, ValidationError

from paged_common.settings import (
    ALL_SETTINGS,
    DEFAULT_ENDPOINT,
    FrontendSettings,
    HttpSettings,
    ServerSettings,
    ServeSettings,
    Settings,
    WorkerSettings,
    bad_value,
)
from paged_common.settings.logs import setup_logging
from paged_common.settings.variables import check_names
from paged_inference_engine.api import SetupError

from . import process
from .from_vllm.line import Line, translate
from .from_vllm.parser import Parser
from .from_vllm.variables import check_vllm_variables

log = logging.getLogger("paged")

S = TypeVar("S", bound=ServerSettings)
Unparsed = Annotated[str, Parameter(allow_leading_hyphen=True)]


class BatchFlags(BaseModel):
    """The flags that only `paged run-batch` has. They are not settings, so they have no variables."""

    input_file: Path = Field(description="JSONL: on each line, a custom_id, a url and a body.")
    output_file: Path = Field(
        description="Where the answers go. If a run was stopped, the same command carries on from what is there."
    )
    max_inflight: int | None = Field(
        None, gt=0, description="Most rows in work at once. Default: twice what the workers can run."
    )


SETTINGS: dict[str, type[ServerSettings]] = {
    "serve": ServeSettings,
    "frontend": FrontendSettings,
    "worker": WorkerSettings,
    "run-batch": ServeSettings,
}


def read_line(command: str, arguments: list[str]) -> Line:
    """Reads the arguments of one of the commands in `SETTINGS`. With `--help`, it prints the help and exits."""
    taken = shown = SETTINGS[command].model_fields
    if command == "run-batch":
        shown = BatchFlags.model_fields
        taken = taken | shown
    known = ServeSettings.model_fields | FrontendSettings.model_fields | WorkerSettings.model_fields
    parser = Parser(command, fields=known | BatchFlags.model_fields, shown=shown)
    return translate(parser.read(arguments), taken)


def parse_settings(command: str, arguments: list[str]) -> ServerSettings:
    """Returns the settings that a command would start with, and starts nothing. Raises `SetupError` for a bad line."""
    line = read_line(command, arguments)
    if command == "run-batch":
        _batch_flags(line)
    return _settings_of(SETTINGS[command], line)


def serve(*arguments: Unparsed) -> None:
    settings = _begin(ServeSettings, read_line("serve", list(arguments)))
    from .supervisor import supervise, supervise_headless

    if settings.headless:
        supervise_headless(settings)
    else:
        supervise(settings, process.open_port(settings.host, settings.port))


def frontend(*arguments: Unparsed) -> None:
    settings = _begin(FrontendSettings, read_line("frontend", list(arguments)))
    listener = process.open_port(settings.host, settings.port)
    if settings.api_server_count > 1:
        from .supervisor import supervise

        supervise(settings, listener)
    else:
        from paged_frontend.main import run_frontend

        process.run_and_exit(lambda: run_frontend(settings, listener, on_ready=lambda: None))


def worker(*arguments: Unparsed) -> None:
    settings = _begin(WorkerSettings, read_line("worker", list(arguments)))
    from .defaults import has_standby, host_kv_bytes

    (segment_bytes,) = host_kv_bytes([settings])
    with_standby = has_standby(settings)
    if settings.headless:
        from .supervisor import supervise_headless

        supervise_headless(settings)
    elif segment_bytes or with_standby or settings.nnodes > 1:  # These need a process that outlives the worker.
        from .supervisor import supervise_worker

        supervise_worker(settings, segment_bytes=segment_bytes, with_standby=with_standby)
    else:
        from paged_worker.main import run_worker

        process.run_and_exit(lambda: run_worker(settings, on_ready=lambda: None))


def run_batch(*arguments: Unparsed) -> None:
    line = read_line("run-batch", list(arguments))
    flags = _batch_flags(line)
    settings = _begin(ServeSettings, line)
    if settings.headless:
        raise SetupError("only node 0 runs a batch: on this machine, run `paged serve --headless`")
    from .batch.run import run_batch

    run_batch(settings, flags.input_file, flags.output_file, flags.max_inflight)


def probe(endpoint: str = DEFAULT_ENDPOINT, *, link_secret: str | None = None) -> None:
    """
    Parameters
    ----------
    endpoint
        The worker's address.
    link_secret
        The worker's secret, if it has one. Default: PAGED_LINK_SECRET.
    """
    from .probe import ask

    welcome = ask(endpoint, link_secret or Settings().link_secret)
    print(f"ready: {welcome.model} on {welcome.info.device}, pid {welcome.pid}")


def _batch_flags(line: Line) -> BatchFlags:
    try:
        return BatchFlags(**line.settings)
    except ValidationError as errors:
        raise SetupError(bad_value(errors)) from None


def _settings_of(kind: type[S], line: Line) -> S:
    settings = kind(**line.settings)
    if isinstance(settings, HttpSettings):
        settings.each_model()  # This reports a bad entry of `models` before anything starts.
    return settings


def _begin(kind: type[S], line: Line) -> S:
    """Does what each of the servers does first, and returns its settings."""
    settings = _settings_of(kind, line)
    process.prepare()
    setup_logging(settings.log_format)
    check_names(ALL_SETTINGS)
    for notice in (*line.notices, *check_vllm_variables()):
        log.warning("%s", notice)
    os.environ.update(line.variables)
    return settings
