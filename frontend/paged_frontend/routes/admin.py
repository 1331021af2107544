"""Serves vLLM's routes for training loops. Those that change the server need an admin key.

Each takes `?model=NAME`. Without that, it acts on every model that its caller may use.
"""

import asyncio
from typing import Literal

from fastapi import APIRouter, Depends, Request

from paged_inference_engine.api import RequestError

from ..generations.generation import Unavailable
from ..http.errors import ApiError
from ..http.exchange import exchange_of
from ..serving.catalog import catalog_of, service_for
from ..serving.service import Service

router = APIRouter()


async def _require_admin(request: Request) -> None:
    if not exchange_of(request).caller.is_admin:
        remedy = (
            "start the server with --admin-key (PAGED_ADMIN_KEY), or give a tenant `admin: true`, and send that key"
        )
        raise ApiError(403, f"this route changes the server, so it needs an admin key: {remedy}", code="admin_required")


ADMIN_ONLY = [Depends(_require_admin)]


@router.post("/pause", dependencies=ADMIN_ONLY)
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
    await _order(request, model, paused=True, resets_cache=clear_cache and mode != "keep")
    return {"status": "paused"}


@router.post("/resume", dependencies=ADMIN_ONLY)
async def resume(request: Request, model: str | None = None) -> dict[str, str]:
    await _order(request, model, paused=False)
    return {"status": "resumed"}


@router.get("/is_paused")
async def is_paused(request: Request, model: str | None = None) -> dict[str, bool]:
    return {"is_paused": any(service.pool.switchboard.is_paused for service in _services(request, model))}


@router.post("/reset_prefix_cache", dependencies=ADMIN_ONLY)
async def reset_prefix_cache(request: Request, model: str | None = None) -> dict[str, bool]:
    """Keeps later requests from finding anything that earlier ones have cached. Open requests carry on."""
    await _order(request, model, resets_cache=True)
    return {"success": True}


async def _order(request: Request, model: str | None, paused: bool | None = None, resets_cache: bool = False) -> None:
    """Gives the order for all of the models or, if one has no worker, for none."""
    services = _services(request, model)
    for service in services:
        if not service.pool.switchboard.can_order:
            raise Unavailable(503, f"nothing was changed, since {service.name} has no worker: see /health")
    switchboards = [service.pool.switchboard for service in services]
    await asyncio.gather(*(each.order(paused=paused, resets_cache=resets_cache) for each in switchboards))


def _services(request: Request, model: str | None) -> list[Service]:
    first = service_for(request, model)  # This refuses an unknown name, and a caller that may use no model.
    if model:
        return [first]
    listed = catalog_of(request).listed_for(exchange_of(request).caller.tenant)
    return list({service.pool: service for _, service in listed}.values())
