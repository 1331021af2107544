"""Serves OpenAI's `POST /v1/embeddings`."""

import struct
import time
from base64 import b64encode
from typing import Literal

from fastapi import APIRouter, Request, Response
from typing_extensions import TypedDict

from ...http.output import json_response
from ...http.pieces import lazy
from ...http.route import JsonRoute
from ...serving.catalog import service_for
from .fields import EmbeddingFields, Inputs, PoolingUsage, listed, usage

VECTORS_AT_ONCE = 8  # Each may have thousands of values.

router = APIRouter(route_class=JsonRoute)


class EmbeddingRequest(EmbeddingFields):
    REFUSED = dict.fromkeys(("embed_dtype", "endianness"), "base64 is always of little-endian float32")
    HARMLESS = {"embed_dtype": ("float32",), "endianness": ("native", "little")}

    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Embedding]
    usage: PoolingUsage


@router.post("/v1/embeddings", response_model=Embeddings)
async def embeddings(body: EmbeddingRequest, request: Request) -> Response:
    """Returns a vector for each text, pooled and normalised as the model's sentence-transformers files say."""
    service = service_for(request, body.model)
    vectors, tokens = await service.run_pooling(
        request, lambda maker: body.embed(maker, listed(body.input), "input"), body.terms
    )
    encoded = map(_base64, vectors) if body.encoding_format == "base64" else vectors
    data = (Embedding(object="embedding", index=index, embedding=each) for index, each in enumerate(encoded))
    return json_response(
        Embeddings(
            id=f"embd-{request.scope['request_id']}",
            object="list",
            created=int(time.time()),
            model=service.name,
            data=lazy(data, VECTORS_AT_ONCE),
            usage=usage(tokens),
        )
    )


def _base64(vector: list[float]) -> list[float] | str:
    return b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
