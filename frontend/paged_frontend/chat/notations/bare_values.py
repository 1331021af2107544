"""Between tags, a string has no quotes and any other value is JSON. So only the schema tells 42 from "42"."""

from typing import Any

from paged_common.text.json_text import json_value, to_json

from ..schema import Schema, type_of
from .plain_json import PYTHON_WORDS


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def is_written_as_json(schema: Schema) -> bool:
    """Says whether a grammar has the value written as JSON, with quotes even if it is a string."""
    return schema.is_enforced and bool(schema.assertions) and not schema.is_text()


def typed(text: str, types: frozenset[str], is_json: bool) -> Any:
    """Converts a value to one of its types. What fits none of them stays text, for the client to refuse."""
    try:
        value = json_value(PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    return value if is_json or type_of(value) in types - {"string"} else text
