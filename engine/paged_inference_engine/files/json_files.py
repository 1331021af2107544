"""Reads JSON objects from a model folder."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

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


def problem_in(errors: ValidationError) -> str:
    """Describes the first error, with its key, in words that can follow the file's name."""
    error = errors.errors()[0]
    key = ".".join(map(str, error["loc"]))
    reason = error["msg"].removeprefix("Value error, ")
    if error["type"] == "missing":
        return f"lacks {key!r}"
    if error["type"] == "literal_error":
        return f"has {key} {error['input']!r}, which is not supported; supported: {error['ctx']['expected']}"
    if not key:  # A check of several keys names them itself.
        return reason
    return f"has a bad {key}, {error['input']!r}: {reason[0].lower()}{reason[1:]}"
