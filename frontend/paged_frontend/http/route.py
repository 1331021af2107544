"""Parses and validates the body that the gate has read. Work on a large body is done off the event loop."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, get_type_hints

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from ..threads.cancellation import check_cancelled, in_thread
from .body import read_body
from .errors import ApiError
from .exchange import exchange_of

T = TypeVar("T")
B = TypeVar("B", bound=BaseModel)


class JsonRoute(APIRoute):
    """A route whose endpoint takes the request's JSON as its argument `body`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        model = get_type_hints(self.endpoint).get("body")
        if model is None:
            return handle

        async def handle_validated(request: Request) -> Response:
            body = await over_body(request, lambda: _validated_body(request, model))
            return await handle(_ValidatedRequest(request, body))

        return handle_validated


async def over_body(request: Request, work: Callable[[], T]) -> T:
    """Does work whose cost grows with the request's body, in a thread if that body is large."""
    if exchange_of(request).is_large:
        return await in_thread(work)
    return work()


class _ValidatedRequest(Request):
    """Gives FastAPI an instance of the body's model, which it takes without validating it again."""

    def __init__(self, request: Request, body: BaseModel) -> None:
        super().__init__(request.scope, request.receive)
        self._validated = body

    async def json(self) -> BaseModel:
        return self._validated


def _validated_body(request: Request, model: type[BaseModel]) -> BaseModel:
    exchange = exchange_of(request)
    if exchange.media_type.startswith("multipart/"):
        message = "multipart bodies are not supported: send JSON"
        raise ApiError(400, message, reason="bad_body")
    encoding = request.headers.get("content-encoding", "").lower()
    parsed = read_body(exchange.take_body(), encoding)
    check_cancelled()
    return validated(model, parsed)


def validated(model: type[B], parsed: dict[str, Any]) -> B:
    """Checks a request's JSON against its model, and fails as FastAPI itself would."""
    try:
        return model.model_validate(parsed)
    except ValidationError as errors:
        located = [{**error, "loc": ("body", *error["loc"])} for error in errors.errors(include_url=False)]
        raise RequestValidationError(located, body=parsed) from None
