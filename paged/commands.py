"""The server's commands. cyclopts makes their flags from the settings classes."""

import logging
import os
from typing import Annotated, TypeVar

from cyclopts import App, Parameter

from paged_common.logs import setup_logging
from paged_common.settings import (
    ALL_SETTINGS,
    DEFAULT_ENDPOINT,
    FrontendSettings,
    ServerSettings,
    ServeSettings,
    Settings,
    WorkerSettings,
)
from paged_common.variables import check_names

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
}


def launch(app: App, name: str, arguments: list[str]) -> None:
    """Run one of the commands in `SETTINGS`. Its arguments may have been written for vLLM."""
    line = translate(arguments, SETTINGS[name].model_fields, ALL_SETTINGS)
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
