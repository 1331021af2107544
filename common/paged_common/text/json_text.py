"""Makes JSON from outside into values that all later code can trust: bounded in depth, finite and encodable."""

import json
import json.scanner
import math
from typing import Any

import msgspec
from pydantic_core import from_json

from paged_inference_engine.api import RequestError

MAX_DEPTH = 64
QUICK_PARTS = 100_000  # A compiled parser builds this many keys and arrays in about 0.04 s.

Location = tuple[str | int, ...]  # the keys and indexes that lead to a value


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def json_value(text: str | bytes, unfinished: bool = False) -> Any:
    """Parses the text, or raises `ValueError`. An `unfinished` text gives the values that it has completed."""
    data = text.encode() if isinstance(text, str) else text  # a lone surrogate is a ValueError only in this step
    is_quick = unfinished or data.count(b":") + data.count(b"[") <= QUICK_PARTS
    value = from_json(data, allow_partial=unfinished) if is_quick else _parse_in_python(data)
    check_json(value)
    return value


def _parse_in_python(data: bytes) -> Any:
    """Lets other threads run meanwhile. The compiled parsers all hold the GIL, for 0.2 s on 499,000 keys."""
    decoder: Any = json.JSONDecoder()
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    try:
        msgspec.json.decode(data, type=msgspec.Raw)  # This builds nothing, and refuses lone surrogates.
        return decoder.decode(data.decode())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def json_object(text: str, unfinished: bool = False) -> dict[str, Any] | None:
    """Parses the text, and returns None unless it is a sound object."""
    try:
        value = json_value(text, unfinished)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def check_json(value: Any, location: Location = ()) -> None:
    """Refuses what the parser lets through: numbers that are not finite, such as 1e999, and deep nesting."""
    if isinstance(value, float) and not math.isfinite(value):
        raise _fault(location, "must be a finite number")
    if not isinstance(value, dict | list):
        return
    if len(location) == MAX_DEPTH:
        raise _fault(location[:1], f"is nested more than {MAX_DEPTH} levels deep")
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        if not isinstance(child, (int, str)):
            check_json(child, (*location, key))


def _fault(location: Location, problem: str) -> RequestError:
    param = ".".join(map(str, location))[:200] or "body"
    return RequestError(f"{param} {problem}", param)
