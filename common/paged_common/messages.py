"""The wire between a frontend and a worker: one msgpack array a frame, `[PROTOCOL, kind, *fields]`.

A frontend says `Hello` and nothing more until the `Welcome`. Whatever arrives is checked against the types below.
"""

import hashlib
import json
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgpack
from pydantic import TypeAdapter

from paged_inference_engine.api import Count, Finish, Info, Logprob, Sampling, Stats, TokenId
from paged_inference_engine.files.json_files import read_optional

PROTOCOL = 1
MAX_BYTES = 256 * 2**20  # above the largest `Submit`: 2**24 tokens, and the grammar for a whole HTTP body

BEAT_SECONDS = 0.25  # each side speaks at least this often
WORKER_SILENCE_SECONDS = 3.0  # a frontend gives up on a worker
FRONTEND_SILENCE_SECONDS = 4.0  # a worker gives up on a frontend


# From a frontend.


class Hello(NamedTuple):
    pass


class Ping(NamedTuple):
    pass


class Submit(NamedTuple):
    """New and resumed requests look alike: `tokens` is the prompt, then whatever was generated so far."""

    id: str  # never reused, not even to resume
    tokens: list[TokenId]
    prompt_len: Count
    sampling: Sampling
    score_from: Count | None = None
    grammar: str | None = None
    solo: bool = False  # suspected of crashing workers: run it alone until it gains a token


class Abort(NamedTuple):
    id: str


class Proceed(NamedTuple):
    """Answers the `Accepted` of a solo run: a crash loses unread messages, and the frontend must know who ran."""

    id: str


# From a worker.


class Welcome(NamedTuple):
    boot: str  # differs for every start of a worker
    pid: int
    model: str
    fingerprint: str
    info: Info
    stats: Stats


# The fields of the engine's `Update`. A plain tuple is checked without calling Python, which counts at one per token.
Row = tuple[str, int, list[TokenId], list[Logprob] | None, Finish | None, int, str | None]


class Report(NamedTuple):
    """One step's news for this frontend. With no rows, it is the heartbeat."""

    rows: list[Row]
    submits: int  # how many of this link's submits the stats include
    stats: Stats  # its counters hold only what no link has been told yet, so frontends can add them up


class Accepted(NamedTuple):
    """The engine has it. Sent only where that is in doubt: for a grammar, and for a solo run."""

    id: str


class Refused(NamedTuple):
    id: str
    reason: str
    param: str


class Returned(NamedTuple):
    """The worker has dropped these, to make way for a solo run. Submit them again."""

    ids: list[str]


class Goodbye(NamedTuple):
    """The link is over, and the worker has not crashed."""

    reason: str
    draining: bool = False


Message = Hello | Ping | Submit | Abort | Proceed | Welcome | Report | Accepted | Refused | Returned | Goodbye
KINDS = {kind.__name__: kind for kind in get_args(Message)}


class BadMessage(Exception):
    """The text is safe to log: it never quotes the message."""


def encode(message: Message) -> bytes:
    return msgpack.packb((PROTOCOL, type(message).__name__, *message), default=_plain)


def decode(frame: bytes) -> Message:
    try:
        protocol, kind, *fields = msgpack.unpackb(frame, strict_map_key=False)
        if protocol != PROTOCOL:
            raise BadMessage(f"it speaks protocol version {protocol:d}, not {PROTOCOL}: run one release on both sides")
        return _checker(KINDS[kind]).validate_python(fields)
    except (ValueError, TypeError, LookupError, msgpack.UnpackException):
        raise BadMessage("it sent a malformed message") from None


def fingerprint(model_dir: Path) -> str:
    """Equal for the same architecture and vocabulary, wherever the files lie. A frontend never sees the weights."""
    config, tokenizer = read_optional(model_dir / "config.json"), model_dir / "tokenizer.json"
    vocabulary = tokenizer.read_bytes().replace(b"\r", b"") if tokenizer.exists() else b""
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode() + vocabulary).hexdigest()[:16]


@cache
def _checker(kind: type[Message]) -> TypeAdapter[Message]:
    return TypeAdapter(kind)


def _plain(value: Any) -> dict[str, Any]:
    return value.model_dump(exclude_defaults=True) if isinstance(value, Sampling) else asdict(value)
