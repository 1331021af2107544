"""The candidates that were timed as the fastest, in a file beside Triton's compiled kernels.

A file serves one kind of card, with one version of torch, of Triton and of our kernels.
"""

import atexit
import hashlib
import logging
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch
import triton

from ...files.timings import Timings
from .launch import card_name

log = logging.getLogger("paged.engine")

Candidate = TypeVar("Candidate")


class TuningCache(Timings):
    def recall(self, key: object, candidates: Sequence[Candidate]) -> Candidate | None:
        """Returns the winner for that key. It is always one of the candidates, whatever the file holds."""
        winner = self.entries.get(repr(key))
        return next((candidate for candidate in candidates if repr(candidate) == winner), None)

    def remember(self, key: object, winner: object) -> None:
        self.entries[repr(key)] = repr(winner)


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
