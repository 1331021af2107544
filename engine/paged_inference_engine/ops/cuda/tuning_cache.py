"""The candidates that were timed as the fastest, in a file beside Triton's compiled kernels.

A file serves one kind of card, with one version of torch, of Triton and of our kernels. A file that cannot be read or
written only costs the time to choose again.
"""

import atexit
import fcntl
import hashlib
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar

import torch
import triton

from .launch import card_name

log = logging.getLogger("paged.engine")

Candidate = TypeVar("Candidate")


class TuningCache:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._winners: dict[str, object] = {}
        with suppress(OSError, ValueError, TypeError):
            self._winners = {**json.loads(path.read_bytes())}

    @classmethod
    @contextmanager
    def locked(cls) -> Iterator[Self]:
        """Opens this card's file. Workers that start together take turns, so the first times and all choose alike."""
        path = cache_path()
        with ExitStack() as stack:
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(path.with_suffix(".lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield cls(path)

    def recall(self, key: object, candidates: Sequence[Candidate]) -> Candidate | None:
        """Returns the winner for that key. It is always one of the candidates, whatever the file holds."""
        winner = self._winners.get(repr(key))
        return next((candidate for candidate in candidates if repr(candidate) == winner), None)

    def remember(self, key: object, winner: object) -> None:
        self._winners[repr(key)] = repr(winner)

    def save(self) -> None:
        partial = self._path.with_suffix(".partial")
        try:
            partial.write_text(json.dumps(self._winners, indent=0))
            partial.replace(self._path)
        except OSError as error:
            log.info("The next start will time kernels again, since %s cannot be written: %s", self._path, error)


def keep_kernels_compilable() -> None:
    """Triton cannot compile without writing. If its cache cannot be written, it gets a new one with our timings."""
    try:
        Path(triton.knobs.cache.dir).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=triton.knobs.cache.dir).close()
    except OSError as error:
        log.info("Compiling kernels into a temporary folder, since their cache cannot be written: %s", error)
        temporary = tempfile.mkdtemp(prefix="paged-kernels-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        timed = cache_path()
        triton.knobs.cache.dir = temporary
        with suppress(OSError):
            cache_path().parent.mkdir()
            shutil.copyfile(timed, cache_path())


def cache_path() -> Path:
    version = hashlib.sha256(f"{torch.__version__} {triton.__version__}".encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        version.update(source.read_bytes())
    card = re.sub(r"\W+", "-", card_name())
    return Path(triton.knobs.cache.dir, "paged-tuning", f"{card}-{version.hexdigest()[:16]}.json")
