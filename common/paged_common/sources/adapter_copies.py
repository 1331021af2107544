"""Keeps a private copy of each adapter that was loaded at run time, for as long as a server uses it.

A trainer overwrites or deletes an adapter's folder soon after loading it, and a worker that replaces a dead one must
still find the same content. All of a machine's workers share one copy.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from paged_inference_engine.api import SetupError
from paged_inference_engine.files.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS

from .locations import cache_folder
from .model_files import fetch_adapter, storing

ABANDONED_SECONDS = 24 * 3600  # A copy that no worker has marked for this long was left by a server that has ended.


def copy_of(load_id: str, source: str) -> Path:
    """Returns the folder of one load's copy, and makes it from the source if this machine has none."""
    copy = folder_of(load_id)
    if copy.is_dir():
        return copy
    original = fetch_adapter(source, weights=True)
    with storing(source):
        copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _delete_abandoned(copy.parent)
        with tempfile.TemporaryDirectory(dir=copy.parent) as scratch:
            draft = Path(scratch, "adapter")
            draft.mkdir()
            for name in ADAPTER_CONFIG, ADAPTER_WEIGHTS:
                shutil.copyfile(original / name, draft / name)
            with suppress(OSError):  # Another worker may have been first, and then both take its copy.
                draft.rename(copy)
    if not copy.is_dir():
        raise SetupError(f"cannot keep a copy of {source} in {copy.parent}")
    return copy


def mark_in_use(load_ids: Iterable[str]) -> None:
    for load_id in load_ids:
        with suppress(OSError):  # This machine may have no copy of it.
            os.utime(folder_of(load_id))


def delete_copies(load_ids: Iterable[str]) -> None:
    for load_id in load_ids:
        shutil.rmtree(folder_of(load_id), ignore_errors=True)


def folder_of(load_id: str) -> Path:
    return cache_folder("adapters", load_id)


def _delete_abandoned(parent: Path) -> None:
    for folder in parent.iterdir():
        with suppress(OSError):  # Another worker may be deleting it.
            if time.time() - folder.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(folder)
