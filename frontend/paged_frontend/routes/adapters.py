"""Serves vLLM's routes that load and unload LoRA adapters. Both need an admin key."""

from fastapi import APIRouter, Depends, Request
from fastapi.responses import PlainTextResponse
from pydantic import Field

from paged_common.sources.adapters import MAX_NAME, Adapter
from paged_inference_engine.api import RequestError

from ..http.errors import ApiError
from ..http.exchange import exchange_of
from ..http.route import JsonRoute
from ..serving.catalog import catalog_of, service_for
from ..serving.service import Service
from .admin import require_admin, require_workers
from .shared.body import Body

MAX_SOURCE = 4096  # characters

router = APIRouter(route_class=JsonRoute, dependencies=[Depends(require_admin)])


class UnloadRequest(Body):
    lora_name: str = Field(min_length=1, max_length=MAX_NAME)


class LoadRequest(UnloadRequest):
    lora_path: str = Field(min_length=1, max_length=MAX_SOURCE, description="A folder, Hugging Face id or S3 prefix.")
    model: str | None = Field(None, description="The model that it adapts. A server with several needs it.")
    base_model_name: str = Field("", max_length=MAX_SOURCE, description="Overrules the adapter's own config.")


@router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
async def load_lora_adapter(body: LoadRequest, request: Request, model: str | None = None) -> str:
    """Serves an adapter under a name. If the name is in use, open requests finish on its old content."""
    name = body.lora_name
    for field, text in ("lora_name", name), ("lora_path", body.lora_path):
        if not text.isprintable():
            raise RequestError(f"{field} must have only printable characters", field)
    tenant = exchange_of(request).caller.tenant
    if tenant and tenant.models is not None and name not in tenant.models:
        raise ApiError(403, "this key's tenant may load only the names in its `models`", "lora_name")
    service = _model_to_adapt(request, name, body.model or model)
    others = [other for other in catalog_of(request).services if other.pool is not service.pool]
    if name in service.names or any(name in other.names or name in other.adapters for other in others):
        raise RequestError(f"{name!r} is the name of a model, or of another model's adapter", "lora_name")
    await service.pool.adapters.load(Adapter(name, body.lora_path, body.base_model_name))
    return f"The adapter {name!r} is loaded.\n"


@router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
async def unload_lora_adapter(body: UnloadRequest, request: Request) -> str:
    """Takes an adapter's name away. Open requests finish with it."""
    service = service_for(request, body.lora_name)
    if not service.adapter:
        raise RequestError(f"{body.lora_name!r} is a model, and not an adapter", "lora_name")
    require_workers([service])
    await service.pool.adapters.unload(service.adapter)
    return f"The adapter {service.adapter!r} is unloaded.\n"


def _model_to_adapt(request: Request, adapter: str, model: str | None) -> Service:
    """Returns the model that is named, or else the one that has this adapter, or else the caller's only one."""
    first = service_for(request, model)  # This refuses an unknown name, and a caller that may use no model.
    if model:
        return first
    listed = dict(catalog_of(request).listed_for(exchange_of(request).caller.tenant))
    if adapter in listed:
        return listed[adapter]
    if len({service.pool for service in listed.values()}) > 1:
        raise RequestError("this server has several models: say in `model` which one the adapter is for", "model")
    return first
