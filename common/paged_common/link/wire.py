"""Messages as msgpack, one to a frame. Whatever arrives is checked against its types.

A frame is `[version, kind, {name: value}]`, and names that the reader does not know are ignored.
"""

from dataclasses import asdict
from functools import cache
from typing import Any, get_args

import msgpack
from pydantic import TypeAdapter

from paged_inference_engine.api import Sampling, Stats

from .messages import LinkMessage, TokenFilter

PROTOCOL = 3
MAX_BYTES = 256 * 2**20  # above the largest `Submit`: 2**24 tokens, and the grammar for a whole HTTP body

_KINDS = {kind.__name__: kind for kind in get_args(LinkMessage)}


class BadMessage(Exception):
    """The text is safe to log: it never quotes the message."""


def encode(message: LinkMessage) -> bytes:
    kind, fields = type(message).__name__, dict(vars(message))
    if isinstance(stats := fields.get("stats"), Stats):
        fields["stats"] = stats._asdict()
    return msgpack.packb((PROTOCOL, kind, fields), default=_plain)


def decode(frame: bytes) -> LinkMessage:
    try:
        protocol, kind, *values = msgpack.unpackb(frame, strict_map_key=False)
        if protocol != PROTOCOL:
            raise BadMessage(f"it speaks protocol version {protocol:d}, not {PROTOCOL}: run one release on both sides")
        (fields,) = values
        return _checker(_KINDS[kind]).validate_python(fields)
    except (ValueError, TypeError, LookupError, msgpack.UnpackException):
        raise BadMessage("it sent a malformed message") from None


@cache
def _checker(kind: type[LinkMessage]) -> TypeAdapter[LinkMessage]:
    return TypeAdapter(kind)


def _plain(value: Any) -> dict[str, Any]:
    if isinstance(value, Sampling):
        return value.model_dump(exclude_defaults=True)
    return vars(value) if isinstance(value, TokenFilter) else asdict(value)  # which would copy it token by token
