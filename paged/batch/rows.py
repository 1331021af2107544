"""Reads a batch's input, which is OpenAI's JSONL. A line that is no valid request becomes a row with a `problem`."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from paged_frontend.http.body import MAX_BODY, check_counts
from paged_frontend.http.errors import ApiError
from paged_inference_engine.api import SetupError

URLS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/systemone",
    "/v1/embeddings",
    "/v1/rerank",
    "/v2/rerank",
    "/rerank",
    "/score",
    "/v1/score",
    "/classify",
)
ID_PREFIX = "batch_req_"

CustomId = str | int | float


@dataclass(frozen=True, slots=True, kw_only=True)
class BatchRow:
    line: int  # counted from 1, as editors do
    custom_id: CustomId | None = None
    url: str = ""
    body: bytes = b""
    problem: str = ""

    @property
    def id(self) -> str:
        """The answer's id is a hash of the request, so an answer is recognised after lines have moved.

        Outputs on users' disks hold these ids. Neither the hash nor the spelling of `body` may change.
        """
        line = self.line if self.problem else None
        request = json.dumps([self.custom_id, self.url, line]).encode() + self.body
        return ID_PREFIX + hashlib.sha256(request).hexdigest()[:24]


class _Label(msgspec.Struct):
    custom_id: CustomId


def read_rows(path: Path) -> Iterator[BatchRow]:
    """Yields the rows one at a time, and skips blank lines."""
    try:
        for line, text in enumerate(_read_lines(path), 1):
            if text is None:
                yield BatchRow(line=line, problem=f"it is longer than {MAX_BODY >> 20} MiB")
            elif text:
                yield _parse_row(line, text)
    except OSError as error:
        raise SetupError(f"cannot read the input {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise SetupError(f"cannot read the input {path}: {error}") from None


def _read_lines(path: Path) -> Iterator[bytes | None]:
    """Yields each line in UTF-8, or None if it is too long. Bytes that are not UTF-8 pass, and fail only their row."""
    if path.exists() and not path.is_file():
        raise SetupError(f"the input {path} must be a plain file, since it is read twice")
    with path.open("rb") as start:
        encoding = json.detect_encoding(start.read(4))
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        while text := file.readline(MAX_BODY):
            if len(text) < MAX_BODY:
                yield text.strip().encode(errors="surrogateescape")
                continue
            while text and not text.endswith("\n"):
                text = file.readline(MAX_BODY)
            yield None


def _parse_row(line: int, text: bytes) -> BatchRow:
    try:
        check_counts(text)  # a line of tiny values would take thirty times its size once parsed
        fields = json.loads(text)
    except (ApiError, ValueError, RecursionError) as error:
        return BatchRow(line=line, custom_id=_skim_custom_id(text), problem=_describe_unparsed(error))
    if not isinstance(fields, dict):
        return BatchRow(line=line, problem="it must be a JSON object with custom_id, url and body")
    custom_id = _skim_custom_id(json.dumps({"custom_id": fields.get("custom_id")}).encode())
    if problem := _find_problem(custom_id, fields):
        return BatchRow(line=line, custom_id=custom_id, problem=problem)
    # A lone surrogate goes back to being an escape, which the route then refuses.
    body = json.dumps(fields["body"], ensure_ascii=False).encode(errors="backslashreplace")
    return BatchRow(line=line, custom_id=custom_id, url=fields["url"], body=body)


def _skim_custom_id(text: bytes) -> CustomId | None:
    """Returns a JSON object's custom_id, if that is text or a finite number, without building any other value."""
    try:
        return msgspec.json.decode(text, type=_Label).custom_id
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _describe_unparsed(error: Exception) -> str:
    match error:
        case ApiError():
            return error.message
        case UnicodeDecodeError():
            return "it is not UTF-8: save the file as that"
        case json.JSONDecodeError():
            return f"it is not JSON: {error.msg}, at column {error.colno}"
    return "its JSON is nested too deeply, or has a number that is too long"


def _find_problem(custom_id: CustomId | None, fields: dict[str, Any]) -> str | None:
    """Checks only what is particular to a batch. The route checks the body's own fields."""
    if custom_id is None or custom_id == "":
        return "custom_id must be a number, or text that is not empty"
    if fields.get("method", "POST") != "POST":
        return "method must be POST"
    if fields.get("url") not in URLS:
        return f"url must be one of {', '.join(URLS)}"
    if not isinstance(fields.get("body"), dict):
        return "body must be a JSON object"
    if fields["body"].get("stream"):
        return "a batch cannot stream"
    return None
