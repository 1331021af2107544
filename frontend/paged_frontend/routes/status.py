"""These routes tell what is served and how it is doing: models, health, version and metrics."""

from datetime import datetime
from typing import Literal

from fastapi import APIRouter, Request, Response
from typing_extensions import TypedDict

from ..http.errors import ApiError, ErrorBody, error_response
from ..http.exchange import exchange_of
from ..http.output import json_response
from ..serving.catalog import catalog_of, service_for
from ..serving.service import Service
from ..telemetry.scrape import Scrape

router = APIRouter()


class Model(TypedDict):
    """A model has OpenAI's fields, then Anthropic's, then vLLM's, then ours."""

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
    routes: list[str]  # the paths that it answers


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]
    has_more: bool
    models: list[dict[str, str]]  # for TypeSafe's SDK


@router.get("/v1/models")
async def models(request: Request) -> Models:
    """Lists the model under each of its names, and then its adapters. A tenant sees those that it may use."""
    listed = dict(catalog_of(request).listed_for(exchange_of(request).caller.tenant))
    summaries = [
        {"name": name, "description": "The served model.", "release_date": str(service.started.date())}
        for name, service in listed.items()
        if name == service.names[0]
    ]
    described = [_describe(request, name, service) for name, service in listed.items()]
    return {"object": "list", "data": described, "has_more": False, "models": summaries}


@router.get("/v1/models/{id:path}")
async def model(id: str, request: Request) -> Model:
    service = service_for(request, id)
    return _describe(request, id or service.name, service)


@router.get("/health", response_model=dict[str, str], responses={503: {"model": ErrorBody}})
@router.head("/health", include_in_schema=False)
async def health(request: Request) -> Response:
    """Answers 200 while at least one worker is loaded, warm and stepping."""
    problem = catalog_of(request).services[0].pool.problem()
    if not problem:
        return json_response({"status": "ok"})
    if not exchange_of(request).caller.is_authorized:  # the reasons may name a model's path or a worker's address
        problem = "no worker is ready: send the API key to see why"
    # This 503 is the probe's answer and no refusal, so it is not raised for the gate to log and count.
    return error_response("/health", ApiError(503, problem, headers={"retry-after": "1"}))


@router.get("/live")
@router.head("/live", include_in_schema=False)
async def live() -> dict[str, str]:
    """Answers 200 while the frontend runs, whatever the workers do. Point load balancers here."""
    return {"status": "ok"}


@router.get("/version")
async def version(request: Request) -> dict[str, str]:
    """Gives the server's own version, not that of the vLLM which it stands in for."""
    return {"version": request.app.version}


@router.get("/metrics", responses={200: {"content": {"text/plain": {}}}})
async def metrics(request: Request) -> Response:
    """Gives Prometheus text, or a summary with `Accept: application/json`."""
    service = catalog_of(request).services[0]
    caller = exchange_of(request).caller
    model_name = service.name if caller.is_authorized else service.public_name
    scrape = Scrape(
        service.pool.metrics, model_name=model_name, shows_addresses=caller.is_authorized, shows_tenant=caller.may_see
    )
    if "application/json" in request.headers.get("accept", ""):
        return json_response(scrape.summary())
    return Response(scrape.text(), media_type="text/plain; version=0.0.4")


def _describe(request: Request, name: str, service: Service) -> Model:
    usable_tokens = service.limits.max_model_len if service.limits else None
    return {
        "id": name,
        "object": "model",
        "created": int(service.started.timestamp()),
        "owned_by": "paged",
        "max_model_len": usable_tokens,
        "type": "model",
        "display_name": name,
        "created_at": service.started,
        "lifecycle": "active",
        "max_input_tokens": usable_tokens,
        "parent": service.names[0] if service.adapter else None,
        "routes": request.app.state.offer.paths(has_chat_template=service.prompter is not None),
    }
