"""Turns the engine's pooled values into embeddings, scores and probabilities. A frontend has no numpy."""

import math
from collections.abc import Sequence
from operator import mul, sub

from .recipe import Activation, Similarity

Values = Sequence[float]

_TINY = 1e-12  # the length that a vector of zeros is taken to have


def embedding(values: Values, dimensions: int, normalize: bool) -> list[float]:
    """Shortens the vector before it normalises, so that the result has unit length whatever its size."""
    kept = values[:dimensions]
    scale = 1 / _length(kept) if normalize else 1
    return [value * scale for value in kept]


def similarity(a: Values, b: Values, kind: Similarity) -> float:
    """Returns a score that is higher for vectors that are more alike, so a distance is negated."""
    match kind:
        case "cosine":
            return sum(map(mul, a, b)) / (_length(a) * _length(b))
        case "dot" | "dot_product":
            return sum(map(mul, a, b))
        case "euclidean":
            return -math.dist(a, b)
        case "manhattan":
            return -sum(map(abs, map(sub, a, b)))


def in_unit_range(score: float, kind: Activation | Similarity) -> float:
    """Maps a score of this kind to the range from 0 to 1, and keeps the order of scores."""
    match kind:
        case "sigmoid" | "softmax":
            return score
        case "cosine" | "tanh":
            return min(max((1 + score) / 2, 0), 1)
        case "none" | "dot" | "dot_product":
            return _sigmoid(score)
        case "euclidean" | "manhattan":
            return 1 / (1 - score)


def activated(logits: Values, activation: Activation) -> list[float]:
    match activation:
        case "softmax":
            return softmax(logits)
        case "sigmoid":
            return list(map(_sigmoid, logits))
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
    """Returns the places of the `count` highest scores, or of all. Equal scores keep their order."""
    return sorted(range(len(scores)), key=lambda index: -scores[index])[: count or None]


def _sigmoid(logit: float) -> float:
    return softmax((logit, 0))[0]


def _length(vector: Values) -> float:
    return max(math.hypot(*vector), _TINY)
