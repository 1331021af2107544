"""What can be asked of such a model. Each gives the jobs to run, and how to read their values."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from paged_inference_engine.api import RequestError
from paged_inference_engine.files.task import Embedder

from ..generations.choice import Job
from ..generations.generation import Unavailable
from .jobs import PoolingMaker, Reading
from .values import Values, activated, cosine, embedding

DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # the first that a model has is for its documents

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
            if not math.isfinite(sum(row)):  # JSON cannot say so, and a vector store would keep it
                raise Unavailable(500, f"the model overflowed on input {index}: serve it with a wider --dtype")
        return self.read(rows)


def embed(
    maker: PoolingMaker,
    texts: Sequence[str] | Sequence[list[int]],
    reading: Reading,
    dimensions: int | None,
    normalize: bool | None,
) -> Work[Iterator[list[float]]]:
    """Each vector is made when it is asked for."""
    recipe = maker.recipe
    assert isinstance(recipe.task, Embedder)
    if dimensions and dimensions > recipe.width:
        raise RequestError(f"dimensions is {dimensions}, but the model's embeddings have {recipe.width}", "dimensions")
    size, unit = dimensions or recipe.dimensions, recipe.task.normalizes if normalize is None else normalize
    return Work(maker.for_texts(texts, reading), lambda rows: (embedding(row, size, unit) for row in rows))


def classify(
    maker: PoolingMaker, texts: Sequence[str] | Sequence[list[int]], reading: Reading, activate: bool
) -> Work[list[list[float]]]:
    activation = maker.recipe.activation if activate else "none"
    return Work(maker.for_texts(texts, reading), lambda rows: [activated(row, activation) for row in rows])


def score(
    maker: PoolingMaker, queries: Sequence[str], documents: Sequence[str], reading: Reading, activate: bool
) -> Work[list[float]]:
    """Each document against the one query, or against its own."""
    if len(queries) not in (1, len(documents)):
        raise RequestError(f"give one query, or one for each of the {len(documents)} documents", reading.query_param)
    if isinstance(maker.recipe.task, Embedder):
        return _by_cosine(maker, queries, documents, reading)
    pairs = [(queries[index % len(queries)], document) for index, document in enumerate(documents)]
    activation = maker.recipe.activation if activate else "none"
    return Work(maker.for_pairs(pairs, reading), lambda rows: [activated(row, activation)[0] for row in rows])


def _by_cosine(
    maker: PoolingMaker, queries: Sequence[str], documents: Sequence[str], reading: Reading
) -> Work[list[float]]:
    """The reading's prompt is for the queries."""
    for_queries = replace(reading, param=reading.query_param, most_in_text=reading.most_in_query)
    for_documents = replace(reading, prompt=maker.prompt(None, None, DOCUMENT_PROMPTS))
    count, size = len(queries), maker.recipe.dimensions

    def read(rows: list[Values]) -> list[float]:
        return [cosine(rows[index % count][:size], row[:size]) for index, row in enumerate(rows[count:])]

    return Work(maker.for_texts(queries, for_queries) + maker.for_texts(documents, for_documents), read)
