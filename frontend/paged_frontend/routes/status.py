"""What is served and how it is doing: models, health, version and metrics."""

from datetime import datetime
from typing import Literal

from fastapi import APIRouter, Request, Response
from typing_extensions import TypedDict

from ..http.errors import ApiError, ErrorBody
from ..http.output import json_response
from ..serving.service import service_for

router = APIRouter()


class Model(TypedDict):
    """OpenAI's fields, then Anthropic's, then vLLM's, then ours."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int | None
    type: Literal["model"]
    display_name: str
    created_at: datetime
    lifecycle: Literal["active"]
    max_input_tokens: int | None
    parent: str | None  # an adapter's model
    routes: list[str]  # that it answers


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]
    has_more: bool
    models: list[dict[str, str]]  # for TypeSafe's SDK


@router.get("/v1/models")
async def models(request: Request) -> Models:
    """The one model that is served, under each of its names, and then its adapters."""
    service = service_for(request)
    summary = {"name": service.name, "description": "The served model.", "release_date": str(service.started.date())}
    described = [_describe(request, name) for name in (*service.names, *service.adapters)]
    return {"object": "list", "data": described, "has_more": False, "models": [summary]}


@router.get("/v1/models/{id:path}")
async def model(id: str, request: Request) -> Model:
    return _describe(request, id or service_for(request).name)


@router.get("/health", responses={503: {"model": ErrorBody}})
@router.head("/health", include_in_schema=False)
async def health(request: Request) -> dict[str, str]:
    """200 while at least one worker is loaded, warm and stepping."""
    if problem := service_for(request).pool.problem():
        raise ApiError(503, problem, headers={"retry-after": "1"})
    return {"status": "ok"}


@router.get("/live")
@router.head("/live", include_in_schema=False)
async def live() -> dict[str, str]:
    """200 while the frontend runs, whatever the workers do. Point load balancers here."""
    return {"status": "ok"}


@router.get("/version")
async def version(request: Request) -> dict[str, str]:
    """The server's own, not that of the vLLM which it stands in for."""
    return {"version": request.app.version}


@router.get("/metrics", responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request) -> Response:
    """Prometheus text, or a summary with `Accept: application/json`."""
    source = service_for(request).pool.metrics
    if "application/json" in request.headers.get("accept", ""):
        return json_response(source.json())
    return Response(source.text(), media_type="text/plain; version=0.0.4")


def _describe(request: Request, name: str) -> Model:
    service = service_for(request, name)
    return {
        "id": name,
        "object": "model",
        "created": int(service.started.timestamp()),
        "owned_by": "paged",
        "max_model_len": service.limits.max_model_len if service.limits else None,
        "type": "model",
        "display_name": name,
        "created_at": service.started,
        "lifecycle": "active",
        "max_input_tokens": service.limits.context if service.limits else None,
        "parent": service.names[0] if service.adapter else None,
        "routes": request.app.state.offer.paths,
    }
