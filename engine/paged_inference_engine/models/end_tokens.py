"""The tokens that end a reply. A model names them in up to three places, and each is sometimes the only right one."""

from pathlib import Path

from .spec import Config, read_json, read_optional


def read_end_tokens(folder: Path, vocab_size: int) -> tuple[int, ...]:
    listed: list[object] = []
    for name in ("config.json", "generation_config.json"):
        ids = read_optional(folder / name).get("eos_token_id")
        listed += ids if isinstance(ids, list) else [ids]
    listed.append(_named_by_tokenizer(folder))
    return tuple(dict.fromkeys(token for token in listed if isinstance(token, int) and 0 <= token < vocab_size))


def _named_by_tokenizer(folder: Path) -> int | None:
    """A chat model that was tuned from a base model often has its end of turn only here."""
    config = read_tokenizer_config(folder)
    token = config.get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    added = {entry["content"]: int(id) for id, entry in (config.get("added_tokens_decoder") or {}).items()}
    if text and text not in added and (path := folder / "tokenizer.json").exists():  # slow to read, so it comes last
        added = {entry["content"]: entry["id"] for entry in read_json(path).get("added_tokens") or ()}
    return added.get(text)


def read_tokenizer_config(folder: Path) -> Config:
    return read_optional(folder / "special_tokens_map.json") | read_optional(folder / "tokenizer_config.json")
