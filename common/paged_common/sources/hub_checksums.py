"""Compares weights in Hugging Face's cache with the SHA-256 that the hub lists for them, once for each file.

The hub's client checks only a download's length. Its `verify_repo_checksums` cannot replace this module: it needs the
network, and it hashes every file again at each call, one after another. Here a file that has passed gets a stamp, which
holds for as long as the file stays as it is.
"""

import fcntl
import hashlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from paged_inference_engine.files.json_files import read_optional

from .locations import cache_folder

log = logging.getLogger("paged.files")

HASHING_THREADS = 8
STAMPS = "paged-checked"


def damaged_weights(snapshot: Path, names: list[str]) -> list[str]:
    """Returns those of `names` that are weights files in the cache's folder `snapshot`, and differ from the hub's."""
    weights = [name for name in names if name.endswith(".safetensors") and (snapshot / name).is_file()]
    if not weights:
        return []
    repo_folder = snapshot.parent.parent
    listed = _listed_digests(repo_folder, commit=snapshot.name)

    def is_damaged(name: str) -> bool:
        if name not in listed:
            log.warning("%s cannot be checked, since no SHA-256 is listed for it", snapshot / name)
            return False
        return not _matches(snapshot / name, listed[name], repo_folder)

    with ThreadPoolExecutor(HASHING_THREADS, "checksum") as threads:
        verdicts = threads.map(is_damaged, weights)
        return [name for name, damaged in zip(weights, verdicts, strict=True) if damaged]


def _listed_digests(repo_folder: Path, *, commit: str) -> dict[str, str]:
    """Reads the listing that the client has cached. Its `get_cached_repo_tree` leaves the digests out."""
    path = repo_folder / "trees" / f"{commit}.json"
    files = read_optional(path).get("files", {}) if os.access(path, os.R_OK) else {}
    return {name: entry["lfs_sha256"] for name, entry in files.items() if "lfs_sha256" in entry}


def _matches(path: Path, sha256: str, repo_folder: Path) -> bool:
    with path.open("rb") as file:
        with suppress(OSError):  # NFS locks no file that is open only for reading. Each process then hashes it.
            fcntl.flock(file, fcntl.LOCK_EX)
        status = os.fstat(file.fileno())
        version = f"{sha256} {status.st_ino} {status.st_size} {status.st_mtime_ns}"
        stamps = _stamp_places(repo_folder, version)
        if any(os.path.exists(stamp) for stamp in stamps):  # noqa: PTH110  (Path's own raises if access is denied)
            return True
        log.info("Checking %s (%.1f MiB) against its SHA-256", path.name, status.st_size / 2**20)
        if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
            return False
        with suppress(OSError):  # Some read-only file systems refuse this.
            os.fsync(file.fileno())  # Or a power cut could leave the stamp beside a file with holes.
        _write_first(stamps)
        return True


def _stamp_places(repo_folder: Path, version: str) -> list[Path]:
    """A stamp lies with the model, so that both are kept or deleted together, unless the hub's cache is read-only."""
    in_our_cache = cache_folder(STAMPS, version)
    return [repo_folder / STAMPS / in_our_cache.name, in_our_cache]


def _write_first(stamps: list[Path]) -> None:
    """Writes the first stamp that can be written. With none, the next start hashes the file again."""
    for stamp in stamps:
        with suppress(OSError):
            stamp.parent.mkdir(parents=True, exist_ok=True)
            stamp.touch()
            return
