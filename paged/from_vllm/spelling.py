"""vLLM's other ways to write a flag, reduced to the plain one: underscores, dotted JSON keys, and a YAML file."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from paged_inference_engine.api import SetupError

from .values import tokens


def plain(arguments: list[str]) -> list[str]:
    """`--a_b.c 1 --a_b.d=x` becomes `--a-b={"c": 1, "d": "x"}`."""
    kept: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = iter(arguments)
    for argument in rest:
        name, equals, value = argument.partition("=")
        flag, *keys = name.split(".")
        if not (flag.startswith("-") and flag.lstrip("-")[:1].isalpha()) or " " in name:
            kept.append(argument)
        elif not keys:
            kept.append(flag.replace("_", "-") + equals + value)
        elif (text := value if equals else next(rest, None)) is None:
            raise SetupError(f"{name} needs a value")
        else:
            _set_key(objects.setdefault(flag.replace("_", "-"), {}), keys, text)
    return kept + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]


def _set_key(target: dict[str, Any], keys: list[str], text: str) -> None:
    """A last key that ends in + adds to a list."""
    *outer, last = keys
    for key in outer:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    if last.endswith("+"):
        earlier = target.get(last[:-1])
        target[last[:-1]] = [*(earlier if isinstance(earlier, list) else ()), *text.split(",")]
        return
    target[last] = text
    with suppress(ValueError):
        target[last] = json.loads(str(tokens(text).value))


def from_file(path: str) -> list[str]:
    """The flags that a `--config` file stands for. Its keys are their names."""
    try:
        config = yaml.safe_load(Path(path).read_bytes())  # which finds the encoding by the byte-order mark
    except OSError as error:
        raise SetupError(f"cannot read --config {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:  # its own text would quote the line, which may hold a key
        mark = getattr(error, "problem_mark", None)
        raise SetupError(f"--config {path} is not YAML" + (f": see line {mark.line + 1}" if mark else "")) from None
    if not isinstance(config, dict | None):
        raise SetupError(f"--config {path} must have lines such as `max-model-len: 4096`")
    return plain([_flag(name, value) for name, value in (config or {}).items() if value not in (None, [])])


def _flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    if isinstance(value, list):
        value = [each if isinstance(each, dict) else str(each) for each in value]
    return f"--{name}={json.dumps(value, default=str) if isinstance(value, dict | list) else value}"
