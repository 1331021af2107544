"""The format of one line of a batch's output. A reply can be gigabytes long, so no line is ever copied into memory."""

import codecs
import json
import mmap
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import msgspec

from .rows import ID_PREFIX, BatchRow

CHUNK_BYTES = 2**16

_OPENING = f'{{"id": "{ID_PREFIX}'.encode()  # every line starts with this


@dataclass(frozen=True, slots=True, kw_only=True)
class Response:
    """What a route answered. `body` is a file that holds its JSON."""

    status_code: int
    request_id: str
    system_fingerprint: str | None
    body: IO[bytes]


class Span(NamedTuple):
    """Where a line lies in its file, with its line feed."""

    start: int
    size: int


class _StoredBody(msgspec.Struct):
    model: str | None = None


class _StoredResponse(msgspec.Struct):
    body: _StoredBody
    system_fingerprint: str | None = None  # release 0.1.0 recorded none


class StoredLine(msgspec.Struct):
    """The fields that a later run needs. The decoder skips all the others without building them."""

    id: str
    custom_id: Any
    error: Any
    response: _StoredResponse | None


class ForeignLine(Exception):
    """`paged run-batch` did not write this line."""


_DECODER = msgspec.json.Decoder(StoredLine)


def write_line(file: IO[bytes], row: BatchRow, response: Response | None, error: dict[str, Any] | None) -> None:
    file.write(b'{"id": %b, "custom_id": %b, "response": ' % (_to_json(row.id), _to_json(row.custom_id)))
    if response:
        file.write(b'{"status_code": %d, ' % response.status_code)
        file.write(b'"request_id": %b, ' % _to_json(response.request_id))
        file.write(b'"system_fingerprint": %b, "body": ' % _to_json(response.system_fingerprint))
        response.body.seek(0)
        shutil.copyfileobj(response.body, file)
        file.write(b"}")
    else:
        file.write(b"null")
    file.write(b', "error": %b}\n' % _to_json(error))


def find_lines(file: IO[bytes]) -> Iterator[Span]:
    """Leaves out a byte-order mark before a line, which an editor may have added."""
    start = file.seek(0)
    while chunk := file.readline(CHUNK_BYTES):
        if chunk.startswith(codecs.BOM_UTF8):
            start += len(codecs.BOM_UTF8)
        while chunk and not chunk.endswith(b"\n"):
            chunk = file.readline(CHUNK_BYTES)
        end = file.tell()
        if end > start:
            yield Span(start, end - start)
        start = end


def read_line(file: IO[bytes], span: Span) -> StoredLine | None:
    """Returns None for a line that holds no answer: a blank one, or one of ours that a kill cut short."""
    page, offset = divmod(span.start, mmap.ALLOCATIONGRANULARITY)
    page_start = page * mmap.ALLOCATIONGRANULARITY
    with (
        mmap.mmap(file.fileno(), offset + span.size, offset=page_start, access=mmap.ACCESS_READ) as mapped,
        memoryview(mapped)[offset:] as text,
    ):
        try:
            stored = _DECODER.decode(text)
        except (msgspec.ValidationError, UnicodeDecodeError, RecursionError):
            raise ForeignLine from None
        except msgspec.DecodeError:
            opening = bytes(text[: len(_OPENING)]).rstrip(b"\r\n")
            if opening.isspace() or _OPENING.startswith(opening):
                return None
            raise ForeignLine from None
        is_whole = text[-1:] == b"\n"
    if not stored.id.startswith(ID_PREFIX):
        raise ForeignLine
    return stored if is_whole else None


def copy_line(source: IO[bytes], span: Span, target: IO[bytes]) -> None:
    source.seek(span.start)
    for copied in range(0, span.size, CHUNK_BYTES):
        target.write(source.read(min(CHUNK_BYTES, span.size - copied)))


def _to_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()
