"""Lists the routes that each kind of model answers. Any other route says so, whatever its body holds."""

from collections.abc import Iterable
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

CHAT_ROUTERS = chat.router, responses.router, messages.router  # these need a chat template


@dataclass(frozen=True, slots=True, kw_only=True)
class Offer:
    kind_of_model: str
    routers: tuple[APIRouter, ...]
    example_path: str
    example_body: str

    def paths(self, has_chat_template: bool) -> list[str]:
        """Lists the paths that can answer, without their aliases."""
        unusable = [] if has_chat_template else [route.path for route in _routes(CHAT_ROUTERS)]
        return [route.path for route in _routes(self.routers) if route.include_in_schema and route.path not in unusable]

    def refusals(self, has_chat_template: bool) -> APIRouter:
        """Makes a router for the paths of other kinds of model. Its error names the paths that this one answers."""
        usable = ", ".join(self.paths(has_chat_template))

        async def refuse() -> None:
            message = f"this is {self.kind_of_model}, which cannot answer this route: use {usable}"
            raise ApiError(400, message, "model", "unsupported_route")

        all_paths = {route.path for offer in OFFERS for route in _routes(offer.routers)}
        own_paths = {route.path for route in _routes(self.routers)}
        router = APIRouter(include_in_schema=False)
        for path in sorted(all_paths - own_paths):
            router.post(path)(refuse)
        return router


GENERATOR = Offer(
    kind_of_model="a model that generates text",
    routers=(generate.router, completions.router, *CHAT_ROUTERS, systemone.router),
    example_path="/generate",
    example_body='{"prompt": "Once upon a time", "max_tokens": 32}',
)
DECIDER = Offer(
    kind_of_model="a Clef decision model",
    routers=(clef.router,),
    example_path="/v1/systemone",
    example_body='{"model": "clef", "state": "It rains.", "questions": {"wet": {"type": "noul"}}}',
)
EMBEDDER = Offer(
    kind_of_model="an embedding model",
    routers=(embeddings.router, scores.router),
    example_path="/v1/embeddings",
    example_body='{"input": "It rains."}',
)
RERANKER = Offer(
    kind_of_model="a reranker",
    routers=(scores.router, classify.router),
    example_path="/v1/rerank",
    example_body='{"query": "How is the weather?", "documents": ["Cats purr.", "It rains."]}',
)
CLASSIFIER = Offer(
    kind_of_model="a classifier with several labels",
    routers=(classify.router,),
    example_path="/classify",
    example_body='{"input": "It rains."}',
)
OFFERS = GENERATOR, DECIDER, EMBEDDER, RERANKER, CLASSIFIER


def offer_of(folder: Path, recipe: Recipe | None) -> Offer:
    if recipe is None:
        return DECIDER if find_head(folder) else GENERATOR
    if isinstance(recipe.task, Embedder):
        return EMBEDDER
    return RERANKER if len(recipe.labels) == 1 else CLASSIFIER


def _routes(routers: Iterable[APIRouter]) -> list[APIRoute]:
    return [route for router in routers for route in router.routes if isinstance(route, APIRoute)]
