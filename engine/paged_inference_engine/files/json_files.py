"""JSON objects from a model folder."""

import json
from pathlib import Path
from typing import Any

from ..api import SetupError

Json = dict[str, Any]


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def read_optional(path: Path) -> Json:
    return read_json(path) if path.exists() else {}
