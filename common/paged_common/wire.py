"""Messages as msgpack, one to a frame. Whatever arrives is checked against its types.

Protocol 2 is `[2, kind, {name: value}]`, and names that the reader does not know are ignored. Protocol 1, that of
release 0.1.0, is `[1, kind, *values]` and has no room for more. A link opens in protocol 1. The frontend moves on to 2
if the `Welcome` offers it, and the worker answers in whichever it last heard.
"""

from dataclasses import asdict
from functools import cache
from typing import Any, get_args

import msgpack
from pydantic import TypeAdapter

from paged_inference_engine.api import Sampling, Stats

from .messages import LinkMessage, TokenFilter, Welcome

FIRST_PROTOCOL, PROTOCOL = 1, 2
MAX_BYTES = 256 * 2**20  # above the largest `Submit`: 2**24 tokens, and the grammar for a whole HTTP body

_KINDS = {kind.__name__: kind for kind in get_args(LinkMessage)}
_FIRST_FIELDS = {
    "Hello": (),
    "Ping": (),
    "Submit": ("id", "tokens", "prompt_len", "sampling", "score_from", "grammar", "solo"),
    "Abort": ("id",),
    "Proceed": ("id",),
    "Welcome": ("boot", "pid", "model", "fingerprint", "info", "stats"),
    "Report": ("rows", "submits", "stats"),
    "Accepted": ("id",),
    "Refused": ("id", "reason", "param"),
    "Returned": ("ids",),
    "Goodbye": ("reason", "draining"),
}
_LATER_FIELDS = "later_fields"  # of a `Welcome` in protocol 1. They travel in `info`, where 0.1.0 ignores unknown keys


class BadMessage(Exception):
    """The text is safe to log: it never quotes the message."""


def encode(message: LinkMessage, protocol: int = PROTOCOL) -> bytes:
    kind, fields = type(message).__name__, dict(vars(message))
    if isinstance(stats := fields.get("stats"), Stats):
        fields["stats"] = stats._asdict()
    if protocol != FIRST_PROTOCOL:
        return msgpack.packb((protocol, kind, fields), default=_plain)
    if isinstance(message, Welcome):
        later = {name: value for name, value in fields.items() if name not in _FIRST_FIELDS[kind]}
        fields["info"] = asdict(message.info) | {_LATER_FIELDS: later}
    return msgpack.packb((protocol, kind, *(fields[name] for name in _FIRST_FIELDS[kind])), default=_plain)


def decode(frame: bytes) -> tuple[LinkMessage, int]:
    """The message, and the protocol that it came in."""
    try:
        protocol, kind, *values = msgpack.unpackb(frame, strict_map_key=False)
        if protocol == PROTOCOL:
            (fields,) = values
        elif protocol == FIRST_PROTOCOL:
            fields = dict(zip(_FIRST_FIELDS[kind], values, strict=True))
            if kind == "Welcome":
                fields |= dict(fields["info"]).get(_LATER_FIELDS, {})
        else:
            known = f"{FIRST_PROTOCOL} or {PROTOCOL}"
            raise BadMessage(f"it speaks protocol version {protocol:d}, not {known}: run one release on both sides")
        return _checker(_KINDS[kind]).validate_python(fields), protocol
    except (ValueError, TypeError, LookupError, msgpack.UnpackException):
        raise BadMessage("it sent a malformed message") from None


@cache
def _checker(kind: type[LinkMessage]) -> TypeAdapter[LinkMessage]:
    return TypeAdapter(kind)


def _plain(value: Any) -> dict[str, Any]:
    if isinstance(value, Sampling):
        return value.model_dump(exclude_defaults=True)
    return vars(value) if isinstance(value, TokenFilter) else asdict(value)  # which would copy it token by token
