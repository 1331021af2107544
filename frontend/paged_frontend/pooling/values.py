"""The engine's raw values as embeddings, scores and probabilities. A frontend has no numpy."""

import math
from collections.abc import Sequence
from operator import mul

from .recipe import Activation

Values = Sequence[float]

_TINY = 1e-12  # the length that a vector of zeros is taken to have


def embedding(values: Values, dimensions: int, normalize: bool) -> list[float]:
    """It is shortened first, so that it has unit length whatever its size."""
    kept = values[:dimensions]
    scale = 1 / _length(kept) if normalize else 1
    return [value * scale for value in kept]


def cosine(a: Values, b: Values) -> float:
    return sum(map(mul, a, b)) / (_length(a) * _length(b))


def activated(logits: Values, activation: Activation) -> list[float]:
    match activation:
        case "softmax":
            return softmax(logits)
        case "sigmoid":
            return [softmax((logit, 0))[0] for logit in logits]
        case "tanh":
            return list(map(math.tanh, logits))
        case "none":
            return list(logits)


def softmax(logits: Values) -> list[float]:
    largest = max(logits)
    weights = [math.exp(logit - largest) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]


def best_first(scores: Values, count: int | None) -> list[int]:
    """The places of the `count` highest, or of all. Equal scores keep their order."""
    return sorted(range(len(scores)), key=lambda index: -scores[index])[: count or None]


def _length(vector: Values) -> float:
    return max(math.hypot(*vector), _TINY)
