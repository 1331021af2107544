"""A batch's output, which is also the only record of how far the batch has got, and of the weights that answered.

An answer is appended as soon as it is whole, so a kill loses at most a torn last line. The file is written afresh, and
renamed into place, when a run starts (without failures and torn lines) and when it ends (in the input's order).
What is known of each row lives in a temporary database on disk, so memory does not grow with the batch.
"""

import fcntl
import json
import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from paged_inference_engine.api import SetupError

from .lines import ForeignLine, Response, Span, copy_line, find_lines, read_line, write_line
from .rows import BatchRow

# A custom_id is kept as JSON, so that 7 and "7" differ. Each `line` is a line of the input.
_TABLES = """
    CREATE TABLE requests (custom_id TEXT PRIMARY KEY, id TEXT UNIQUE, line INTEGER);
    CREATE TABLE answers (line INTEGER PRIMARY KEY, start INTEGER, size INTEGER);
"""


class Output:
    def __init__(self, path: Path, file: BinaryIO, index: sqlite3.Connection) -> None:
        self.path = path
        self.total = 0  # rows in the input
        self.written = 0  # rows that have their line, failed or not
        self.failed = 0
        self.fingerprints: dict[str, str] = {}  # the weights that its answers must come from, by model name
        self._file = file
        self._index = index

    def resume(self, rows: Iterable[BatchRow], models: list[str]) -> None:
        """Finds the answers that an earlier run got to these rows, and refuses a file with anything else in it.

        It changes nothing in the file.
        """
        for row in rows:
            self.total += 1
            if not row.problem:
                request = (json.dumps(row.custom_id), row.id, row.line)
                self._index.execute("INSERT OR IGNORE INTO requests VALUES (?, ?, ?)", request)
        for number, span in enumerate(find_lines(self._file), 1):
            if line := self._find_answered_line(span, number, models):
                inserted = self._index.execute("INSERT OR IGNORE INTO answers VALUES (?, ?, ?)", (line, *span))
                self.written += inserted.rowcount

    def require_weights(self, model: str, fingerprint: str) -> None:
        """Refuses any weights for this model but the first that were seen, in the file or in this run."""
        first = self.fingerprints.setdefault(model, fingerprint)
        if fingerprint != first:
            raise SetupError(
                f"{self.path} was begun with other weights for {model} ({first}, not {fingerprint}): "
                "serve those again with the same flags, or choose another output file"
            )

    def unanswered(self, rows: Iterable[BatchRow]) -> Iterator[BatchRow]:
        for row in rows:
            if self._find_line("SELECT line FROM answers WHERE line = ?", row.line):
                continue
            first = self._find_line("SELECT line FROM requests WHERE custom_id = ?", json.dumps(row.custom_id))
            if row.problem or first in (None, row.line):
                yield row
            else:
                yield replace(row, problem=f"line {first} has the same custom_id")

    def append(self, row: BatchRow, response: Response | None, error: dict[str, Any] | None) -> None:
        start = self._file.seek(0, os.SEEK_END)
        write_line(self._file, row, response, error)
        self._file.flush()
        self._index.execute("INSERT INTO answers VALUES (?, ?, ?)", (row.line, start, self._file.tell() - start))
        self.written += 1
        if error:
            self.failed += 1

    def rewrite(self) -> None:
        """Replaces the file by one with only the lines that the index has, in the order of their rows."""
        draft_path = self.path.with_name(f".{self.path.name}.new")
        draft = _open_locked(draft_path)
        draft.truncate(0)
        draft.seek(0)
        for line, start, size in self._index.execute("SELECT line, start, size FROM answers ORDER BY line"):
            self._index.execute("UPDATE answers SET start = ? WHERE line = ?", (draft.tell(), line))
            copy_line(self._file, Span(start, size), draft)
        draft.flush()
        os.fsync(draft.fileno())
        shutil.copymode(self.path, draft_path)
        draft_path.replace(self.path)
        self._file.close()
        self._file = draft

    def close(self) -> None:
        self._file.close()

    def _find_answered_line(self, span: Span, number: int, models: list[str]) -> int | None:
        """Returns the input's line that the output's line `number` answers, or None if it is torn or a failure."""

        def refusal(what: str) -> SetupError:
            return SetupError(f"line {number} of {self.path} {what}: remove it, or choose another output file")

        try:
            stored = read_line(self._file, span)
        except ForeignLine:
            raise refusal("was not written by `paged run-batch`") from None
        if stored is None or stored.error or stored.response is None:
            return None
        model = stored.response.body.model
        if model not in models:
            raise refusal(f"was answered by {model}, not {' or '.join(models)}")
        if stored.response.system_fingerprint:
            self.require_weights(model, stored.response.system_fingerprint)
        line = self._find_line("SELECT line FROM requests WHERE id = ?", stored.id)
        if line is None:
            raise refusal(f"answers a request ({stored.custom_id!r}) that the input does not have")
        return line

    def _find_line(self, query: str, key: object) -> int | None:
        found = self._index.execute(query, (key,)).fetchone()
        return found[0] if found else None


@contextmanager
def open_output(path: Path) -> Iterator[Output]:
    if path.exists() and not path.is_file():
        raise SetupError(f"the output {path} must be a plain file")
    with closing(sqlite3.connect("")) as index, closing(Output(path, _open_locked(path), index)) as output:
        index.executescript(_TABLES)
        yield output


def _open_locked(path: Path) -> BinaryIO:
    """Opens a file for reading and appending. The lock ends with the process, however that ends."""
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SetupError(f"another run is writing {path}") from None
    return file
