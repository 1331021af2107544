"""A request's bytes to JSON that everything after can trust: bounded, finite and encodable."""

import gzip
import io
import json
import zlib
from typing import Any

import zstandard

from paged_common.text.json_text import MAX_DEPTH, check_json, parse

from .errors import ApiError

MAX_BODY = 32 * 2**20
# 32 MiB of tiny values would take gigabytes of memory.
MAX_OBJECTS, MAX_STRINGS, MAX_VALUES = 100_000, 500_000, 2_000_000
MAX_ZSTD_WINDOW = 8 * 2**20


def check_size(size: int) -> None:
    if size > MAX_BODY:
        raise ApiError(413, f"the body is larger than {MAX_BODY >> 20} MiB")


def read_body(data: bytes, encoding: str) -> dict[str, Any]:
    data = _decompress(data, encoding)
    check_size(len(data))
    _check_counts(data)
    try:
        value = parse(data.decode(json.detect_encoding(data), "surrogatepass"))
    except RecursionError:
        raise ApiError(400, f"the body is nested more than {MAX_DEPTH} levels deep") from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    check_json(value)
    return value


def _check_counts(data: bytes) -> None:
    """By punctuation, since parsing is the work that is to be spared. A key is a string too."""
    objects, values = data.count(b"{"), data.count(b",") + data.count(b"[")
    strings = (data.count(b'"') - data.count(b'\\"')) // 2
    if objects > MAX_OBJECTS or strings > MAX_STRINGS or values > MAX_VALUES:
        limits = f"{MAX_OBJECTS} JSON objects, {MAX_STRINGS} strings or {MAX_VALUES} values"
        raise ApiError(413, f"the body has more than {limits}")


def _decompress(data: bytes, encoding: str) -> bytes:
    """At most one byte more than a body may have, however far the data would expand."""
    try:
        if encoding in ("", "identity"):
            return data
        if encoding == "gzip":
            return gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BODY + 1)
        if encoding == "zstd":
            zstd = zstandard.ZstdDecompressor(max_window_size=MAX_ZSTD_WINDOW)
            return zstd.stream_reader(data, read_across_frames=True).read(MAX_BODY + 1)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise ApiError(400, f"the body is not valid {encoding}: {error}") from None
    raise ApiError(415, "Content-Encoding must be gzip or zstd, or absent")
