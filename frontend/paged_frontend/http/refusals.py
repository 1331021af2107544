"""The one place where a refusal is logged and counted.

An error's message may quote the request, and so may its path. The log gets neither, only words of our own.
"""

import logging

from ..telemetry.registry import Outcome, RefusalReason, Registry
from ..tenants.tenant import Tenant
from .errors import PROMPT_TOO_LONG, ApiError

log = logging.getLogger("paged.request")

_REASON_BY_CODE: dict[str | None, RefusalReason] = {
    PROMPT_TOO_LONG: "prompt_too_long",
    "admin_required": "not_admin",
    "host_not_allowed": "foreign_host",
    "model_not_found": "unknown_model",
    "unsupported_route": "unsupported_route",
}
_REASON_BY_STATUS: dict[int, RefusalReason] = {
    401: "wrong_key",
    404: "unknown_path",
    405: "wrong_method",
    413: "body_too_large",
    415: "bad_body",
    429: "queue_full",
    500: "server_error",
    503: "unavailable",
}
_OUTCOME_BY_STATUS: dict[int, Outcome] = {429: "rejected", 500: "failed", 503: "unavailable"}


class Refusals:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def report(
        self, error: ApiError, *, request_id: str, route: str | None = None, tenant: Tenant | None = None
    ) -> None:
        """Logs and counts a request that is answered with an error. `route` is the route's pattern, if one matched."""
        reason = _reason_for(error)
        facts = {
            "request_id": request_id,
            "tenant": tenant.name if tenant else None,
            "status": error.status,
            "reason": reason,
            "route": route,
            "field": _top_level_field(error) if reason == "bad_field" else None,
            "rule": error.violation["type"] if error.violation else None,
        }
        self._registry.count_refusal(reason)
        level = logging.WARNING if error.status >= 500 else logging.INFO
        log.log(level, "Request refused", extra={name: value for name, value in facts.items() if value is not None})

    def count_unadmitted(self, error: ApiError, model_name: str) -> None:
        """Counts the outcome of a request that never became a generation, which would have counted its own."""
        self._registry.requests(model_name, _OUTCOME_BY_STATUS.get(error.status, "invalid")).inc()

    def report_dropped(self, reason: RefusalReason) -> None:
        """Logs and counts a connection that is closed with no reply."""
        self._registry.count_refusal(reason)
        log.info("Connection dropped", extra={"reason": reason})


def _reason_for(error: ApiError) -> RefusalReason:
    return error.reason or _REASON_BY_CODE.get(error.code) or _REASON_BY_STATUS.get(error.status, "bad_field")


def _top_level_field(error: ApiError) -> str | None:
    """Keeps only the API's own field, since the rest of a `param` may be made of the client's keys."""
    return error.param.partition(".")[0] if error.param else None
