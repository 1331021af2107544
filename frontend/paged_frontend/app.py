"""Builds the HTTP app: the routes that the models answer, the page, and the gate in front of them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import Scope

from paged_common.settings import FrontendSettings
from paged_common.sources.model_files import fetch_model

from .decisions.readout import Readout
from .http.access import AllowedHosts, ApiKeys
from .http.errors import ErrorBody
from .http.gate import FINGERPRINT_HEADER, ID_HEADERS, Gate
from .http.refusals import Refusals
from .routes import adapters, admin, status, tokens, weights
from .routes.offer import offer_of, routers_for
from .serving.catalog import Catalog
from .serving.service import Service
from .telemetry.registry import Registry
from .telemetry.tracing import HTTP_SPANS, Collector
from .tenants.quotas import Quotas

STATIC = Path(__file__).parent / "static"
ASK_EACH_TIME = {"cache-control": "no-cache"}  # or, after an upgrade, a browser would mix the files of two releases
DESCRIPTION = (
    "Unknown fields are ignored, and null means absent. A sampling field that is left out comes from the model's "
    "`generation_config.json` if it is set there, and otherwise from the default shown here."
)


class PageFiles(StaticFiles):
    """Sends each file from memory. One that stayed open for a slow client would take a descriptor kept for links."""

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        if isinstance(response, FileResponse):
            del response.headers["accept-ranges"]
            response = Response(Path(response.path).read_bytes(), headers=response.headers)
        response.headers.update(ASK_EACH_TIME)
        return response


def create_app(settings: FrontendSettings) -> FastAPI:
    keys = ApiKeys(settings)
    models = settings.each_model()
    registry = Registry(has_several_models=len(models) > 1, has_tenants=bool(settings.tenants))
    catalog = _catalog_of(models, registry)
    collector = Collector(settings.otlp_traces_endpoint) if settings.otlp_traces_endpoint else None

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        following = asyncio.create_task(keys.follow_tenants())
        async with catalog.running():
            yield
        following.cancel()
        if collector:
            collector.close()

    app = FastAPI(
        title="paged-serving",
        version=version("paged-serving"),
        description=DESCRIPTION,
        lifespan=lifespan,
        root_path=(settings.root_path or "").rstrip("/"),
        openapi_url=None if settings.disable_fastapi_docs else "/openapi.json",
        telemetry=HTTP_SPANS,
    )
    app.state.catalog = catalog
    app.state.registry = registry
    app.state.readout = Readout()
    app.state.refusals = Refusals(registry)
    _add_gate(app, settings, keys)
    _add_routes(app, catalog)
    return app


def _catalog_of(models: list[FrontendSettings], registry: Registry) -> Catalog:
    quotas = Quotas()
    entries = []
    for model in models:
        folder = fetch_model(model.model, weights=False, variant=model.variant)
        service = Service(model, folder, registry=registry, quotas=quotas)
        abilities = offer_of(service).abilities(has_chat_template=service.prompter is not None)
        entries.append((service, abilities))
    return Catalog(entries)


def _add_gate(app: FastAPI, settings: FrontendSettings, keys: ApiKeys) -> None:
    hosts = AllowedHosts(settings.allowed_hosts)
    app.add_middleware(Gate, keys=keys, hosts=hosts, refusals=app.state.refusals)
    if settings.cors_origins:  # this goes outside the gate, since a browser sends no key with its preflight
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[*ID_HEADERS, FINGERPRINT_HEADER, "retry-after"],
        )
    for error in HTTPException, RequestValidationError:
        app.add_exception_handler(error, _leave_to_gate)


def _add_routes(app: FastAPI, catalog: Catalog) -> None:
    refused = {"model": ErrorBody, "description": "Bad input, a wrong key, an unknown model or a full queue."}
    unavailable = {"model": ErrorBody, "description": "No worker is ready."}
    for router in routers_for([offer_of(service) for service in catalog.services]):
        app.include_router(router, responses={"4XX": refused, 503: unavailable})
    for router in tokens.router, status.router, admin.router, adapters.router, weights.router:
        app.include_router(router, responses={"4XX": refused})

    files = PageFiles(directory=STATIC)

    @app.get("/", include_in_schema=False)
    async def page(request: Request) -> Response:
        return await files.get_response("index.html", request.scope)

    app.mount("/static", files)


async def _leave_to_gate(request: Request, error: Exception) -> Response:
    """Passes the error on. FastAPI's own handlers would give it the wrong shape, and echo the input."""
    raise error
