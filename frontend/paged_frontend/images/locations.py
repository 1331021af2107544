"""Finds where an image's file is. Every chat API takes the spellings of all of them."""

import binascii
import re
from collections.abc import Mapping
from typing import Any

from paged_common.images.header import BadImage

from ..chat.images import ImageSource

IMAGE_TYPES = "image_url", "input_image", "image"  # of a content part, in chat completions, Responses and Messages
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_ESCAPES = {f"%{ord(letter):02X}".encode(): letter.encode() for letter in "+/=\r\n\t "}
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def locate(source: ImageSource) -> bytes | str:
    """Returns the file if the request holds it, and otherwise its URL."""
    part = source.part
    inner = part["source"] if isinstance(part.get("source"), Mapping) else {}
    if isinstance(part.get("image"), bytes):  # Only `LLM` can be given these.
        return part["image"]
    if inner.get("type") == "base64" and isinstance(inner.get("data"), str):
        return _from_base64(inner["data"], source.place)
    url: Any = part.get("image_url") or inner.get("url")
    if isinstance(url, Mapping):
        url = url.get("url")
    if not isinstance(url, str):
        if part.get("file_id") or inner.get("file_id"):
            raise BadImage(source.place, "nothing is stored, so file_id is not supported: send the image itself")
        wanted = "a source with base64 data or a URL" if part["type"] == "image" else "a URL in image_url"
        raise BadImage(source.place, f"a part of the type {part['type']} needs {wanted}")
    if opening := _DATA_URL.match(url):
        return _from_base64(url[opening.end() :], source.place)
    return url


def refuses_shrinking(source: ImageSource) -> bool:
    """Says whether the client wants an error in place of an image that is scaled down, as Anthropic's API offers."""
    transformations = source.part.get("transformations")
    return isinstance(transformations, Mapping) and transformations.get("oversized_image") == "error"


def _from_base64(text: str, place: str) -> bytes:
    """Takes either alphabet, with padding or without, in lines as `base64` writes it, and escaped as in a URL."""
    letters = text.encode(errors="replace")
    if b"%" in letters:  # `urllib`'s own function would take 200 bytes of memory for each escape.
        for escape, letter in _ESCAPES.items():
            letters = letters.replace(escape, letter).replace(escape.lower(), letter)
    letters = letters.translate(_FROM_URL_SAFE, delete=b"\r\n\t ").rstrip(b"=")
    try:
        return binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)
    except binascii.Error:
        raise BadImage(place, "its data is not valid base64") from None
