"""The types of settings whose text has to be read: JSON objects and lists."""

import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

_JSON_LIST = re.compile(r"""\s*\[\s*["'{\]]""")  # An IPv6 address, such as [::1], does not match.


def parse_json(value: object) -> Any:
    """Parses a text. Any other value has been parsed already, as one from a YAML file has."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})") from None


def several(value: object) -> list[Any]:
    """Reads a list. A text that opens as a JSON list does must be one. Any other text is one value, as it stands."""
    if value is None or value == "":
        return []
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, str) and _JSON_LIST.match(value):
        return list(parse_json(value))
    return [value]


def _split_at_commas(value: object) -> list[str]:
    """Reads a list whose entries hold no commas or spaces, so that either can separate them."""
    return [word for entry in several(value) for word in str(entry).replace(",", " ").split()]


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it must not be empty")
    return text


def _not_empty(texts: list[str]) -> list[str]:
    if not texts:
        raise ValueError("it must not be empty")
    return texts


Text = Annotated[str, AfterValidator(_not_blank)]
Texts = Annotated[list[Text], BeforeValidator(several)]
OneOrMoreTexts = Annotated[Texts, AfterValidator(_not_empty)]
Words = Annotated[list[str], BeforeValidator(_split_at_commas)]
JsonObject = Annotated[dict[str, Any] | None, BeforeValidator(parse_json)]
