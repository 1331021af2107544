"""Turns any family into a model that embeds or scores: pooled hidden states take the place of the logits."""

import re
from dataclasses import replace
from typing import assert_never

from ..api import SetupError
from ..files.json_files import Json
from ..files.task import Classifier, Embedder, Task, TokenScorer
from ..spec.model import DenseSpec, ModelSpec, PoolingSpec
from ..spec.pooling import PoolingRule
from .config import Config


class _Padding(Config):
    pad_token_id: int | None = None


def with_pooling(model: ModelSpec, task: Task, config: Json) -> ModelSpec:
    match task:
        case Embedder():
            pooling = _embedding(model, task)
        case Classifier():
            padding = _Padding.model_validate(config.get("text_config", config))
            pooling = _classes(model, len(task.labels), padding)
        case TokenScorer():
            pooling = _answer(model, task)
        case _:
            assert_never(task)
    # What the head reads is not to be ignored, or an adapter's change to it would be.
    used = [f"{step.name}.weight" for step in pooling.steps] + ([model.head] if pooling.answers else [])
    ignored = [start for start in (*model.ignored, r"lm_head\.") if not any(re.match(start, name) for name in used)]
    return replace(model, pooling=pooling, ignored=tuple(ignored))


def _embedding(model: ModelSpec, task: Embedder) -> PoolingSpec:
    steps = []
    width = model.hidden
    for module in task.dense:
        if module.inputs != width:
            raise SetupError(f"{module.weights.parent} takes {module.inputs} values, but would be given {width}")
        width = module.outputs
        steps.append(
            DenseSpec(
                name="linear",
                file=module.weights,
                inputs=module.inputs,
                outputs=module.outputs,
                bias=module.bias,
                squash=module.squash,
            )
        )
    return PoolingSpec(rule=PoolingRule(positions=task.positions, at_once=not model.causal), steps=tuple(steps))


def _classes(model: ModelSpec, labels: int, padding: _Padding) -> PoolingSpec:
    *inner, last = model.classifier
    steps = [
        DenseSpec(name=name, inputs=model.hidden, outputs=model.hidden, bias=True, squash="tanh") for name in inner
    ]
    steps.append(DenseSpec(name=last, inputs=model.hidden, outputs=labels, bias=not model.causal))
    if model.causal:
        rule = PoolingRule(positions="last", at_once=False, pad_token=padding.pad_token_id)
    else:
        rule = PoolingRule(positions="first", at_once=True)
    return PoolingSpec(rule=rule, steps=tuple(steps))


def _answer(model: ModelSpec, task: TokenScorer) -> PoolingSpec:
    if not model.causal:
        raise SetupError("an encoder cannot score by the logits of a next token: it needs a classifier")
    if model.logit_cap:
        raise SetupError("scoring by two tokens is not supported for a model that caps its logits")
    if max(task.yes, task.no or 0) >= model.vocab_size:
        raise SetupError(f"the tokens that give the score must be below {model.vocab_size}, the vocabulary's size")
    return PoolingSpec(rule=PoolingRule(positions="last", at_once=False), answers=task)
