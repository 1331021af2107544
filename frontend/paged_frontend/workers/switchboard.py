"""Keeps one frontend's copy of a model's `Switches`, and keeps its workers' copies up with it."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection

from msgspec import structs

from paged_common.link.messages import AdapterLoad, AdapterOrder, SleepOrder, Switches, WeightsOrder
from paged_inference_engine.api import SLEEP_TAGS, SleepLevel

from ..generations.generation import Unavailable
from .remote import Remote
from .roster import Roster

log = logging.getLogger("paged.pool")

POLL_SECONDS = 0.005


class Switchboard:
    def __init__(
        self, roster: Roster, model_name: str, *, resume_timeout: float, on_new_weights: Callable[[WeightsOrder], None]
    ) -> None:
        """`on_new_weights` is called with the order that a new one has just replaced."""
        self._on_new_weights = on_new_weights
        self._roster = roster
        self._resume_timeout = resume_timeout
        self._model_name = model_name
        self._switches = Switches()

    @property
    def is_paused(self) -> bool:
        return self._switches.paused

    @property
    def is_asleep(self) -> bool:
        """A worker that could not wake up keeps this true."""
        sleepers = [remote for remote in self._roster.linked if remote.welcome.condition.is_asleep]
        return self._switches.sleep.is_asleep or bool(sleepers)

    @property
    def weights(self) -> WeightsOrder:
        return self._switches.weights

    @property
    def adapters(self) -> dict[str, AdapterOrder]:
        return self._switches.adapters

    @property
    def can_order(self) -> bool:
        """Says whether a worker is linked. Until one is, an order does not reach the other frontends."""
        return bool(self._roster.linked)

    async def order(self, *, paused: bool | None = None, resets_cache: bool = False) -> None:
        """Returns once every linked worker has obeyed. One that is not linked obeys before it gets a request."""
        ordered = self._switches
        if paused is not None:
            ordered = structs.replace(ordered, paused=paused, paused_stamp=_stamp_after(ordered.paused_stamp))
        if resets_cache:
            ordered = structs.replace(ordered, cache_stamp=_stamp_after(ordered.cache_stamp))
        await self._spread(ordered)

    async def order_adapter(self, name: str, load: AdapterLoad | None, *, is_permanent: bool = False) -> None:
        """Makes a name stand for this content or, with None, for nothing."""
        last_stamp = max((order.stamp for order in self.adapters.values()), default=0)
        order = AdapterOrder(stamp=_stamp_after(last_stamp), load=load, is_permanent=is_permanent)
        await self._spread(self._switches.merged(Switches(adapters={name: order})))

    def order_weights(self, source: str, digest: str) -> WeightsOrder:
        """Returns at once. The order also resets the prefix cache, even if the weights are the same as before."""
        order = WeightsOrder(stamp=_stamp_after(self.weights.stamp), source=source, digest=digest)
        self._take(structs.replace(self._switches, weights=order, cache_stamp=_stamp_after(self._switches.cache_stamp)))
        return order

    async def order_sleep(self, level: SleepLevel | None) -> None:
        """Returns once every linked worker is asleep. Without a level, they free nothing that they still have."""
        last = self._switches.sleep
        freed = SLEEP_TAGS if level else last.freed
        await self._order_sleep(SleepOrder(is_asleep=True, freed=freed, level=level or last.level))

    async def order_waking(self, tags: Collection[str]) -> None:
        """Wakes what the tags name. Steps go on once nothing is left asleep."""
        last = self._switches.sleep
        freed = tuple(tag for tag in last.freed if tag not in tags)
        await self._order_sleep(SleepOrder(is_asleep=bool(freed), freed=freed, level=last.level))

    def compare_with(self, remote: Remote) -> None:
        """Takes in what a worker has said of its switches, and tells it of any orders that it lacks."""
        self._take(self._switches.merged(remote.switches))
        if _is_behind(remote, self._switches):
            remote.tell(self._switches)

    async def _order_sleep(self, order: SleepOrder) -> None:
        order = structs.replace(order, stamp=_stamp_after(self._switches.sleep.stamp))
        told = self._roster.linked
        self._take(structs.replace(self._switches, sleep=order))
        while self._awaits_a_worker(order, told):
            await asyncio.sleep(POLL_SECONDS)
        for remote in self._roster.linked:
            condition = remote.welcome.condition
            if problem := condition.sleep_problem or ("" if order.is_asleep else condition.weights_problem):
                raise Unavailable(503, f"a worker of {self._model_name} cannot serve: {problem}")

    def _awaits_a_worker(self, order: SleepOrder, told: list[Remote]) -> bool:
        """A worker whose link is lost meanwhile may still hold the card, so it must come back, or be replaced."""
        behind = [each for each in {*told, *self._roster.linked} if each.welcome.condition.sleep_stamp < order.stamp]
        lost = [remote for remote in behind if not remote.linked and remote.was_cut_off]
        if any(time.monotonic() - remote.lost_at > self._resume_timeout for remote in lost):
            problem = f"a worker of {self._model_name} was lost before it had obeyed, and may still hold its memory"
            raise Unavailable(503, f"{problem}: see /health")
        return bool(lost) or any(remote.linked for remote in behind)

    async def _spread(self, ordered: Switches) -> None:
        self._take(ordered)
        while any(_is_behind(remote, ordered) for remote in self._roster.linked):
            await asyncio.sleep(POLL_SECONDS)

    def _take(self, switches: Switches) -> None:
        if switches == self._switches:
            return
        if switches.paused != self.is_paused:
            log.info("%s is %s", self._model_name, "paused" if switches.paused else "resumed")
        for name, order in switches.adapters.items():
            if order != self.adapters.get(name):
                log.info("The adapter %r of %s is %s", name, self._model_name, "loaded" if order.load else "unloaded")
        if switches.sleep.is_asleep != self._switches.sleep.is_asleep:
            log.info("%s is %s", self._model_name, "going to sleep" if switches.sleep.is_asleep else "waking up")
        replaced = self.weights
        self._switches = switches
        for remote in self._roster.linked:
            if _is_behind(remote, switches):
                remote.tell(switches)
        if switches.weights != replaced:
            log.info("%s is to serve the weights in %s", self._model_name, switches.weights.source)
            self._on_new_weights(replaced)


def _is_behind(remote: Remote, switches: Switches) -> bool:
    return remote.switches.merged(switches) != remote.switches


def _stamp_after(last: int) -> int:
    """Uses the clock, which orders what frontends did apart, but always passes the last stamp that is known here."""
    return max(time.time_ns(), last + 1)
