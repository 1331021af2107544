"""Every failure becomes one `ApiError`, which is then spelt as the API at that path expects."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NotRequired

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from typing_extensions import TypedDict

from paged_inference_engine.api import PromptTooLong, RequestError

from ..generations.generation import Unavailable

log = logging.getLogger("paged.http")

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error", 503: "overloaded_error"}
_DO_NOT_RETRY = {"x-should-retry": "false"}  # the SDKs would send a request that crashes workers twice more
_PROMPT_FIELDS = {
    "/v1/chat/completions": "messages",
    "/v1/messages": "messages",
    "/v1/responses": "input",
    "/v1/systemone": "state",
}


class ErrorObject(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(TypedDict):
    """/v1/messages adds `type`, and /v1/systemone adds `detail`."""

    error: ErrorObject
    type: NotRequired[str]
    detail: NotRequired[dict[str, str] | list[dict[str, Any]]]


@dataclass
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    violation: dict[str, Any] | None = None  # where the body broke its schema

    def spelt(self) -> ErrorObject:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case PromptTooLong():
            return ApiError(400, str(error), error.param, "context_length_exceeded")
        case RequestError():
            return ApiError(400, str(error), error.param)
        case Unavailable():
            headers = {"retry-after": str(error.retry_after)} if error.retry_after else _DO_NOT_RETRY
            return ApiError(error.status, str(error), headers=headers)
        case RequestValidationError():
            return _violation(list(error.errors()), error.body)
        case ValidationError():  # of `Sampling`, once the defaults are in
            first = error.errors()[0]
            cause = _request_error(first)
            return ApiError(400, _message(first), cause.param if cause else str(first["loc"][0]))
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers or {})
    log.error("a request failed", exc_info=error)
    return ApiError(500, "internal error: see the server's log")


def error_response(path: str, cause: Exception) -> JSONResponse:
    error = as_api_error(cause)
    status, body = error.status, ErrorBody(error=error.spelt())
    too_long = isinstance(cause, PromptTooLong)
    if too_long and error.param == "prompt":
        body["error"]["param"] = _PROMPT_FIELDS.get(path, "prompt")
    if path.startswith("/v1/messages"):
        body["type"] = "error"
        if status == 413:
            body["error"]["type"] = "request_too_large"
    elif path == "/v1/systemone" and error.violation:
        status, body["detail"] = 422, [error.violation]
    elif path == "/v1/systemone":
        kind = "max_tokens_exceeded" if too_long else body["error"]["type"]
        body["detail"] = {"error_type": kind, "message": error.message}
    return JSONResponse(body, status, error.headers)


def _violation(errors: list[Any], body: Any) -> ApiError:
    """The input is never echoed."""

    def likeness(error: Any) -> tuple[bool, int, bool]:
        """A union fails in every branch. The one meant has a wrong length, or got furthest, or has the type."""
        kind = error["type"]
        return kind in ("too_long", "too_short"), len(_path(error, body)), not kind.endswith("_type")

    error = max(errors, key=likeness)
    path = _path(error, body)
    message = _message(error)
    param = ".".join(map(str, path))[:200]
    if cause := _request_error(error):
        return ApiError(400, message, param or cause.param)
    violation = {"loc": ["body", *path], "msg": message, "type": error["type"]}
    return ApiError(400, f"{param}: {message}" if param else message, param or None, violation=violation)


def _request_error(error: Any) -> RequestError | None:
    """What a rule over several fields raised. Pydantic gives those no location, so it names the field itself."""
    cause = error.get("ctx", {}).get("error")
    return cause if isinstance(cause, RequestError) else None


def _message(error: Any) -> str:
    return error["msg"].removeprefix("Value error, ")[:300]


def _path(error: Any, node: Any) -> list[str | int]:
    """Pydantic's location, without the names that it gives to the branches of a union."""
    path, location = [], error["loc"][1:]
    missing = location[-1:] if error["type"] == "missing" else ()
    for key in location[:-1] if missing else location:
        if key in (node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()):
            path.append(key)
            node = node[key]
    return [*path, *missing]
