"""Turns a prompt's mean hidden state into its embedding or its logits, in float32."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..files.task import Squash, TokenScorer
from ..ops.weight import Weight
from ..spec.model import DenseSpec
from ..weights.reader import Reader

SQUASHES: dict[Squash, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
}


@dataclass(frozen=True, slots=True)
class Dense:
    weight: Tensor
    bias: Tensor | None = None
    squash: Squash | None = None

    def __call__(self, x: Tensor) -> Tensor:
        y = F.linear(x, self.weight, self.bias)
        return SQUASHES[self.squash](y) if self.squash else y

    def to(self, device: torch.device) -> "Dense":
        bias = None if self.bias is None else self.bias.to(device, non_blocking=True)
        return Dense(self.weight.to(device, non_blocking=True), bias, self.squash)


def load_dense(spec: DenseSpec, reader: Reader[Any]) -> Dense:
    bias = reader.exact(f"{spec.name}.bias", (spec.outputs,)) if spec.bias else None
    return Dense(reader.exact(f"{spec.name}.weight", (spec.outputs, spec.inputs)), bias, spec.squash)


def answer_logit(head: Weight, answers: TokenScorer, scale: float) -> Dense:
    """Reduces a language model's head to one row, which gives the logit of yes less that of no."""

    def row(token: int) -> Tensor:
        return head.rows(slice(token, token + 1)).dequantize().float()

    return Dense((row(answers.yes) - (0 if answers.no is None else row(answers.no))) * scale)
