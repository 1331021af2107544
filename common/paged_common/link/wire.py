"""Encodes messages as msgpack, one to a frame. Whatever arrives is checked against its types.

A frame is `[version, kind, {name: value}]`, and names that the reader does not know are ignored. Every version starts
with that number, so two releases that cannot talk can at least say why.
"""

from typing import Any, get_args

from msgspec import DecodeError, Raw, Struct
from msgspec.msgpack import Decoder, Encoder

from paged_inference_engine.api import Sampling

from .messages import LinkMessage

PROTOCOL = 4
MAX_BYTES = 256 * 2**20  # The largest `Submit` has 2**24 tokens, and the grammar for a whole HTTP body.


class BadMessage(Exception):
    """Ends a link. The text is safe to log, because it never quotes the message."""


class _Envelope(Struct, array_like=True):
    protocol: int
    kind: str = ""
    fields: Raw = Raw()


def _dump_sampling(sampling: Sampling) -> dict[str, Any]:
    """Encodes the one pydantic model on the wire, which msgspec does not know."""
    return sampling.model_dump(exclude_defaults=True)


def _load_sampling(kind: type[Sampling], fields: Any) -> Sampling:
    return kind.model_validate(fields)


_ENCODER = Encoder(enc_hook=_dump_sampling)
_ENVELOPE_DECODER = Decoder(_Envelope)
_DECODERS: dict[str, Decoder[LinkMessage]] = {
    kind.__name__: Decoder(kind, dec_hook=_load_sampling) for kind in get_args(LinkMessage)
}


def encode(message: LinkMessage) -> bytes:
    return _ENCODER.encode((PROTOCOL, type(message).__name__, message))


def decode(frame: bytes) -> LinkMessage:
    try:
        envelope = _ENVELOPE_DECODER.decode(frame)
        if envelope.protocol != PROTOCOL:
            raise BadMessage(
                f"it speaks protocol version {envelope.protocol}, not {PROTOCOL}: run one release on both sides"
            )
        return _DECODERS[envelope.kind].decode(envelope.fields)
    except (DecodeError, KeyError, UnicodeDecodeError, RecursionError):
        raise BadMessage("it sent a malformed message") from None
