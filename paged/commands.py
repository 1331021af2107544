"""The server's commands. Their flags are made from the settings classes."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from cyclopts import Parameter

from paged_common.logs import setup_logging
from paged_common.settings import (
    DEFAULT_ENDPOINT,
    SHORT_FLAGS,
    FrontendSettings,
    ServerSettings,
    ServeSettings,
    Settings,
    WorkerSettings,
    check_variable_names,
)

from . import process

S = TypeVar("S", bound=ServerSettings)


def with_flags(kind: type[S]) -> Callable[[Callable[[S], None]], Callable[..., None]]:
    """Only the flags that were typed are passed on, so the rest fall through to the environment and `.env`."""

    def decorate(run: Callable[[S], None]) -> Callable[..., None]:
        def command(model: str | None = None, **flags: Any) -> None:
            process.prepare()
            settings = kind(**flags) if model is None else kind(model=model, **flags)
            setup_logging(settings.log_format)
            check_variable_names()
            run(settings)

        parameters = [
            inspect.Parameter(
                name,
                inspect.Parameter.POSITIONAL_OR_KEYWORD if name == "model" else inspect.Parameter.KEYWORD_ONLY,
                default=field.default,
                annotation=Annotated[field.annotation, Parameter(help=field.description, alias=SHORT_FLAGS.get(name))],
            )
            for name, field in sorted(kind.model_fields.items(), key=lambda item: item[0] != "model")
        ]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        command.__name__ = run.__name__
        return command

    return decorate


@with_flags(ServeSettings)
def serve(settings: ServeSettings) -> None:
    from .supervisor import supervise

    supervise(settings, process.open_port(settings.host, settings.port))


@with_flags(FrontendSettings)
def frontend(settings: FrontendSettings) -> None:
    listener = process.open_port(settings.host, settings.port)
    if settings.api_server_count > 1:
        from .supervisor import supervise

        supervise(settings, listener)
    else:
        from paged_frontend.main import run_frontend

        process.run_and_exit(lambda: run_frontend(settings, listener, on_ready=lambda: None))


@with_flags(WorkerSettings)
def worker(settings: WorkerSettings) -> None:
    from paged_worker.main import run_worker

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
