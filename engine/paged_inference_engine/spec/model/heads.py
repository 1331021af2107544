"""Describes the heads that take the place of a language model's."""

from dataclasses import dataclass
from pathlib import Path

from ...files.task import Squash, TokenScorer
from ..pooling import PoolingRule


@dataclass(frozen=True, slots=True, kw_only=True)
class DecisionHeadSpec:
    file: Path
    width: int
    heads: int
    feedforward: int
    option_layers: int
    question_layers: int


@dataclass(frozen=True, slots=True, kw_only=True)
class DenseSpec:
    name: str
    inputs: int
    outputs: int
    bias: bool
    squash: Squash | None = None
    file: Path | None = None  # It has a file of its own if it is not in the checkpoint.


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingSpec:
    """Pooling takes the mean of some positions' normed hidden states, and then applies small products."""

    rule: PoolingRule
    steps: tuple[DenseSpec, ...] = ()
    answers: TokenScorer | None = None  # These rows of the language model's head take the place of `steps`.
