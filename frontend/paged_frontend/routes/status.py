"""These routes tell what is served and how it is doing: models, health, version and metrics."""

from datetime import datetime
from typing import Literal

from fastapi import APIRouter, Request, Response
from typing_extensions import TypedDict

from ..http.errors import ApiError, ErrorBody, error_response
from ..http.exchange import exchange_of
from ..http.output import json_response
from ..serving.catalog import Catalog, catalog_of, service_for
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
    input_modalities: list[Literal["text", "image"]]


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]
    has_more: bool
    models: list[dict[str, str]]  # for TypeSafe's SDK


@router.get("/v1/models")
async def models(request: Request) -> Models:
    """Lists each model under each of its names, and then the adapters. A tenant sees those that it may use."""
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
    """Answers 200 while every model has a worker that is loaded, warm and stepping."""
    problem = _problem(catalog_of(request), exchange_of(request).caller.is_authorized)
    if not problem:
        return json_response({"status": "ok"})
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
    catalog = catalog_of(request)
    caller = exchange_of(request).caller
    scrape = Scrape(
        request.app.state.registry,
        [service.pool.metrics for service in catalog.services],
        model_names=catalog.shown_names(caller.is_authorized),
        shows_addresses=caller.is_authorized,
        shows_tenant=caller.may_see,
    )
    if "application/json" in request.headers.get("accept", ""):
        return json_response(scrape.summary())
    return Response(scrape.text(), media_type="text/plain; version=0.0.4")


def _problem(catalog: Catalog, is_authorized: bool) -> str:
    """Says which models are not ready, and why. It is empty if all are."""
    names = catalog.shown_names(is_authorized)
    problems = []
    for service in catalog.services:
        if problem := service.pool.problem():
            if not is_authorized:  # the reasons may name a model's path or a worker's address
                problem = "no worker is ready: send the API key to see why"
            problems.append(f"{names[service.name]}: {problem}" if len(names) > 1 else problem)
    return ". ".join(problems)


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
        "routes": catalog_of(request).abilities(service).paths,
        "input_modalities": ["text", "image"] if service.takes_images else ["text"],
    }
