"""Hands a route the body that the gate has parsed. Work on a large body is done off the event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, get_type_hints

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

T = TypeVar("T")


class JsonRoute(APIRoute):
    """For an endpoint whose argument `body` is its JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, model = super().get_route_handler(), get_type_hints(self.endpoint).get("body")

        async def handle_validated(request: Request) -> Response:
            parsed = request.scope.pop("json")
            body = await over_body(request, lambda: _validated(model, parsed))
            return await handle(_Validated(request, body))

        return handle_validated if model else handle


async def over_body(request: Request, work: Callable[[], T]) -> T:
    """Do something whose cost grows with the body."""
    return await asyncio.to_thread(work) if request.scope["is_large"] else work()


class _Validated(Request):
    """FastAPI takes an instance of the model as it is."""

    def __init__(self, request: Request, body: BaseModel) -> None:
        super().__init__(request.scope, request.receive)
        self._validated = body

    async def json(self) -> BaseModel:
        return self._validated


def _validated(model: Any, parsed: dict[str, Any]) -> BaseModel:
    try:
        return model.model_validate(parsed)
    except ValidationError as errors:
        located = [{**error, "loc": ("body", *error["loc"])} for error in errors.errors(include_url=False)]
        raise RequestValidationError(located, body=parsed) from None
