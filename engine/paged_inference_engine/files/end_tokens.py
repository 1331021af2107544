"""Reads the tokens that end a reply. A model names them in up to three files, which do not always agree."""

from pathlib import Path

from ..api import SetupError
from .json_files import Json, read_optional


def read_end_tokens(folder: Path, vocab_size: int) -> tuple[int, ...]:
    """Returns the end tokens of generation_config.json, or else of config.json, and always the tokenizer's.

    A model that was given a new vocabulary often keeps an old id in config.json, which is then an ordinary word. So
    where generation_config.json names end tokens, any other in config.json counts only if it is a special token.
    """
    from_config = _listed_in(folder / "config.json")
    from_generation_config = _listed_in(folder / "generation_config.json")
    if from_generation_config and not set(from_config) <= set(from_generation_config):
        trusted = {*from_generation_config, *_special_ids(folder)}
        from_config = [token for token in from_config if token in trusted]
    tokens = [*from_config, *from_generation_config, _named_by_tokenizer(folder)]
    return tuple(dict.fromkeys(token for token in tokens if token is not None and 0 <= token < vocab_size))


def read_tokenizer_config(folder: Path) -> Json:
    return read_optional(folder / "special_tokens_map.json") | read_optional(folder / "tokenizer_config.json")


def _listed_in(path: Path) -> list[int]:
    """Returns the `eos_token_id` of a file. A multimodal model keeps its language model's keys in `text_config`."""
    config = read_optional(path)
    tokens = []
    for keys in config, config.get("text_config"):
        given = keys.get("eos_token_id") if isinstance(keys, dict) else None
        for token in given if isinstance(given, list) else [given]:
            if isinstance(token, int) or (isinstance(token, float) and token.is_integer()):
                tokens.append(int(token))
            elif token is not None:
                raise SetupError(f"{path} has a bad eos_token_id, {token!r}: must be a whole number")
    return tokens


def _named_by_tokenizer(folder: Path) -> int | None:
    """Returns the tokenizer's `eos_token`. A chat model that was tuned from a base model often names it only there."""
    config = read_tokenizer_config(folder)
    token = config.get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    if not text:
        return None
    for entry in _added_in_config(config):
        if entry["content"] == text:
            return entry["id"]
    tokenizer = read_optional(folder / "tokenizer.json")  # This file is slow to read, so it comes last.
    for entry in tokenizer.get("added_tokens") or ():
        if entry["content"] == text:
            return entry["id"]
    vocabulary = tokenizer.get("model", {}).get("vocab")
    return vocabulary.get(text) if isinstance(vocabulary, dict) else None


def _special_ids(folder: Path) -> set[int]:
    added = _added_in_config(read_tokenizer_config(folder))
    added += read_optional(folder / "tokenizer.json").get("added_tokens") or ()
    return {entry["id"] for entry in added if entry.get("special")}


def _added_in_config(config: Json) -> list[Json]:
    """Returns the added tokens of tokenizer_config.json in the form that tokenizer.json gives them."""
    return [entry | {"id": int(id)} for id, entry in (config.get("added_tokens_decoder") or {}).items()]
