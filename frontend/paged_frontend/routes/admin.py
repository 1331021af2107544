"""Serves vLLM's routes for training loops. Those that change the server need an admin key.

Each takes `?model=NAME`. Without that, it acts on every model that its caller may use.
"""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request

from paged_inference_engine.api import SLEEP_TAGS, RequestError, SleepLevel, SleepTag

from ..generations.generation import Unavailable
from ..http.body import read_body
from ..http.errors import ApiError
from ..http.exchange import exchange_of
from ..http.route import over_body
from ..serving.catalog import catalog_of, service_for
from ..serving.service import Service

router = APIRouter()

SLEEP_LEVELS: dict[int, SleepLevel | None] = {0: None, 1: 1, 2: 2}  # vLLM's level 0 frees nothing.


async def require_admin(request: Request) -> None:
    if not exchange_of(request).caller.is_admin:
        problem = "this route changes the server, so it needs an admin key"
        remedy = "start the server with --admin-key (PAGED_ADMIN_KEY), or give a tenant `admin: true`"
        raise ApiError(403, f"{problem}: {remedy}, and send that key", code="admin_required")


async def _refuse_unclear_order(request: Request) -> None:
    """Keeps an order that was meant for one model, or for a part of its memory, from reaching all of it."""
    if request.query_params.get("model") == "":
        raise RequestError("model is empty: give a name, or leave it out to act on every model", "model")
    body = exchange_of(request).take_body()
    encoding = request.headers.get("content-encoding", "").lower()
    fields = await over_body(request, lambda: read_body(body, encoding)) if body else {}
    for name, example in {"model": "NAME", "level": "2", "tags": "weights"}.items():
        if name in fields:
            raise RequestError(f"this route takes {name} in its URL, and not in its body: add ?{name}={example}", name)


ADMIN_CHECKS = [Depends(require_admin), Depends(_refuse_unclear_order)]


@router.post("/pause", dependencies=ADMIN_CHECKS)
async def pause(
    request: Request,
    model: str | None = None,
    mode: Literal["keep", "abort", "wait"] | None = None,
    wait_for_inflight_requests: bool = False,
    clear_cache: bool = True,
) -> dict[str, str]:
    """Stops computing until /resume. Open requests and new ones wait, and none fails."""
    if mode in ("abort", "wait") or wait_for_inflight_requests:
        raise RequestError("a pause always keeps open requests where they are: use mode=keep, or no mode", "mode")
    services = services_for(request, model)
    require_workers(services)
    await _order(services, paused=True, resets_cache=clear_cache and mode != "keep")
    return {"status": "paused"}


@router.post("/resume", dependencies=ADMIN_CHECKS)
async def resume(request: Request, model: str | None = None) -> dict[str, str]:
    """Ends a pause. A model that has no worker holds up no other, and its next worker is told when it links."""
    await _order(services_for(request, model), paused=False)
    return {"status": "resumed"}


@router.get("/is_paused")
async def is_paused(request: Request, model: str | None = None) -> dict[str, bool]:
    return {"is_paused": any(service.pool.switchboard.is_paused for service in services_for(request, model))}


@router.post("/sleep", dependencies=ADMIN_CHECKS)
async def sleep(
    request: Request,
    model: str | None = None,
    level: Annotated[int, Query(ge=0, le=2)] = 1,
    mode: Literal["keep", "abort", "wait"] = "keep",
) -> dict[str, str]:
    """Frees the GPU's memory until /wake_up. Open requests and new ones wait, and none fails."""
    if mode != "keep":
        raise RequestError("a sleep always keeps open requests, which go on afterwards: use mode=keep, or none", "mode")
    services = services_for(request, model)
    require_workers(services)
    for service in services:
        if level and not service.pool.info.can_sleep:
            problem = f"the workers of {service.names[0]} cannot free their memory"
            raise RequestError(f"{problem}: start them with --enable-sleep-mode", "level")
    await asyncio.gather(*(service.pool.switchboard.order_sleep(SLEEP_LEVELS[level]) for service in services))
    return {"status": "asleep"}


@router.post("/wake_up", dependencies=ADMIN_CHECKS)
async def wake_up(
    request: Request,
    model: str | None = None,
    tags: Annotated[list[Literal[SleepTag, "scheduling"]] | None, Query()] = None,
) -> dict[str, str]:
    """Takes back the memory that the tags name, or all of it. Requests go on once nothing is left asleep."""
    switchboards = [service.pool.switchboard for service in services_for(request, model)]
    await asyncio.gather(*(each.order_waking(tags or SLEEP_TAGS) for each in switchboards))
    return {"status": "asleep" if any(each.is_asleep for each in switchboards) else "awake"}


@router.get("/is_sleeping")
async def is_sleeping(request: Request, model: str | None = None) -> dict[str, bool]:
    return {"is_sleeping": any(service.pool.switchboard.is_asleep for service in services_for(request, model))}


@router.post("/reset_prefix_cache", dependencies=ADMIN_CHECKS)
async def reset_prefix_cache(request: Request, model: str | None = None) -> dict[str, bool]:
    """Keeps later requests from finding anything that earlier ones have cached. Open requests carry on."""
    services = services_for(request, model)
    require_workers(services)
    await _order(services, resets_cache=True)
    return {"success": True}


def require_workers(services: list[Service]) -> None:
    """Refuses an order that could not be in force for every frontend by the time of the reply."""
    for service in services:
        if not service.pool.switchboard.can_order:
            raise Unavailable(503, f"nothing was changed, since {service.names[0]} has no worker: see /health")


async def _order(services: list[Service], *, paused: bool | None = None, resets_cache: bool = False) -> None:
    switchboards = [service.pool.switchboard for service in services]
    await asyncio.gather(*(each.order(paused=paused, resets_cache=resets_cache) for each in switchboards))


def services_for(request: Request, model: str | None) -> list[Service]:
    first = service_for(request, model)  # This refuses an unknown name, and a caller that may use no model.
    if model:
        return [first]
    listed = catalog_of(request).listed_for(exchange_of(request).caller.tenant)
    return list({service.pool: service for _, service in listed}.values())
