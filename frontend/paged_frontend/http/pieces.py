"""Writes JSON in pieces. A reply can be gigabytes long, so its long arrays are made only as they are written."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar, cast

from pydantic_core import to_json

T = TypeVar("T")
Pieces = Iterable[bytes]

_GAP = secrets.token_hex(16)  # stands for a deferred value. No text can spell it, since it never leaves the process
_WRITTEN_GAP = to_json(_GAP)


class _Deferred:
    def __init__(self, write: Callable[[], Pieces]) -> None:
        self.write = write


def lazy(items: Iterable[T], at_once: int = 64) -> list[T]:
    """Returns a stand-in for a list of the items. Only `json_pieces` can write it, and only once."""
    return cast(list[T], _Deferred(lambda: _array(iter(items), at_once)))


def later(make: Callable[[], T]) -> T:
    """Returns a stand-in for a value that is not known until all before it has been written."""
    return cast(T, _Deferred(lambda: json_pieces(make())))


def json_pieces(value: object, frame: bytes = b"%b") -> Pieces:
    """Writes the value into the frame. If it holds no stand-in, the result is one piece."""
    text, deferred = _with_gaps(value)
    return _filled(frame % text, deferred) if deferred else (frame % text,)


def _with_gaps(value: object) -> tuple[bytes, list[_Deferred]]:
    deferred: list[_Deferred] = []

    def leave_gap(part: _Deferred) -> str:
        deferred.append(part)
        return _GAP

    return to_json(value, fallback=leave_gap), deferred


def _filled(text: bytes, deferred: list[_Deferred]) -> Iterator[bytes]:
    first, *rest = text.split(_WRITTEN_GAP)
    yield first
    for part, after in zip(deferred, rest, strict=True):
        yield from part.write()
        yield after


def _array(items: Iterator[Any], at_once: int) -> Iterator[bytes]:
    yield b"["
    separator = b""
    while batch := list(islice(items, at_once)):
        text, deferred = _with_gaps(batch)
        yield from _filled(separator + text[1:-1], deferred)
        separator = b","
    yield b"]"
