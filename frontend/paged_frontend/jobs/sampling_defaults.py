"""Reads the sampling that a model's authors recommend, for the fields that a request leaves out."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from paged_inference_engine.api import Sampling, SetupError
from paged_inference_engine.files.json_files import Json, read_optional

FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def sampling_defaults(model_dir: Path) -> dict[str, Any]:
    """Returns keywords for `Sampling`, from `generation_config.json`."""
    path = model_dir / "generation_config.json"
    return read_defaults(read_optional(path), source=str(path))


def read_defaults(config: Json, source: str, fields: Iterable[str] = FIELDS) -> dict[str, Any]:
    defaults = {name: config[name] for name in fields if config.get(name) is not None}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    try:
        Sampling(**defaults)
    except ValidationError as error:
        first = error.errors()[0]
        raise SetupError(f"{source}: {first['loc'][0]}: {first['msg']}") from None
    return defaults
