"""Plans what a pooling model can be asked. Each function gives the jobs to run, and how to read their values."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from paged_inference_engine.api import RequestError
from paged_inference_engine.files.task import Embedder

from ..generations.choice import Job
from ..generations.generation import Unavailable
from ..threads.cancellation import check_cancelled
from .jobs import InputOptions, PoolingMaker
from .values import Values, activated, embedding, similarity

DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # The first of these that a model has is for its documents.

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Work(Generic[T]):
    jobs: list[Job]
    read: Callable[[list[Values]], T]  # takes the values of each job

    @property
    def tokens(self) -> int:
        return sum(len(job.tokens) for job in self.jobs)

    def finish(self, rows: list[Values]) -> T:
        for index, row in enumerate(rows):
            if not math.isfinite(sum(row)):  # JSON cannot say so, and a vector store would keep it.
                raise Unavailable(500, f"the model overflowed on input {index}: serve it with a wider --dtype")
        return self.read(rows)


def embed(
    maker: PoolingMaker,
    texts: Sequence[str] | Sequence[list[int]],
    options: InputOptions,
    dimensions: int | None,
    normalize: bool | None,
) -> Work[Iterator[list[float]]]:
    """Plans a vector for each text. Each is made only when it is asked for."""
    recipe = maker.recipe
    assert isinstance(recipe.task, Embedder)
    if dimensions and dimensions > recipe.width:
        raise RequestError(f"dimensions is {dimensions}, but the model's embeddings have {recipe.width}", "dimensions")
    size = dimensions or recipe.dimensions
    normalizes = recipe.task.normalizes if normalize is None else normalize
    return Work(maker.for_texts(texts, options), lambda rows: (embedding(row, size, normalizes) for row in rows))


def classify(
    maker: PoolingMaker, texts: Sequence[str] | Sequence[list[int]], options: InputOptions, activate: bool
) -> Work[list[list[float]]]:
    activation = maker.recipe.activation if activate else "none"
    return Work(maker.for_texts(texts, options), lambda rows: [activated(row, activation) for row in rows])


def score(
    maker: PoolingMaker, queries: Sequence[str], documents: Sequence[str], options: InputOptions, activate: bool
) -> Work[list[float]]:
    """Plans a score for each document, against the one query or against its own."""
    if len(queries) not in (1, len(documents)):
        raise RequestError(f"give one query, or one for each of the {len(documents)} documents", options.query_param)
    if isinstance(maker.recipe.task, Embedder):
        return _by_similarity(maker, queries, documents, options)
    pairs = [(queries[index % len(queries)], document) for index, document in enumerate(documents)]
    activation = maker.recipe.activation if activate else "none"
    return Work(maker.for_pairs(pairs, options), lambda rows: [activated(row, activation)[0] for row in rows])


def _by_similarity(
    maker: PoolingMaker, queries: Sequence[str], documents: Sequence[str], options: InputOptions
) -> Work[list[float]]:
    """Scores by comparing embeddings. The request's prompt is only for the queries."""
    recipe = maker.recipe
    assert isinstance(recipe.task, Embedder)
    normalizes = recipe.task.normalizes and recipe.similarity != "cosine"  # A cosine does not depend on lengths.
    for_queries = replace(options, param=options.query_param, most_in_text=options.most_in_query)
    for_documents = replace(options, prompt=maker.prompt(None, None, DOCUMENT_PROMPTS))

    def read(rows: list[Values]) -> list[float]:
        scores = []
        for index, row in enumerate(rows[len(queries) :]):
            check_cancelled()
            if index < len(queries):
                query = embedding(rows[index], recipe.dimensions, normalizes)
            scores.append(similarity(query, embedding(row, recipe.dimensions, normalizes), recipe.similarity))
        return scores

    return Work(maker.for_texts(queries, for_queries) + maker.for_texts(documents, for_documents), read)
