"""The worker's loop: take in messages, add or abort requests, step the engine, send the results."""

import logging
import time
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING

from paged_common.link.messages import (
    Abort,
    Accepted,
    AdaptersInUse,
    Attach,
    CheckWeights,
    Detach,
    FilesRead,
    LinkUpdate,
    Order,
    Proceed,
    ReadAdapter,
    Refused,
    Returned,
    Submit,
    Switches,
    WeightsInUse,
)
from paged_inference_engine.api import MAX_TOP_LOGPROBS, Logprob, RequestError, SetupError, Stats, Update

from .adapters import AdapterLibrary, Content
from .port import Peer, Port
from .preparing import Preparation, Preparer, in_present_cache, without_cache
from .seating import Seating
from .upkeep import Upkeep
from .watchdog import Watchdog

if TYPE_CHECKING:
    from paged_inference_engine.engine import Engine

log = logging.getLogger("paged.worker")

# Only a message ends a wait early. A signal or a finished grammar is seen when the wait is over.
IDLE_WAIT_SECONDS = 0.05
PREPARING_WAIT_SECONDS = 0.001
ADAPTER_REVIEW_SECONDS = 1.0
LOGPROBS_PER_REPORT = 1024  # A frontend reads a message in one go, and these take it 30 ms with 20 alternatives each.


class Server:
    def __init__(
        self, engine: "Engine", port: Port, preparer: Preparer, adapters: AdapterLibrary, upkeep: Upkeep
    ) -> None:
        self._engine = engine
        self._port = port
        self._preparer = preparer
        self._upkeep = upkeep
        self._owners: dict[str, Peer] = {}  # Every open request is here.
        self._held: dict[str, Preparation] = {}  # The engine does not have these yet.
        self._seating = Seating(engine.info.max_num_seqs)  # This orders those that the engine has.
        self._solo: str | None = None  # This request has the engine to itself, until it gains a token.
        self._solo_may_run = False  # It waits until its frontend says `Proceed`.
        self._switches = port.switches
        self._adapters = adapters
        self._asked_to_read: dict[tuple[Peer, str], Future[Content]] = {}  # The key is who asked, and the load's id.
        self._adapters_in_use: dict[Peer, frozenset[str]] = {}
        self._adapters_reviewed_at = 0.0

    def run(self, watchdog: Watchdog) -> None:
        """Serves until the port has drained."""
        port = self._port
        while not port.drained:
            watchdog.feed()
            port.pump(self._wait_seconds())
            while port.inbox:
                peer, message = port.inbox.popleft()
                self._take(peer, message)
            self._upkeep.tend(self._switches, self._clear_engine)
            if self._held and self._upkeep.can_serve and not self._has_solo:
                self._admit()
            self._tend_adapters()
            if self._can_step:
                self._step()
            port.publish(self._stats())

    @property
    def _has_solo(self) -> bool:
        return self._solo in self._owners

    @property
    def _can_step(self) -> bool:
        if self._switches.is_halted:
            return False
        return self._engine.busy and (self._solo_may_run or not self._has_solo)

    def _wait_seconds(self) -> float:
        if self._can_step:
            return 0
        is_preparing = (self._held and self._upkeep.can_serve) or self._asked_to_read
        return PREPARING_WAIT_SECONDS if is_preparing else IDLE_WAIT_SECONDS

    def _stats(self) -> Stats:
        stats = self._engine.stats()
        return replace(stats, waiting=stats.waiting + len(self._held)) if self._held else stats

    def _step(self) -> None:
        order, yielded = self._seating.arrange(lacks_adapter_place=self._engine.stats().lacks_adapter_place)
        if yielded:
            self._hand_back(yielded, yielded=True)
        if order:
            self._engine.reorder(order)
        updates = self._engine.step()
        self._seating.note_step(updates, is_restoring=self._engine.stats().restoring > 0)
        for update in updates:
            if peer := self._owners.get(update.id):
                if update.logprobs:
                    self._add_in_parts(peer, update, update.logprobs)
                else:
                    peer.updates.append(LinkUpdate(*update))
                if update.finish:
                    del self._owners[update.id]
                    self._seating.remove(update.id)
                if update.id == self._solo and update.tokens:
                    self._solo = None

    def _add_in_parts(self, peer: Peer, update: Update, logprobs: list[Logprob]) -> None:
        """Spreads an update over several reports, since one step can score thousands of a prompt's tokens."""
        weight = max(1, len(logprobs[0].top) // MAX_TOP_LOGPROBS)  # One with more alternatives counts as several.
        at_once = LOGPROBS_PER_REPORT // weight
        for start in range(0, len(logprobs), at_once):
            end = min(start + at_once, len(logprobs))
            size = (end - start) * weight
            if peer.logprobs + size > LOGPROBS_PER_REPORT:
                self._port.flush(peer)
            part = update._replace(
                index=update.index + start,
                tokens=update.tokens[start:end],
                logprobs=logprobs[start:end],
                finish=update.finish if end == len(logprobs) else None,
            )
            peer.updates.append(LinkUpdate(*part))
            peer.logprobs += size

    def _take(self, peer: Peer, message: Order | None) -> None:
        match message:
            case Submit():
                self._take_submit(peer, message)
            case Attach(group=group, digest=digest, file=file):
                peer.files.setdefault(group, {})[digest] = file
            case Detach(group=group):
                peer.files.pop(group, None)
            case Abort(id=id) if self._owners.get(id) is peer:
                self._drop(id)
            case Proceed(id=id) if id == self._solo:
                self._solo_may_run = True
            case Switches():
                self._take_switches(message)
            case ReadAdapter(load=load):
                self._asked_to_read[peer, load.id] = self._adapters.read(load)
            case AdaptersInUse(load_ids=load_ids):
                self._adapters_in_use[peer] = load_ids
            case CheckWeights() | WeightsInUse():
                self._upkeep.take(peer, message)
            case None:
                self._upkeep.take(peer, None)
                self._adapters_in_use.pop(peer, None)
                self._drop_all_of(peer)

    def _tend_adapters(self) -> None:
        """Answers for the adapters that have been read, and lets go of those that nobody needs any more."""
        for peer, load_id in [asked for asked, content in self._asked_to_read.items() if content.done()]:
            try:
                answer = FilesRead(id=load_id, digest=self._asked_to_read.pop((peer, load_id)).result().digest)
            except SetupError as error:
                answer = FilesRead(id=load_id, error=str(error))
            self._port.send(peer, answer)
        now = time.monotonic()
        if now - self._adapters_reviewed_at > ADAPTER_REVIEW_SECONDS:
            self._adapters_reviewed_at = now
            loaded = {order.load.id for order in self._switches.adapters.values() if order.load}
            self._adapters.keep_only(loaded.union(*self._adapters_in_use.values()))

    def _take_switches(self, heard: Switches) -> None:
        merged = self._switches.merged(heard)
        if merged != self._switches:
            if merged.cache_stamp != self._switches.cache_stamp:
                self._engine.reset_host_memory(merged.cache_stamp)
            self._switches = merged
            self._port.announce(merged)

    def _take_submit(self, peer: Peer, submit: Submit) -> None:
        peer.taken += 1
        if submit.id in self._owners:
            self._port.send(peer, Refused(submit.id, reason="this id is in use", param="id"))
        else:
            self._owners[submit.id] = peer
            self._held[submit.id] = self._preparer.prepare(submit, peer.files.get(submit.group, {}))

    def _drop_all_of(self, peer: Peer) -> None:
        ids = [id for id, owner in self._owners.items() if owner is peer]
        if ids:
            log.info("A frontend is gone; requests dropped: %d", len(ids))
            self._port.expect_return()
        for id in ids:
            self._drop(id)

    def _drop(self, id: str) -> None:
        del self._owners[id]
        if preparation := self._held.pop(id, None):
            preparation.cancel()
        self._seating.remove(id)
        self._engine.abort(id)

    def _admit(self) -> None:
        """Gives the engine every request that is prepared or, if one of them must run alone, only that one."""
        prepared = [preparation for preparation in self._held.values() if preparation.done()]
        if suspect := next((preparation for preparation in prepared if preparation.submit.solo), None):
            self._clear_engine()
            self._solo = suspect.submit.id
            self._solo_may_run = False
            prepared = [suspect]
        for preparation in prepared:
            self._add(preparation)

    def _add(self, preparation: Preparation) -> None:
        submit = preparation.submit
        peer = self._owners[submit.id]
        del self._held[submit.id]
        try:
            request = in_present_cache(preparation.result(), self._switches.cache_stamp, self._upkeep.cache_salt)
            if submit.solo and self._engine.stats().host_total_bytes:  # KV that outlives workers may be the cause.
                request = without_cache(request)
            self._engine.add(request)
        except RequestError as error:
            del self._owners[submit.id]
            self._port.send(peer, Refused(submit.id, reason=str(error), param=error.param))
        else:
            self._seating.add(submit)
            if submit.grammar or submit.images or submit.solo:
                self._port.send(peer, Accepted(submit.id))

    def _clear_engine(self) -> None:
        self._hand_back([id for id in self._owners if id not in self._held], yielded=False)
        while self._engine.busy:  # A step in flight could still crash, and the suspect would get the blame.
            self._engine.step()

    def _hand_back(self, ids: list[str], yielded: bool) -> None:
        """Returns requests to their frontends, which send them here again or to another worker."""
        returned: dict[Peer, list[str]] = {}
        for id in ids:
            returned.setdefault(self._owners[id], []).append(id)
            self._drop(id)
        for peer, theirs in returned.items():
            self._port.send(peer, Returned(theirs, yielded))
