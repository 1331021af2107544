"""Finds workers by their endpoints, keeps dialling them, and forgets those that have gone.

DNS only suggests workers. One that answers is kept, whatever DNS says.
"""

import asyncio
import logging
import time
from collections.abc import Callable

from paged_common.link.endpoints import Endpoint

from .remote import Remote
from .roster import Roster

log = logging.getLogger("paged.pool")

RESOLVE_SECONDS = 1.0
FORGET_SECONDS = 10.0  # DNS may list only some workers each time, so an address outlasts the answer that named it.


class Discovery:
    def __init__(self, roster: Roster, new_remote: Callable[[str], Remote], on_forget: Callable[[str], None]) -> None:
        self._roster = roster
        self._new_remote = new_remote
        self._on_forget = on_forget
        self._seen_at: dict[str, float] = {}  # Each address was last in DNS, or linked, at this time.

    async def follow(self, endpoint: Endpoint) -> None:
        """Resolves an endpoint again and again, and adds each new address to the roster."""
        failing = False
        while True:
            try:
                addresses = await asyncio.to_thread(endpoint.resolve)
            except (OSError, UnicodeError) as error:
                if not failing:
                    log.warning("Cannot resolve %s (%s); still trying", endpoint.host, error)
                failing = True
            else:
                failing = False
                for address in addresses:
                    self._see(address)
            await asyncio.sleep(RESOLVE_SECONDS)

    def tick(self, now: float) -> None:
        for address, remote in list(self._roster.remotes.items()):
            try:
                remote.tick(now)
            except Exception:  # If descriptors have run out, say, the other workers and the deadlines must go on.
                log.exception("Cannot reach worker %s", address)
            if remote.linked:
                self._seen_at[address] = now
            elif now - self._seen_at[address] > FORGET_SECONDS:
                remote.close()
                del self._roster.remotes[address]
                del self._seen_at[address]
                self._on_forget(address)

    def _see(self, address: str) -> None:
        self._seen_at[address] = time.monotonic()
        if address not in self._roster.remotes:
            self._roster.remotes[address] = self._new_remote(address)
