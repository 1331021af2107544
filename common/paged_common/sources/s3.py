"""Keeps local copies of S3 objects current.

A file appears under its name only when it is whole and checked. Beside it, a hidden stamp records the object that it
came from, and doubles as the lock between processes. The caller chooses every path, so a key cannot choose one.
"""

import fcntl
import logging
import os
import posixpath
import threading
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import boto3
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError
from s3transfer.manager import TransferManager
from s3transfer.subscribers import BaseSubscriber

from paged_inference_engine.api import SetupError

from .s3_checksums import matches_object

log = logging.getLogger("paged.files")

CONNECTIONS = 16
MIB = 2**20


@dataclass(frozen=True, slots=True)
class _Copy:
    """This is one version of an object, and the path that it goes to."""

    bucket: str
    key: str
    etag: str
    size: int
    path: Path

    @property
    def url(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    @property
    def current(self) -> bool:
        whole = self.path.is_file() and self.path.stat().st_size == self.size
        return whole and _origin(self.path) == [self.url, self.etag]


def download(targets: dict[str, Path]) -> None:
    """Mirrors each URL to its path. All lie under the first one's prefix; one that names no object is passed over."""
    if not targets:
        return
    prefix = posixpath.dirname(next(iter(targets))) + "/"
    try:
        config = Config(retries={"mode": "standard"}, connect_timeout=10, max_pool_connections=CONNECTIONS + 1)
        client = boto3.Session().client("s3", config=config)
        listed = _list(client, prefix, targets)
        for url in targets.keys() - listed.keys():
            if _origin(targets[url])[:1] == [url]:  # This is our copy of an object that has been deleted.
                targets[url].unlink(missing_ok=True)
        copies = [_copy_of(listed[url], url, path) for url, path in sorted(targets.items()) if url in listed]
        _transfer(client, [copy for copy in copies if not copy.current])
    except NoCredentialsError as error:
        remedy = "attach a role, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        raise SetupError(f"no AWS credentials to read {prefix}: {remedy}") from error
    except ClientError as error:
        denied = error.response["ResponseMetadata"]["HTTPStatusCode"] == 403
        remedy = "the credentials must be valid and allow s3:ListBucket and s3:GetObject" if denied else "check the URL"
        problem = "access denied to" if denied else "cannot read"
        raise SetupError(f"{problem} {prefix} ({error.response['Error'].get('Code')}): {remedy}") from error
    except (BotoCoreError, RetriesExceededError, S3DownloadFailedError, ValueError) as error:
        cause = " ".join(str(getattr(error, "last_exception", error)).split())
        raise SetupError(f"cannot download {prefix} ({cause}): check the URL, the network and AWS_*") from error


def _list(client: Any, prefix: str, wanted: Collection[str]) -> dict[str, Any]:
    """Lists the objects at `prefix`, and in those folders under it that hold something `wanted`, by URL."""
    bucket, _, folder = prefix.removeprefix("s3://").partition("/")
    pages_of = partial(client.get_paginator("list_objects_v2").paginate, Bucket=bucket, Delimiter="/")
    pages = list(pages_of(Prefix=folder))
    for inner in [entry["Prefix"] for page in pages for entry in page.get("CommonPrefixes", [])]:
        if any(url.startswith(f"s3://{bucket}/{inner}") for url in wanted):
            pages += pages_of(Prefix=inner)
    objects = [entry for page in pages for entry in page.get("Contents", [])]
    if not objects:
        raise SetupError(f"there are no files at {prefix}: name the prefix that holds them")
    return {f"s3://{bucket}/{entry['Key']}": entry for entry in objects}


def _copy_of(entry: Any, url: str, path: Path) -> _Copy:
    bucket = url.removeprefix("s3://").partition("/")[0]
    return _Copy(bucket=bucket, key=entry["Key"], etag=entry["ETag"], size=entry["Size"], path=path)


def _transfer(client: Any, copies: list[_Copy]) -> None:
    with ExitStack() as stack:
        for copy in copies:  # Every process locks in this order.
            copy.path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(_beside(copy.path, "stamp").open("a")), fcntl.LOCK_EX)
        copies = [copy for copy in copies if not copy.current]  # Another process may have fetched them meanwhile.
        files = []
        for copy in copies:
            stack.callback(_beside(copy.path, "part").unlink, missing_ok=True)
            files.append(stack.enter_context(_beside(copy.path, "part").open("wb")))
        manager = stack.enter_context(TransferManager(client, TransferConfig(max_concurrency=CONNECTIONS)))
        transfers = [
            (copy, file, manager.download(copy.bucket, copy.key, file, subscribers=[_Progress(copy)]))
            for copy, file in zip(copies, files, strict=True)
        ]
        for copy, file, transfer in transfers:
            transfer.result()
            file.flush()
            os.fsync(file.fileno())  # Or a power cut could leave the stamp beside a file with holes.
            file.close()
            if not _intact(client, copy, Path(file.name)):
                raise SetupError(f"{copy.url} does not match its size and checksum: try again, or upload it again")
            Path(file.name).replace(copy.path)
            _beside(copy.path, "stamp").write_text(f"{copy.url}\n{copy.etag}")


def _intact(client: Any, copy: _Copy, path: Path) -> bool:
    if path.stat().st_size != copy.size:
        return False
    matches = matches_object(path, client, bucket=copy.bucket, key=copy.key)
    if matches is None:
        log.warning("Only the size of %s could be checked: upload it again with a checksum of the whole", copy.url)
        return True
    return matches


class _Progress(BaseSubscriber):
    """Holds a transfer to the listed version, and logs each tenth of a large one."""

    def __init__(self, copy: _Copy) -> None:
        self._copy = copy
        self._done = 0
        self._lock = threading.Lock()

    def on_queued(self, future: Any, **kwargs: Any) -> None:
        future.meta.provide_transfer_size(self._copy.size)
        future.meta.provide_object_etag(self._copy.etag)
        log.info("Downloading %s (%.1f MiB)", self._copy.url, self._copy.size / MIB)

    def on_progress(self, future: Any, bytes_transferred: int, **kwargs: Any) -> None:
        step = max(self._copy.size // 10, 16 * MIB)
        with self._lock:
            before = self._done
            self._done += bytes_transferred
            if self._done // step > before // step:
                log.info("Downloading %s: %.0f%%", self._copy.url, 100 * self._done / self._copy.size)


def _beside(path: Path, kind: str) -> Path:
    return path.with_name(f".{path.name}.{kind}")


def _origin(path: Path) -> list[str]:
    """Returns the URL and ETag that `path` was downloaded from, if it was."""
    stamp = _beside(path, "stamp")
    return stamp.read_text().splitlines() if stamp.exists() else []
