"""The sampling that a model's authors recommend, for the fields that a request leaves out."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from paged_inference_engine.api import Sampling, SetupError
from paged_inference_engine.files.json_files import read_optional

FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def sampling_defaults(model_dir: Path) -> dict[str, Any]:
    """Keywords for `Sampling`, from `generation_config.json`."""
    path = model_dir / "generation_config.json"
    config = read_optional(path)
    defaults = {name: config[name] for name in FIELDS if config.get(name) is not None}
    if config.get("do_sample") is False:
        defaults["temperature"] = 0
    try:
        Sampling(**defaults)
    except ValidationError as error:
        first = error.errors()[0]
        raise SetupError(f"{path}: {first['loc'][0]}: {first['msg']}") from None
    return defaults
