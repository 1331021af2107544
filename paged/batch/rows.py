"""A batch's input: OpenAI's JSONL, as any editor saves it. A line that is no request becomes a row with a `problem`."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paged_frontend.http.body import MAX_BODY
from paged_inference_engine.api import SetupError

URLS = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/systemone"),
    *("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank", "/score", "/v1/score", "/classify"),
)
ID_PREFIX = "batch_req_"

_SURROGATE = re.compile("[\ud800-\udfff]")  # which is also what bytes that are not text are read as


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # counted from 1, as editors do
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    problem: str = ""

    @property
    def id(self) -> str:
        """Of its answer. It follows from what was asked, so an answer is known again after lines have moved."""
        asked = json.dumps([self.custom_id, self.url, self.line if self.problem else None]).encode() + self.body
        return ID_PREFIX + hashlib.sha256(asked).hexdigest()[:24]


def read_rows(path: Path) -> Iterator[Row]:
    """One at a time. Blank lines are skipped."""
    try:
        if path.exists() and not path.is_file():
            raise SetupError(f"the input {path} must be a plain file, since it is read twice")
        with path.open("rb") as start:
            encoding = json.detect_encoding(start.read(4))
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        with path.open(encoding=encoding, errors=errors) as file:
            for line, text in enumerate(iter(lambda: file.readline(MAX_BODY), ""), 1):
                if len(text) == MAX_BODY:
                    while text and not text.endswith("\n"):
                        text = file.readline(MAX_BODY)
                    yield Row(line, problem=f"it is longer than {MAX_BODY >> 20} MiB")
                elif text := text.lstrip("\ufeff").strip():  # files that were joined have a mark each
                    yield _row(line, text)
    except OSError as error:
        raise SetupError(f"cannot read the input {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise SetupError(f"cannot read the input {path}: {error}") from None


def _row(line: int, text: str) -> Row:
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        return Row(line, problem=f"it is not JSON: {error.msg}, at column {error.colno}")
    except (ValueError, RecursionError):
        return Row(line, problem="its JSON is nested too deeply, or has a number that is too long")
    if not isinstance(fields, dict):
        return Row(line, problem="it must be a JSON object with custom_id, url and body")
    custom_id = fields.get("custom_id")
    if not isinstance(custom_id, str) or _SURROGATE.search(custom_id):
        custom_id = None
    if problem := "it is not UTF-8: save the file as that" if _SURROGATE.search(text) else _problem(custom_id, fields):
        return Row(line, custom_id, problem=problem)
    body = json.dumps(fields["body"], ensure_ascii=False).encode(errors="surrogatepass")
    return Row(line, custom_id, fields["url"], body)


def _problem(custom_id: str | None, fields: dict[str, Any]) -> str:
    """The body's own fields are for the server's code to judge."""
    if not custom_id:
        return "custom_id must be a string, and not empty"
    if fields.get("method", "POST") != "POST":
        return "method must be POST"
    if fields.get("url") not in URLS:
        return f"url must be one of {', '.join(URLS)}"
    if not isinstance(fields.get("body"), dict):
        return "body must be a JSON object"
    return "a batch cannot stream" if fields["body"].get("stream") else ""
