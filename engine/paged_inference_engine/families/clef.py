"""Cloudflare's Clef: a head that decides questions, in place of the backbone's own."""

from dataclasses import replace

from pydantic import ValidationError

from ..api import SetupError
from ..files.decision_head import HeadFiles
from ..files.json_files import problem_in, read_json
from ..spec.model import DecisionHeadSpec, ModelSpec
from .config import Config, Count, Size

LONGEST_PROMPT = 16384


class HeadConfig(Config):
    hidden_size: Size
    width: Size
    routing_layers: Count
    layers: Count
    heads: Size
    feedforward: Size


def with_decision_head(backbone: ModelSpec, files: HeadFiles) -> ModelSpec:
    try:
        c = HeadConfig.model_validate(read_json(files.config))
    except ValidationError as errors:
        raise SetupError(f"{files.config} {problem_in(errors)}") from None
    if c.hidden_size != backbone.hidden:
        raise SetupError(
            f"{files.config} has hidden_size {c.hidden_size}, but the model beside it has {backbone.hidden}"
        )
    if c.width % c.heads:
        raise SetupError(f"{files.config} has width {c.width}, which heads {c.heads} does not divide")
    head = DecisionHeadSpec(
        file=files.weights,
        width=c.width,
        heads=c.heads,
        feedforward=c.feedforward,
        option_layers=c.routing_layers,
        question_layers=c.layers,
    )
    return replace(backbone, decision_head=head, max_positions=min(backbone.max_positions, LONGEST_PROMPT))
