"""Lists the routes that each kind of model answers. A route that no served model answers says so, whatever its body."""

from collections.abc import Iterable
from dataclasses import dataclass

from fastapi import APIRouter, Request
from fastapi.routing import APIRoute

from paged_inference_engine.files.task import Embedder

from ..http.exchange import exchange_of
from ..serving.catalog import Abilities, catalog_of
from ..serving.service import Service
from . import generate
from .anthropic import messages
from .decisions import clef, either, systemone
from .openai import chat, completions, responses
from .retrieval import classify, embeddings, scores

CHAT_ROUTERS = chat.router, responses.router, messages.router  # these need a chat template


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Offer:
    kind_of_model: str
    routers: tuple[APIRouter, ...]
    example_path: str
    example_body: str

    def abilities(self, has_chat_template: bool) -> Abilities:
        own_paths = _paths(self.routers)
        unusable = frozenset() if has_chat_template else own_paths & _paths(CHAT_ROUTERS)
        without_aliases = [route.path for route in _routes(self.routers) if route.include_in_schema]
        return Abilities(
            kind_of_model=self.kind_of_model,
            paths=[path for path in without_aliases if path not in unusable],
            foreign_paths=_paths(router for offer in OFFERS for router in offer.routers) - own_paths,
            unusable_paths=unusable,
        )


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


def offer_of(service: Service) -> Offer:
    recipe = service.recipe
    if recipe is None:
        return DECIDER if service.has_decision_head else GENERATOR
    if isinstance(recipe.task, Embedder):
        return EMBEDDER
    return RERANKER if len(recipe.labels) == 1 else CLASSIFIER


def routers_for(offers: list[Offer]) -> list[APIRouter]:
    """Lists the routers of a server with these models. The last one refuses every other kind of model's paths."""
    routers = list({id(router): router for offer in offers for router in offer.routers}.values())
    if GENERATOR in offers and DECIDER in offers:
        others = [router for router in routers if router is not systemone.router and router is not clef.router]
        routers = [*others, either.router]
    refusals = APIRouter(include_in_schema=False)
    for path in sorted(_paths(router for offer in OFFERS for router in offer.routers) - _paths(routers)):
        refusals.post(path)(_refuse)
    return [*routers, refusals]


async def _refuse(request: Request) -> None:
    raise catalog_of(request).unanswered(exchange_of(request).caller.tenant)


def _paths(routers: Iterable[APIRouter]) -> frozenset[str]:
    return frozenset(route.path for route in _routes(routers))


def _routes(routers: Iterable[APIRouter]) -> list[APIRoute]:
    return [route for router in routers for route in router.routes if isinstance(route, APIRoute)]
