"""The tokens that end a reply. A model names them in up to three places, and each is sometimes the only right one."""

from pathlib import Path

from ..api import SetupError
from .json_files import Json, read_json, read_optional


def read_end_tokens(folder: Path, vocab_size: int) -> tuple[int, ...]:
    listed = [*_listed_in(folder / "config.json"), *_listed_in(folder / "generation_config.json")]
    tokens = [*listed, _named_by_tokenizer(folder)]
    return tuple(dict.fromkeys(token for token in tokens if token is not None and 0 <= token < vocab_size))


def _listed_in(path: Path) -> list[int]:
    """A multimodal model keeps its language model's keys in `text_config`."""
    config, tokens = read_optional(path), []
    for keys in config, config.get("text_config"):
        given = keys.get("eos_token_id") if isinstance(keys, dict) else None
        for token in given if isinstance(given, list) else [given]:
            if isinstance(token, int) or (isinstance(token, float) and token.is_integer()):
                tokens.append(int(token))
            elif token is not None:
                raise SetupError(f"{path} has a bad eos_token_id, {token!r}: must be a whole number")
    return tokens


def _named_by_tokenizer(folder: Path) -> int | None:
    """A chat model that was tuned from a base model often has its end of turn only here."""
    config = read_tokenizer_config(folder)
    token = config.get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    added = {entry["content"]: int(id) for id, entry in (config.get("added_tokens_decoder") or {}).items()}
    if text and text not in added and (path := folder / "tokenizer.json").exists():  # slow to read, so it comes last
        added = {entry["content"]: entry["id"] for entry in read_json(path).get("added_tokens") or ()}
    return added.get(text)


def read_tokenizer_config(folder: Path) -> Json:
    return read_optional(folder / "special_tokens_map.json") | read_optional(folder / "tokenizer_config.json")
