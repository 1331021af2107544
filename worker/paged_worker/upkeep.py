"""Brings a worker's engine to what an admin has ordered: asleep or awake, and with which weights.

It goes by the orders that are in force, and not by events, so a replacement catches up in the same way. Weights change
only once every frontend has heard the order, and has said that none of its open replies needs the present ones.
"""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING

from paged_common.link.messages import (
    CheckWeights,
    Condition,
    FilesRead,
    SleepOrder,
    Switches,
    WeightsInUse,
    WeightsOrder,
)
from paged_common.sources import identity
from paged_inference_engine.api import SLEEP_TAGS, SetupError
from paged_inference_engine.api.errors import TooLittleMemory

from .keeping import Keeping
from .port import Peer, Port
from .versions import Version, Versions
from .watchdog import Watchdog

if TYPE_CHECKING:
    from paged_inference_engine.engine import Engine

log = logging.getLogger("paged.worker")

RETRY_SECONDS = 15.0  # Weights that could not be read are tried again after this long, or on the next order.


class Upkeep:
    """Use it from the step loop's thread, which it holds up for as long as the engine loads, sleeps or wakes."""

    def __init__(self, engine: "Engine", port: Port, versions: Versions, keeping: Keeping, watchdog: Watchdog) -> None:
        self._condition = Condition(digest=versions.holding.present.digest)  # The frontends have been told of this.
        self._engine = engine
        self._port = port
        self._versions = versions
        self._keeping = keeping
        self._watchdog = watchdog
        self._thread = ThreadPoolExecutor(1, "weights")
        self._checks: dict[tuple[Peer, str], Future[Version]] = {}  # The key is who asked, and the question's id.
        self._in_use: dict[Peer, WeightsInUse] = {}
        self._sleep = SleepOrder()  # This was the last to be carried out.
        self._sleep_problem = ""
        self._order = WeightsOrder()
        self._answered_stamp = 0
        self._failures: dict[str, tuple[float, str]] = {}  # The weights with this digest failed then, for this reason.
        self._has_keeper_let_go = False

    @property
    def can_serve(self) -> bool:
        return bool(self._condition.digest) and not self._condition.is_asleep

    @property
    def cache_salt(self) -> str:
        return self._versions.cache_salt

    def take(self, peer: Peer, message: CheckWeights | WeightsInUse | None) -> None:
        match message:
            case CheckWeights(id=id, source=source):
                self._checks[peer, id] = self._thread.submit(self._versions.find, source)
            case WeightsInUse():
                self._in_use[peer] = message
            case None:
                self._in_use.pop(peer, None)

    def tend(self, switches: Switches, clear_engine: Callable[[], None]) -> None:
        """`clear_engine` hands every request that the engine has back to its frontend."""
        if self._checks:
            self._answer_checks(clear_engine)
        elif not (switches.sleep.stamp or switches.weights.stamp):
            return
        if switches.sleep != self._sleep:
            self._obey(switches.sleep, clear_engine)
        self._tend_weights(switches, clear_engine)
        self._report()
        if self._has_keeper_let_go and self.can_serve:
            self._has_keeper_let_go = False
            self._keeping.keep_again(self._versions.holding)

    @property
    def _digest(self) -> str:
        """Names the weights that the engine has or, if it sleeps without any, those that it last had."""
        is_lacking = not (self._engine.has_weights or self._engine.sleeping)
        return "" if is_lacking else self._versions.holding.present.digest

    def _answer_checks(self, clear_engine: Callable[[], None]) -> None:
        for peer, id in [asked for asked, found in self._checks.items() if found.done()]:
            try:
                version = self._checks.pop((peer, id)).result()
                self._check(version, clear_engine)
                answer = FilesRead(id=id, digest=version.digest)
            except Exception as error:  # Whatever is wrong with an admin's files, the worker serves on.
                answer = FilesRead(id=id, error=_reason(error))
                log.warning("Refused new weights: %s", answer.error)
            self._port.send(peer, answer)

    def _check(self, version: Version, clear_engine: Callable[[], None]) -> None:
        try:
            with self._watchdog.suspended():
                self._versions.check(version, may_free_pool=False)
        except TooLittleMemory:
            log.info("Making room to read the new weights, so open requests will have their tokens read again")
            with self._alone(clear_engine):
                self._versions.check(version, may_free_pool=True)

    def _obey(self, order: SleepOrder, clear_engine: Callable[[], None]) -> None:
        engine = self._engine
        self._sleep = order
        self._sleep_problem = ""
        self._failures.clear()
        freed = set(order.freed)
        try:
            if freed == set(SLEEP_TAGS) or freed - engine.sleeping:  # The first may be for another level.
                with self._alone(clear_engine):
                    engine.sleep(order.level)
            if tags := engine.sleeping - freed:
                with self._watchdog.suspended():
                    engine.wake_up(tags)
        except SetupError as error:
            log.error("%s", error)
            self._sleep_problem = str(error)

    def _tend_weights(self, switches: Switches, clear_engine: Callable[[], None]) -> None:
        order = switches.weights
        if order != self._order:
            self._order = order
            self._failures.clear()
        earlier = self._needed_by_open_replies(order)
        if earlier is None:
            return
        target = self._choose(order, earlier)
        if target and self._must_load(target):
            self._load(target, clear_engine)
        ordered = self._versions.digest_for(order)
        if self._digest == ordered or ordered in self._failures or switches.is_halted:
            self._answered_stamp = order.stamp

    def _needed_by_open_replies(self, order: WeightsOrder) -> list[WeightsOrder] | None:
        """Lists the earlier weights that open replies began on. Returns None until every frontend has said."""
        if not order.stamp:
            return []
        said = [self._in_use.get(peer) for peer in self._port.peers]
        if not said or not all(each and each.stamp == order.stamp for each in said):
            return None
        return [earlier for each in said if each for earlier in each.earlier]

    def _choose(self, order: WeightsOrder, earlier: list[WeightsOrder]) -> WeightsOrder | None:
        """Stays with weights that are wanted. Otherwise open replies go first, unless theirs cannot be read."""
        wanted = [*earlier, order]
        present = [each for each in wanted if self._versions.digest_for(each) == self._digest]
        return next((each for each in present + wanted if not self._has_just_failed(each)), None)

    def _has_just_failed(self, order: WeightsOrder) -> bool:
        failure = self._failures.get(self._versions.digest_for(order))
        return failure is not None and time.monotonic() - failure[0] < RETRY_SECONDS

    def _must_load(self, target: WeightsOrder) -> bool:
        """Until the last waking, weights that a sleep has dropped count as present, since an update may come first."""
        engine = self._engine
        has_room = engine.has_weights or "weights" not in engine.sleeping
        return has_room and self._versions.digest_for(target) != self._digest

    def _load(self, target: WeightsOrder, clear_engine: Callable[[], None]) -> None:
        digest = self._versions.digest_for(target)
        try:
            with self._watchdog.suspended():
                version = self._versions.locate(target)
            with self._alone(clear_engine):
                self._versions.load(version, target)
        except Exception as error:
            self._failures[digest] = time.monotonic(), _reason(error)
            log.error("Cannot load the weights that are to be served: %s", _reason(error))
        else:
            self._failures.pop(digest, None)
            log.info("Serving the weights in %s", target.source or version.files.folder)

    @contextmanager
    def _alone(self, clear_engine: Callable[[], None]) -> Iterator[None]:
        """Sees to it that no request and no other process uses the engine's memory."""
        clear_engine()
        with self._watchdog.suspended():
            if not self._has_keeper_let_go:
                self._has_keeper_let_go = True
                self._keeping.let_go()
            yield

    def _report(self) -> None:
        failure = self._failures.get(self._versions.digest_for(self._order))
        condition = Condition(
            digest=self._digest,
            weights_stamp=self._answered_stamp,
            weights_problem=failure[1] if failure else "",
            is_asleep=self._sleep.is_asleep or bool(self._engine.sleeping),
            sleep_stamp=self._sleep.stamp,
            sleep_problem=self._sleep_problem,
        )
        if condition != self._condition:
            self._condition = condition
            self._port.welcome_again(condition, identity.fingerprint(condition.digest, self._engine.info))


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
