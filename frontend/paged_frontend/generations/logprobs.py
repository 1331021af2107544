"""Logprobs kept in arrays. As Python objects they would take fifteen times the memory."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import islice

from paged_inference_engine.api import Logprob


class Logprobs:
    """Holds one logprob for each token. The engine computes in float32, so nothing is rounded."""

    __slots__ = ("_own", "_ranks", "_top_counts", "_top_tokens", "_top_values")

    def __init__(self) -> None:
        self._own = array("f")
        self._ranks = array("i")
        self._top_counts = array("H")
        self._top_tokens = array("i")
        self._top_values = array("f")

    def extend(self, logprobs: Iterable[Logprob]) -> None:
        for value, top, rank in logprobs:
            self._own.append(value)
            self._ranks.append(rank)
            self._top_counts.append(len(top))
            self._top_tokens.extend([token for token, _ in top])
            self._top_values.extend([value for _, value in top])

    @property
    def size(self) -> int:
        """Counts the bytes that it holds."""
        parts = self._own, self._ranks, self._top_counts, self._top_tokens, self._top_values
        return sum(len(part) * part.itemsize for part in parts)

    def __len__(self) -> int:
        return len(self._own)

    def __iter__(self) -> Iterator[Logprob]:
        alternatives = zip(self._top_tokens, self._top_values, strict=True)
        for value, rank, count in zip(self._own, self._ranks, self._top_counts, strict=True):
            yield Logprob(value, list(islice(alternatives, count)), rank)


def with_alternatives(logprobs: Iterable[Logprob] | None, most: int) -> Iterator[Logprob]:
    """Keeps at most this many alternatives. The engine may have given more, for the sake of another field."""
    return (each if len(each.top) <= most else each._replace(top=each.top[:most]) for each in logprobs or ())
