"""Every failure becomes one `ApiError`, which is then written in the shape that the API at that path uses."""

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
from ..telemetry.registry import RefusalReason
from ..tenants.quotas import QuotaExceeded

log = logging.getLogger("paged.http")

PROMPT_TOO_LONG = "context_length_exceeded"  # OpenAI's code for it
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}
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
    """The body of an error. /v1/messages adds `type`, and /v1/systemone adds `detail`."""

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
    reason: RefusalReason | None = None  # for the log, where the code and the status do not tell it

    def as_object(self) -> ErrorObject:
        usual_type = "invalid_request_error" if self.status < 500 else "api_error"
        error_type = _TYPES.get(self.status, usual_type)
        return {"message": self.message, "type": error_type, "param": self.param, "code": self.code}


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case PromptTooLong():
            return ApiError(400, str(error), error.param, PROMPT_TOO_LONG)
        case RequestError():
            return ApiError(400, str(error), error.param)
        case Unavailable():
            headers = {"retry-after": str(error.retry_after)} if error.retry_after else _DO_NOT_RETRY
            return ApiError(error.status, str(error), headers=headers)
        case QuotaExceeded():
            return ApiError(429, str(error), headers={"retry-after": "1"}, reason="tenant_limit")
        case RequestValidationError():
            return _from_violations(list(error.errors()), error.body)
        case ValidationError():  # `Sampling` raises it, once the defaults are in
            first = error.errors()[0]
            cause = _request_error(first)
            return ApiError(400, _message(first), cause.param if cause else str(first["loc"][0]))
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers or {})
    log.error("a request failed", exc_info=error)
    return ApiError(500, "internal error: see the server's log")


def error_response(path: str, error: ApiError) -> JSONResponse:
    status = error.status
    body = ErrorBody(error=error.as_object())
    is_too_long = error.code == PROMPT_TOO_LONG
    if is_too_long and error.param == "prompt":
        body["error"]["param"] = _PROMPT_FIELDS.get(path, "prompt")
    if path.startswith("/v1/messages"):
        body["type"] = "error"
        if status == 413:
            body["error"]["type"] = "request_too_large"
    elif path == "/v1/systemone" and error.violation:
        status = 422
        body["detail"] = [error.violation]
    elif path == "/v1/systemone":
        error_type = "max_tokens_exceeded" if is_too_long else body["error"]["type"]
        body["detail"] = {"error_type": error_type, "message": error.message}
    return JSONResponse(body, status, error.headers)


def _from_violations(errors: list[Any], body: Any) -> ApiError:
    """Words the most telling of pydantic's errors, without echoing the input."""

    def likelihood(error: Any) -> tuple[bool, int, bool]:
        """A union fails in every branch. The one that was meant has a wrong length, got furthest, or has the type."""
        has_wrong_length = error["type"] in ("too_long", "too_short")
        depth = len(_location(error, body))
        has_right_type = not error["type"].endswith("_type")
        return has_wrong_length, depth, has_right_type

    error = max(errors, key=likelihood)
    location = _location(error, body)
    message = _message(error)
    param = ".".join(map(str, location))[:200]
    if cause := _request_error(error):
        return ApiError(400, message, param or cause.param)
    violation = {"loc": ["body", *location], "msg": message, "type": error["type"]}
    return ApiError(400, f"{param}: {message}" if param else message, param or None, violation=violation)


def _request_error(error: Any) -> RequestError | None:
    """Finds what a rule over several fields raised. Pydantic gives that no location, so it names its field itself."""
    cause = error.get("ctx", {}).get("error")
    return cause if isinstance(cause, RequestError) else None


def _message(error: Any) -> str:
    return error["msg"].removeprefix("Value error, ")[:300]


def _location(error: Any, body: Any) -> list[str | int]:
    """Returns pydantic's location within the body, without the names that it gives to the branches of a union."""
    if error["loc"][0] == "query":
        return [error["loc"][1]]
    keys = list(error["loc"][1:])
    missing = [keys.pop()] if keys and error["type"] == "missing" else []
    found = []
    node = body
    for key in keys:
        if _has_child(node, key):
            found.append(key)
            node = node[key]
    return found + missing


def _has_child(node: Any, key: str | int) -> bool:
    if isinstance(node, list):
        return isinstance(key, int) and 0 <= key < len(node)
    return isinstance(node, dict) and key in node
