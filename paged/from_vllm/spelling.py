"""vLLM's other ways to write a flag's name, reduced to the plain one: underscores, and dotted JSON keys."""

import json
from typing import Any

from paged_inference_engine.api import SetupError

from .values import expand_multiple


def plain(arguments: list[str]) -> list[str]:
    """Rewrites `--a_b.c 1 --a_b.d=x` as `--a-b={"c": 1, "d": "x"}`, which argparse can read."""
    kept: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = iter(arguments)
    for argument in rest:
        name, equals, value = argument.partition("=")
        if not _is_flag(name):
            kept.append(argument)
            continue
        flag, keys = split_name(name)
        if not keys:
            kept.append(flag + equals + value)
            continue
        text = value if equals else next(rest, None)
        if text is None:
            raise SetupError(f"{name} needs a value")
        set_key(objects.setdefault(flag, {}), keys, text)
    return kept + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]


def split_name(name: str) -> tuple[str, list[str]]:
    """Returns a flag with hyphens for its underscores, and the JSON keys that follow it after dots."""
    flag, *keys = name.split(".")
    return flag.replace("_", "-"), keys


def set_key(target: dict[str, Any], keys: list[str], text: str) -> None:
    """Sets a key inside nested objects. A last key that ends in + adds to a list."""
    *outer, last = keys
    for key in outer:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]

    if last.endswith("+"):
        key = last.removesuffix("+")
        if not isinstance(target.get(key), list):
            target[key] = []
        target[key] += text.split(",")
        return
    try:
        target[last] = json.loads(expand_multiple(text))
    except ValueError:  # vLLM takes a word that is not JSON, such as `ngram`, for a string.
        target[last] = text


def _is_flag(name: str) -> bool:
    """Tells a flag from a value, which may be a negative number or a text that starts with a hyphen."""
    return name.startswith("-") and name.lstrip("-")[:1].isalpha() and " " not in name
