"""Logprobs kept in arrays. As Python objects they would take fifteen times the memory."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import islice

from paged_inference_engine.api import Logprob


class Logprobs:
    """One for each token. The engine computes in float32, so nothing is rounded."""

    __slots__ = ("_own", "_rival_counts", "_rival_values", "_rivals")

    def __init__(self) -> None:
        self._own, self._rival_counts = array("f"), array("H")
        self._rivals, self._rival_values = array("i"), array("f")

    def extend(self, logprobs: Iterable[Logprob]) -> None:
        for value, top in logprobs:
            self._own.append(value)
            self._rival_counts.append(len(top))
            self._rivals.extend([token for token, _ in top])
            self._rival_values.extend([value for _, value in top])

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(
            len(part) * part.itemsize for part in (self._own, self._rival_counts, self._rivals, self._rival_values)
        )

    def __len__(self) -> int:
        return len(self._own)

    def __iter__(self) -> Iterator[Logprob]:
        rivals = zip(self._rivals, self._rival_values, strict=True)
        for value, count in zip(self._own, self._rival_counts, strict=True):
            yield Logprob(value, list(islice(rivals, count)))


def with_alternatives(logprobs: Iterable[Logprob] | None, most: int) -> Iterator[Logprob]:
    """The engine may have given more, for the sake of another field."""
    return (each if len(each.top) <= most else Logprob(each.value, each.top[:most]) for each in logprobs or ())
