"""Which routes a model answers. Each of the others says so, whatever its body holds, and names those."""

from dataclasses import dataclass
from pathlib import Path

from fastapi import APIRouter
from fastapi.routing import APIRoute

from paged_inference_engine.files.decision_head import find_head
from paged_inference_engine.files.task import Embedder

from ..http.errors import ApiError
from ..pooling.recipe import Recipe
from . import generate
from .anthropic import messages
from .decisions import clef, systemone
from .openai import chat, completions, responses
from .retrieval import classify, embeddings, scores


@dataclass(frozen=True, slots=True)
class Offer:
    kind: str  # of model
    routers: tuple[APIRouter, ...]
    example: tuple[str, str]  # a path and a body

    @property
    def paths(self) -> list[str]:
        """Without their other spellings."""
        return [route.path for route in _routes(self) if route.include_in_schema]

    def refusals(self) -> APIRouter:
        router = APIRouter(include_in_schema=False)
        others = {route.path for offer in OFFERS for route in _routes(offer)} - {route.path for route in _routes(self)}

        async def refuse() -> None:
            message = f"this is {self.kind}, which cannot answer this route: use {', '.join(self.paths)}"
            raise ApiError(400, message, "model", "unsupported_route")

        for path in sorted(others):
            router.post(path)(refuse)
        return router


GENERATOR = Offer(
    "a model that generates text",
    (generate.router, completions.router, chat.router, responses.router, messages.router, systemone.router),
    ("/generate", '{"prompt": "Once upon a time", "max_tokens": 32}'),
)
DECIDER = Offer(
    "a Clef decision model",
    (clef.router,),
    ("/v1/systemone", '{"model": "clef", "state": "It rains.", "questions": {"wet": {"type": "noul"}}}'),
)
EMBEDDER = Offer(
    "an embedding model",
    (embeddings.router, scores.router),
    ("/v1/embeddings", '{"input": "It rains."}'),
)
RERANKER = Offer(
    "a reranker",
    (scores.router, classify.router),
    ("/v1/rerank", '{"query": "How is the weather?", "documents": ["Cats purr.", "It rains."]}'),
)
CLASSIFIER = Offer(
    "a classifier with several labels",
    (classify.router,),
    ("/classify", '{"input": "It rains."}'),
)
OFFERS = GENERATOR, DECIDER, EMBEDDER, RERANKER, CLASSIFIER


def offer_of(folder: Path, recipe: Recipe | None) -> Offer:
    if recipe is None:
        return DECIDER if find_head(folder) else GENERATOR
    if isinstance(recipe.task, Embedder):
        return EMBEDDER
    return RERANKER if len(recipe.labels) == 1 else CLASSIFIER


def _routes(offer: Offer) -> list[APIRoute]:
    return [route for router in offer.routers for route in router.routes if isinstance(route, APIRoute)]
