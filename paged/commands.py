"""The server's commands. cyclopts makes their flags from the settings classes."""

import logging
import os
from pathlib import Path
from typing import Annotated, TypeVar

from cyclopts import App, Parameter, validators

from paged_common.settings import (
    ALL_SETTINGS,
    DEFAULT_ENDPOINT,
    FrontendSettings,
    ServerSettings,
    ServeSettings,
    Settings,
    WorkerSettings,
)
from paged_common.settings.logs import setup_logging
from paged_common.settings.variables import check_names

from . import process
from .from_vllm.line import Line, translate
from .from_vllm.variables import check_vllm_variables

log = logging.getLogger("paged")

S = TypeVar("S", bound=ServerSettings)
Model = Annotated[str | None, Parameter(help="A Hugging Face id, a folder or s3://bucket/prefix.")]
TypedLine = Annotated[Line, Parameter(parse=False)]
FLAGS = Parameter(name="*", allow_repeating=True)  # the last one wins, so a typed flag beats one from --config
SETTINGS: dict[str, type[ServerSettings]] = {
    "serve": ServeSettings,
    "frontend": FrontendSettings,
    "worker": WorkerSettings,
    "run-batch": ServeSettings,
}
BATCH_FLAGS = {"input_file", "output_file", "max_inflight"}  # flags only, with no variables


def launch(app: App, name: str, arguments: list[str]) -> None:
    """Run one of the commands in `SETTINGS`. Its arguments may have been written for vLLM."""
    own = {*SETTINGS[name].model_fields, *(BATCH_FLAGS if name == "run-batch" else ())}
    line = translate(arguments, own, ALL_SETTINGS | BATCH_FLAGS)
    command, bound, left_to_us = app.parse_args([name, *line.arguments], print_error=False, exit_on_error=False)
    more = {"line": line} if "line" in left_to_us else {}  # with --help, the command is the one that prints it
    command(*bound.args, **bound.kwargs, **more)


def serve(model: Model = None, *, flags: Annotated[ServeSettings | None, FLAGS] = None, line: TypedLine) -> None:
    from .supervisor import supervise

    settings = _begin(model, flags or ServeSettings(), line)
    supervise(settings, process.open_port(settings.host, settings.port))


def frontend(model: Model = None, *, flags: Annotated[FrontendSettings | None, FLAGS] = None, line: TypedLine) -> None:
    settings = _begin(model, flags or FrontendSettings(), line)
    listener = process.open_port(settings.host, settings.port)
    if settings.api_server_count > 1:
        from .supervisor import supervise

        supervise(settings, listener)
    else:
        from paged_frontend.main import run_frontend

        process.run_and_exit(lambda: run_frontend(settings, listener, on_ready=lambda: None))


def worker(model: Model = None, *, flags: Annotated[WorkerSettings | None, FLAGS] = None, line: TypedLine) -> None:
    from paged_worker.main import run_worker

    settings = _begin(model, flags or WorkerSettings(), line)
    process.run_and_exit(lambda: run_worker(settings, on_ready=lambda: None))


def run_batch(
    model: Model = None,
    *,
    input_file: Annotated[Path, Parameter(alias="-i")],
    output_file: Annotated[Path, Parameter(alias="-o")],
    max_inflight: Annotated[int | None, Parameter(validator=validators.Number(gt=0))] = None,
    flags: Annotated[ServeSettings | None, FLAGS, Parameter(show=False)] = None,
    line: TypedLine,
) -> None:
    """
    Parameters
    ----------
    input_file
        JSONL: on each line, a custom_id, a url and a body.
    output_file
        Where the answers go. If a run was stopped, the same command carries on from what is there.
    max_inflight
        Most rows in work at once. Default: twice what the workers can run.
    """
    settings = _begin(model, flags or ServeSettings(), line)
    from .batch.run import run_batch

    run_batch(settings, input_file, output_file, max_inflight)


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


def _begin(model: str | None, settings: S, line: Line) -> S:
    """What each of the servers does first. Returns the settings with the model in them."""
    process.prepare()
    setup_logging(settings.log_format)
    check_names(ALL_SETTINGS)
    for notice in *line.notices, *check_vllm_variables():
        log.warning("%s", notice)
    os.environ.update(line.variables)
    return settings if model is None else settings.model_copy(update={"model": model})
