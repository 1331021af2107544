"""Reads the tokens that a model must never sample, such as the placeholders for images."""

from pathlib import Path
from typing import NamedTuple

from ..api import SetupError
from .json_files import read_optional


class SuppressedTokens(NamedTuple):
    always: tuple[int, ...] = ()
    at_start: tuple[int, ...] = ()  # These may not be the first token of a reply.


def read_suppressed_tokens(folder: Path, vocab_size: int) -> SuppressedTokens:
    """Follows Transformers: config.json counts only where there is no generation_config.json."""
    path = folder / "generation_config.json"
    if not path.exists():
        path = folder / "config.json"
    config = read_optional(path)

    def listed(key: str) -> tuple[int, ...]:
        tokens = config.get(key) or []
        if not isinstance(tokens, list) or not all(type(token) is int for token in tokens):
            raise SetupError(f"{path} has a bad {key}: it must be a list of token ids")
        return tuple(sorted({token for token in tokens if 0 <= token < vocab_size}))

    return SuppressedTokens(always=listed("suppress_tokens"), at_start=listed("begin_suppress_tokens"))
