"""JSON from outside, made into values that everything after can trust: bounded in depth, finite and encodable."""

import json
import json.scanner
import math
from typing import Any

from pydantic_core import from_json

from paged_inference_engine.api import RequestError

MAX_DEPTH = 64
QUICK_VALUES = 100_000  # that the C parser reads in one go, holding the GIL throughout


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def parse(text: str) -> Any:
    """As `json.loads`, but other threads can run meanwhile if it will take long."""
    if text.count(",") + text.count("[") <= QUICK_VALUES:
        return json.loads(text)
    decoder: Any = json.JSONDecoder()
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder.decode(text)


def json_value(text: str, unfinished: bool = False) -> Any:
    """Raises ValueError unless it is sound."""
    try:
        value = from_json(text, allow_partial=True) if unfinished else parse(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    check_json(value)
    return value


def json_object(text: str, unfinished: bool = False) -> dict[str, Any] | None:
    """None unless it is a sound object."""
    try:
        value = json_value(text, unfinished)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def check_json(value: Any, path: tuple[str | int, ...] = ()) -> None:
    if isinstance(value, str):
        try:
            value.isascii() or value.encode()
        except UnicodeEncodeError:
            raise _fault(path, "has a lone surrogate, which is not text") from None
    elif isinstance(value, float) and not math.isfinite(value):
        raise _fault(path, "must be a finite number")
    elif isinstance(value, dict | list):
        if len(path) == MAX_DEPTH:
            raise _fault(path[:1], f"is nested more than {MAX_DEPTH} levels deep")
        if isinstance(value, dict):
            check_json("".join(value), path)
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(child, int):
                check_json(child, (*path, key))


def _fault(path: tuple[str | int, ...], problem: str) -> RequestError:
    param = ".".join(map(str, path))[:200] or "body"
    return RequestError(f"{param} {problem}", param)
