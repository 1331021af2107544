"""Scores documents against queries: Jina's `POST /v1/rerank`, Cohere's `POST /v2/rerank` and vLLM's `POST /score`."""

import time
from typing import Annotated, Literal, NotRequired

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field
from typing_extensions import TypedDict

from paged_inference_engine.files.task import Embedder

from ...http.output import json_response
from ...http.pieces import lazy
from ...http.route import JsonRoute
from ...pooling.values import best_first, in_unit_range
from ...serving.catalog import service_for
from ..shared.body import Body, Items, T
from ..shared.fields import TruncateTo
from .fields import MAX_INPUTS, PairFields, PoolingUsage, Texts, usage

router = APIRouter(route_class=JsonRoute)


class Document(Body):
    text: str


class RerankRequest(PairFields):
    REFUSED = {
        "rank_fields": "put what is to be ranked in each document's text",
        "relevant_spans": "the model scores whole documents",
    }
    HARMLESS = {"rank_fields": ([], ["text"])}

    query: str
    documents: str | Annotated[Items[str | Document], Field(min_length=1, max_length=MAX_INPUTS)]
    top_n: int = Field(0, ge=0, description="0 gives all.")
    return_documents: bool = True

    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in _several(self.documents)]


class CohereRerankRequest(RerankRequest):
    """Cohere's API truncates a long input unasked."""

    max_tokens_per_doc: int = Field(4096, ge=0, description="Cuts each document to so many, or to fewer if it must.")
    truncate_prompt_tokens: TruncateTo = -1


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, str]]


class Ranking(TypedDict):
    id: str
    model: str
    results: list[Ranked]
    usage: PoolingUsage


class ScoreRequest(PairFields):
    """There is one query for all the documents, or one for each."""

    queries: str | Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: str | Texts = Field(validation_alias=AliasChoices("documents", "text_2", "data_2", "items"))


class PairScore(TypedDict):
    object: Literal["score"]
    index: int
    score: float


class PairScores(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[PairScore]
    usage: PoolingUsage


@router.post("/rerank", include_in_schema=False)
@router.post("/v1/rerank", response_model=Ranking)
async def rerank(body: RerankRequest, request: Request) -> Response:
    """Returns the documents, best first, with the model's own scores. It is also at `/rerank`.

    `/v2/rerank` takes the same fields, but gives scores from 0 to 1 and truncates long documents, as Cohere's API does.
    """
    return await _rank(body, request, from_0_to_1=False)


@router.post("/v2/rerank", include_in_schema=False)
async def cohere_rerank(body: CohereRerankRequest, request: Request) -> Response:
    return await _rank(body, request, from_0_to_1=body.use_activation is not False)


async def _rank(body: RerankRequest, request: Request, *, from_0_to_1: bool) -> Response:
    service = service_for(request, body.model)
    texts = body.texts()
    scores, tokens = await service.run_pooling(
        request, lambda maker: body.score(maker, [body.query], texts), body.terms
    )
    recipe = service.recipe
    assert recipe
    kind = recipe.similarity if isinstance(recipe.task, Embedder) else recipe.activation

    def ranked(index: int) -> Ranked:
        relevance = in_unit_range(scores[index], kind) if from_0_to_1 else scores[index]
        result = Ranked(index=index, relevance_score=relevance)
        if body.return_documents:
            result["document"] = {"text": texts[index]}
        return result

    results = lazy(map(ranked, best_first(scores, body.top_n)))
    id = f"rerank-{request.scope['request_id']}"
    return json_response(Ranking(id=id, model=service.name, results=results, usage=usage(tokens)))


@router.post("/v1/score", include_in_schema=False)
@router.post("/score", response_model=PairScores)
async def score(body: ScoreRequest, request: Request) -> Response:
    """Returns a score for each document, in order. An embedding model gives its similarity. Also at `/v1/score`."""
    service = service_for(request, body.model)
    queries = _several(body.queries)
    documents = _several(body.documents)
    scores, tokens = await service.run_pooling(
        request, lambda maker: body.score(maker, queries, documents, "queries"), body.terms
    )
    return json_response(
        PairScores(
            id=f"score-{request.scope['request_id']}",
            object="list",
            created=int(time.time()),
            model=service.name,
            data=[PairScore(object="score", index=index, score=each) for index, each in enumerate(scores)],
            usage=usage(tokens),
        )
    )


def _several(given: str | list[T]) -> list[str] | list[T]:
    return [given] if isinstance(given, str) else given
