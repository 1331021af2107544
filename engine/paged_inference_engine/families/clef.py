"""Describes Cloudflare's Clef, which has a head that decides questions in place of the backbone's own."""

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
        keys = HeadConfig.model_validate(read_json(files.config))
    except ValidationError as errors:
        raise SetupError(f"{files.config} {problem_in(errors)}") from None
    if keys.hidden_size != backbone.hidden:
        raise SetupError(
            f"{files.config} has hidden_size {keys.hidden_size}, but the model beside it has {backbone.hidden}"
        )
    if keys.width % keys.heads:
        raise SetupError(f"{files.config} has width {keys.width}, which heads {keys.heads} does not divide")
    head = DecisionHeadSpec(
        file=files.weights,
        width=keys.width,
        heads=keys.heads,
        feedforward=keys.feedforward,
        option_layers=keys.routing_layers,
        question_layers=keys.layers,
    )
    return replace(backbone, decision_head=head, max_positions=min(backbone.max_positions, LONGEST_PROMPT))
