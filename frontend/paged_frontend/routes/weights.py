"""Serves SGLang's route that swaps in other weights of the same shape. It needs an admin key."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from pydantic import Field
from typing_extensions import TypedDict

from paged_inference_engine.api import RequestError

from ..http.route import JsonRoute
from .adapters import MAX_SOURCE
from .admin import require_admin, services_for
from .shared.body import Body

router = APIRouter(route_class=JsonRoute, dependencies=[Depends(require_admin)])


class UpdateRequest(Body):
    REFUSED = {"abort_all_requests": "open replies always finish first"}

    model_path: str = Field(min_length=1, max_length=MAX_SOURCE, description="A folder, Hugging Face id or S3 prefix.")
    model: str | None = Field(None, min_length=1, description="The model to update. A server with several needs it.")


class Updated(TypedDict):
    success: bool
    message: str


@router.post("/update_weights_from_disk")
async def update_weights_from_disk(
    body: UpdateRequest, request: Request, model: Annotated[str | None, Query(min_length=1)] = None
) -> Updated:
    """Serves another checkpoint of the model. Open replies finish on the old weights, while new requests wait."""
    if not body.model_path.isprintable():
        raise RequestError("model_path must have only printable characters", "model_path")
    service, *others = services_for(request, body.model or model)
    if others:
        raise RequestError("this server has several models: say in `model` which one the weights are for", "model")
    if service.adapter:
        raise RequestError(f"{service.adapter!r} is an adapter: replace it with /v1/load_lora_adapter", "model")
    await service.pool.weights.update(body.model_path)
    return {"success": True, "message": f"{service.names[0]} now has the weights in {body.model_path}."}
