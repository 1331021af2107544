"""A model with other inputs keeps the config of its text model inside its own."""

from collections.abc import Callable
from dataclasses import replace

from ..files.json_files import Json
from ..spec.model import ModelSpec
from .config import Stored


class MultimodalConfig(Stored):
    text_config: Json
    tie_word_embeddings: bool = False


def text_of(config: Json, family: Callable[[Json], ModelSpec]) -> ModelSpec:
    keys = MultimodalConfig.model_validate(config)
    text = family(keys.text_config)
    tied_head = keys.tie_word_embeddings or text.tied_head
    return replace(text, dtype=keys.stored_dtype or text.dtype, tied_head=tied_head)
