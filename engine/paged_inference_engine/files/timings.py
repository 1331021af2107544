"""Keeps what was timed on a machine in a JSON file. A file that cannot be read or written only costs the time again."""

import fcntl
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

log = logging.getLogger("paged.engine")


class Timings:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.entries: dict[str, object] = {}
        with suppress(OSError, ValueError, TypeError):
            self.entries = {**json.loads(path.read_bytes())}

    @classmethod
    @contextmanager
    def locked(cls, path: Path) -> Iterator[Self]:
        """Opens the file. Workers that start together take turns, so the first does the timing and all choose alike."""
        with ExitStack() as stack:
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(path.with_suffix(".lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield cls(path)

    def save(self) -> None:
        partial = self._path.with_suffix(".partial")
        try:
            partial.write_text(json.dumps(self.entries, indent=0))
            partial.replace(self._path)
        except OSError as error:
            log.info("The next start will time this again, since %s cannot be written: %s", self._path, error)
