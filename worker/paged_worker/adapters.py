"""Holds the adapters that an admin has loaded, and reads each on a thread of its own when it is first needed.

A request brings along all that is needed to find its adapter, so a new worker has no state to restore.
"""

import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from paged_common.link.messages import AdapterLoad
from paged_common.sources import adapter_copies
from paged_common.sources.adapters import Adapter as NamedSource
from paged_common.sources.adapters import check_bases
from paged_common.sources.identity import digest_adapter
from paged_inference_engine.api import Adapter, RequestError, SetupError

log = logging.getLogger("paged.worker")

READING_THREADS = 4  # One slow download must not hold up the adapters that are on this machine already.
GRACE_SECONDS = 10.0  # An adapter outlasts its last use by this long, which covers messages in flight and a cut link.
MARKING_SECONDS = 600.0


class Content(NamedTuple):
    adapter: Adapter
    digest: str


class AdapterLibrary:
    """Use it from the step loop's thread."""

    def __init__(self, read: Callable[[str, Path], Adapter], model_name: str) -> None:
        self._read_folder = read
        self._model_name = model_name
        self._threads = ThreadPoolExecutor(READING_THREADS, "adapters")
        self._contents: dict[str, Future[Content]] = {}  # The key of this and the next is the load's id.
        self._needed_at: dict[str, float] = {}
        self._marked_at = float("-inf")

    def read(self, load: AdapterLoad) -> Future[Content]:
        """Returns at once. The result is a `SetupError` if the adapter cannot be served. A later call tries again."""
        self._needed_at[load.id] = time.monotonic()
        known = self._contents.get(load.id)
        if known is None or (known.done() and known.exception()):
            self._contents[load.id] = self._threads.submit(self._read, load)
        return self._contents[load.id]

    def keep_only(self, load_ids: Iterable[str]) -> None:
        """Frees the memory and the copies of the adapters that calls have not named for a while."""
        now = time.monotonic()
        being_read = [load_id for load_id, content in self._contents.items() if not content.done()]
        self._needed_at |= dict.fromkeys([*load_ids, *being_read], now)
        unneeded = [load_id for load_id, at in self._needed_at.items() if now - at > GRACE_SECONDS]
        for load_id in unneeded:
            del self._needed_at[load_id]
            self._contents.pop(load_id, None)
        if unneeded:
            self._threads.submit(adapter_copies.delete_copies, unneeded)
        if self._needed_at and now - self._marked_at > MARKING_SECONDS:
            self._marked_at = now
            self._threads.submit(adapter_copies.mark_in_use, list(self._needed_at))

    def _read(self, load: AdapterLoad) -> Content:
        try:
            folder = adapter_copies.copy_of(load.id, load.source)
            named = NamedSource(load.name, load.source, load.base)
            remedy = f"add base_model_name, with the value {self._model_name}"
            check_bases([named], {load.name: folder}, self._model_name, remedy=remedy)
            digest = digest_adapter(folder)
            if load.digest and digest != load.digest:
                adapter_copies.delete_copies([load.id])
                raise SetupError(f"the files at {load.source} have changed since they were loaded")
            # Every worker gives one load the same identity, so each can use the KV that another left in host memory.
            return Content(replace(self._read_folder(load.name, folder), identity=f"{load.id} {digest}"), digest)
        except Exception as error:  # Whatever is wrong with an admin's files, the worker serves on.
            reason = str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
            reason = reason.replace(str(adapter_copies.folder_of(load.id)), load.source)  # The admin knows only that.
            log.warning("Cannot read the adapter %r: %s", load.name, reason)
            raise SetupError(reason) from error


def adapter_for_request(content: Future[Content], load: AdapterLoad) -> Adapter:
    """Waits for the adapter. The error leaves out the cause, since only an admin may learn where files lie."""
    try:
        known = content.result()
    except SetupError:
        known = None
    if known is None or known.digest != load.digest:
        raise RequestError(f"a worker cannot read the adapter {load.name!r}: an admin must load it again", "adapter")
    return known.adapter
