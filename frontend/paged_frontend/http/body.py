"""Turns a request's bytes into JSON that all later code can trust: bounded, finite and encodable."""

import codecs
import gzip
import io
import zlib
from typing import Any

import zstandard

from paged_common.text.json_text import json_value
from paged_inference_engine.api import RequestError

from .errors import ApiError

MAX_BODY = 32 * 2**20
# 32 MiB of tiny values would take gigabytes of memory, and the parser holds the GIL while it makes them.
MAX_OBJECTS = 100_000
MAX_ARRAYS = 500_000
MAX_STRINGS = 500_000
MAX_VALUES = 2_000_000
MAX_ZSTD_WINDOW = 8 * 2**20


def check_size(size: int) -> None:
    if size > MAX_BODY:
        raise ApiError(413, f"the body is larger than {MAX_BODY >> 20} MiB")


def check_counts(data: bytes) -> None:
    """Bounds the number of values by counting punctuation, which spares the work of parsing. Keys count as strings."""
    objects = data.count(b"{")
    arrays = data.count(b"[")
    strings = (data.count(b'"') - data.count(b'\\"')) // 2
    values = data.count(b",") + arrays
    if objects > MAX_OBJECTS or arrays > MAX_ARRAYS or strings > MAX_STRINGS or values > MAX_VALUES:
        limits = f"{MAX_OBJECTS} JSON objects, {MAX_ARRAYS} arrays, {MAX_STRINGS} strings or {MAX_VALUES} values"
        raise ApiError(413, f"the body has more than {limits}")


def read_body(data: bytes, encoding: str) -> dict[str, Any]:
    data = _decompress(data, encoding)
    check_size(len(data))
    check_counts(data)
    try:
        value = json_value(data.removeprefix(codecs.BOM_UTF8))  # editors on Windows write one
    except RequestError as error:
        raise _bad_body(str(error), error.param) from None
    except ValueError as error:
        raise _bad_body(f"the body is not valid JSON ({error}): it must be UTF-8, with no lone surrogate") from None
    if not isinstance(value, dict):
        raise _bad_body("the body must be a JSON object")
    return value


def _decompress(data: bytes, encoding: str) -> bytes:
    """Returns at most one byte more than a body may have, however far the data would expand."""
    try:
        if encoding in ("", "identity"):
            return data
        if encoding == "gzip":
            return gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BODY + 1)
        if encoding == "zstd":
            zstd = zstandard.ZstdDecompressor(max_window_size=MAX_ZSTD_WINDOW)
            return zstd.stream_reader(data, read_across_frames=True).read(MAX_BODY + 1)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
        raise _bad_body(f"the body is not valid {encoding}: {error}") from None
    raise ApiError(415, "Content-Encoding must be gzip or zstd, or absent")


def _bad_body(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, message, param, reason="bad_body")
