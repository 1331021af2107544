"""A batch's output, which is also the only record of how far it has got.

An answer is appended as soon as it is whole, so a kill loses at most a torn last line. The file is written afresh, and
renamed into place, when a run starts (without failures and torn lines) and when it ends (in the input's order).
What is known of each row lives in a temporary database on disk, so memory does not grow with the batch.
"""

import fcntl
import json
import os
import shutil
import sqlite3
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from paged_common.text.json_text import to_json
from paged_inference_engine.api import SetupError

from .rows import ID_PREFIX, Row

_OPENING = f'{{"id": "{ID_PREFIX}'.encode()  # of every line
_TABLES = """
    CREATE TABLE requests (custom_id TEXT PRIMARY KEY, id TEXT UNIQUE, line INTEGER);
    CREATE TABLE answers (line INTEGER PRIMARY KEY, start INTEGER);
"""


class Output:
    def __init__(self, path: Path, file: BinaryIO, index: sqlite3.Connection) -> None:
        self.total = self.written = self.failed = 0  # rows
        self._path, self._file, self._index = path, file, index

    def resume(self, rows: Iterable[Row], models: list[str]) -> None:
        """Keep the answers that an earlier run got to these rows. A file with anything else in it is left as it is."""
        for row in rows:
            self.total += 1
            if not row.problem:
                request = row.custom_id, row.id, row.line
                self._index.execute("INSERT OR IGNORE INTO requests VALUES (?, ?, ?)", request)
        self._file.seek(0)
        start = 0
        for number, text in enumerate(self._file, 1):
            if not _is_torn(text) and (line := self._line_answered(text, models, number)):
                self._index.execute("INSERT OR IGNORE INTO answers VALUES (?, ?)", (line, start))
            start += len(text)
        self.rewrite()

    def unanswered(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            if self._find("SELECT line FROM answers WHERE line = ?", row.line):
                continue
            first = None if row.problem else self._find("SELECT line FROM requests WHERE custom_id = ?", row.custom_id)
            yield row if first in (None, row.line) else replace(row, problem=f"line {first} has the same custom_id")

    def append(self, row: Row, response: dict[str, Any] | None, error: dict[str, Any] | None) -> None:
        answer = {"id": row.id, "custom_id": row.custom_id, "response": response, "error": error}
        self._index.execute("INSERT INTO answers VALUES (?, ?)", (row.line, self._file.seek(0, os.SEEK_END)))
        self._file.write(to_json(answer).encode() + b"\n")
        self._file.flush()
        self.written += 1
        self.failed += bool(error)

    def rewrite(self) -> None:
        """With only the answers that the index has, in the order of their rows."""
        draft = self._path.with_name(f".{self._path.name}.new")
        new = _locked(draft)
        new.truncate(0)
        new.seek(0)
        self.written = 0
        for line, start in self._index.execute("SELECT line, start FROM answers ORDER BY line"):
            self._file.seek(start)
            self._index.execute("UPDATE answers SET start = ? WHERE line = ?", (new.tell(), line))
            new.write(self._file.readline().removeprefix(BOM_UTF8).rstrip() + b"\n")
            self.written += 1
        new.flush()
        os.fsync(new.fileno())
        shutil.copymode(self._path, draft)
        draft.replace(self._path)
        self._file.close()
        self._file = new

    def close(self) -> None:
        self._file.close()

    def _line_answered(self, text: bytes, models: list[str], number: int) -> int | None:
        """In the input. None for a failure, which is tried again."""

        def foreign(what: str) -> SetupError:
            return SetupError(f"line {number} of {self._path} {what}: remove it, or choose another output file")

        try:
            answer = json.loads(text.decode("utf-8-sig"))
            id, failed = str(answer["id"]), answer["error"]
            answered_by = None if failed else answer["response"]["body"]["model"]
        except (ValueError, LookupError, TypeError):
            id = ""
        if not id.startswith(ID_PREFIX):
            raise foreign("was not written by `paged run-batch`")
        if failed:
            return None
        if answered_by not in models:
            raise foreign(f"was answered by {answered_by}, not {' or '.join(models)}")
        if not (line := self._find("SELECT line FROM requests WHERE id = ?", id)):
            raise foreign(f"answers a request ({answer.get('custom_id')!r}) that the input does not have")
        return line

    def _find(self, query: str, key: object) -> int | None:
        found = self._index.execute(query, (key,)).fetchone()
        return found[0] if found else None


@contextmanager
def open_output(path: Path) -> Iterator[Output]:
    if path.exists() and not path.is_file():
        raise SetupError(f"the output {path} must be a plain file")
    with closing(sqlite3.connect("")) as index, closing(Output(path, _locked(path), index)) as output:
        index.executescript(_TABLES)
        yield output


def _locked(path: Path) -> BinaryIO:
    """The lock ends with the process, however that ends."""
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SetupError(f"another run is writing {path}") from None
    return file


def _is_torn(text: bytes) -> bool:
    """One of our lines that a kill cut short. A blank line holds nothing either."""
    return not text.strip() or (not text.endswith(b"\n") and _OPENING.startswith(text[: len(_OPENING)]))
