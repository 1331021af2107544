"""A worker as one frontend sees it: its state, the link to it, and the choices that it holds for us."""

import logging
import secrets
import time
from array import array
from typing import Literal, Protocol

from paged_common.link.messages import (
    Abort,
    Accepted,
    Goodbye,
    LinkMessage,
    Proceed,
    Refused,
    Report,
    Returned,
    Row,
    Welcome,
)
from paged_common.link.wire import BadMessage
from paged_inference_engine.api import Stats

from ..generations.generation import Unavailable
from .link import NO_ANSWER, WRONG_SECRET, Link, Loss
from .ticket import Entry

log = logging.getLogger("paged.link")

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.05, 0.4
NO_STATS = Stats(0, 0, 0, 0)
# A frontend keeps a quarter as many choices waiting at a worker as that has slots, so that a slot is filled in the step
# after it falls free, however long our answer takes.
SLOTS_PER_SPARE, FEWEST_SPARES = 4, 2


class Owner(Protocol):
    """Whoever places choices with a `Remote`."""

    def check(self, welcome: Welcome) -> None:
        """Raises `BadMessage` for a worker that is of no use."""

    def joined(self, remote: "Remote") -> None: ...

    def lost(self, remote: "Remote") -> None: ...

    def reported(self, remote: "Remote") -> None: ...

    def finished(self, entry: Entry) -> None: ...

    def returned(self, entries: list[Entry], yielded: bool = False) -> None:
        """They are open, and no worker has them any more."""

    def has_larger(self, remote: "Remote", entry: Entry) -> bool:
        """Whether a worker with the same weights for it has a longer context."""


class Remote:
    def __init__(self, address: str, secret: str | None, owner: Owner) -> None:
        self.address = address
        self.state: Literal["ready", "draining", "down"] = "down"
        self.loss = NO_ANSWER  # why it is not ready
        self.lost_at = float("-inf")  # when it last stopped being ready
        self.welcome: Welcome  # the latest, once it has been ready
        self.boot = ""  # of that welcome
        self.stats = NO_STATS
        self.prefixes: dict[int, None] = {}  # hashes of the prompt prefixes sent here, oldest first
        self.sent = 0  # submits on this link
        self.counted = 0  # how many of them `stats` includes
        self.waiting: dict[str, Entry] = {}  # ours that it has not started, by id, oldest first
        self._waiting_tokens = 0
        self._running: dict[str, Entry] = {}
        self._secret, self._owner = secret, owner
        self._link: Link | None = None
        self._failed_handshakes = 0  # in a row
        self._retry_at, self._retry_seconds = 0.0, FIRST_RETRY_SECONDS

    @property
    def ready(self) -> bool:
        return self.state == "ready"

    @property
    def context(self) -> int:
        return self.welcome.info.limits.context

    @property
    def slots(self) -> int:
        return self.welcome.info.max_num_seqs

    @property
    def block_size(self) -> int:
        if not self.stats.total_blocks:
            return 0
        return self.welcome.info.limits.block_size

    @property
    def running(self) -> int:
        """Those of ours that it has started."""
        return len(self._running)

    @property
    def spares(self) -> int:
        return max(self.slots // SLOTS_PER_SPARE, FEWEST_SPARES)

    @property
    def load(self) -> int:
        """Its requests from all frontends, with those of ours that are still on their way."""
        return self.stats.running + self.stats.waiting + self.sent - self.counted

    @property
    def free_slots(self) -> int:
        """By its last report. A worker that leaves requests waiting has none to offer."""
        return 0 if self.stats.waiting else self.slots - self.stats.running

    @property
    def free_tokens(self) -> int:
        """In its KV pool, by its last report."""
        return self.stats.free_blocks * self.block_size

    def could_start(self, entry: Entry) -> bool:
        """Whether there is a slot and there are blocks for it, after all that is waiting there."""
        return self.load < self.slots and self._has_blocks(entry)

    def has_room(self, entry: Entry) -> bool:
        """For what it can start now, and the spares."""
        return len(self.waiting) < self.spares or (self._has_blocks(entry) and self.load < self.slots + self.spares)

    def submit(self, entry: Entry) -> None:
        assert self._link
        self._link.send(entry.submit(secrets.token_urlsafe(9)))
        self.sent += 1
        entry.address, entry.number, entry.sent_at = self.address, self.sent, time.monotonic()
        self.waiting[entry.id] = entry
        self._waiting_tokens += self._pool_tokens_for(entry)

    def recall(self, entry: Entry) -> None:
        """It is ours again at once. Whatever the worker still says of it is ignored."""
        if self._release(entry.id) and self._link:
            self._link.send(Abort(entry.id))

    def tick(self, now: float) -> None:
        if self._link:
            self._link.tick(now)
        if not self._link and now >= self._retry_at:
            self._retry_at = now + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, LAST_RETRY_SECONDS)
            self._link = Link(self.address, self._secret, self._receive, self._lose)

    def close(self) -> None:
        if self._link:
            self._link.close()
            self._link = None

    def _pool_tokens_for(self, entry: Entry) -> int:
        return self.welcome.info.limits.held_tokens(entry.choice.length)

    def _has_blocks(self, entry: Entry) -> bool:
        return self._waiting_tokens + self._pool_tokens_for(entry) < self.free_tokens

    def _release(self, id: str) -> Entry | None:
        if entry := self.waiting.pop(id, None):
            self._waiting_tokens -= self._pool_tokens_for(entry)
        return entry or self._running.pop(id, None)

    def _receive(self, message: LinkMessage) -> None:
        match message:
            case Report(rows=rows, submits=submits, stats=stats) if self.ready:
                self.stats, self.counted = stats, submits
                self._owner.reported(self)
                now = time.monotonic()
                for row in rows:
                    self._deliver(row, now)
            case Accepted(id=id):
                if (entry := self.waiting.get(id)) and self._link:
                    entry.accepted = entry.ticket.accepted = True
                    entry.ticket.generation.wake()
                    if entry.solo:
                        self._link.send(Proceed(id))
            case Refused(id=id, reason=reason, param=param):
                if entry := self._release(id):
                    entry.refuse(reason, param)
            case Returned(ids=ids, yielded=yielded):
                if not yielded:
                    self._interrupt([self._running[id] for id in ids if id in self._running])
                self._owner.returned([entry for id in ids if (entry := self._release(id))], yielded)
            case Goodbye(reason=reason, draining=draining):
                self._lose(Loss(reason, crashed=False, draining=draining))
            case Welcome() if not self.ready:
                self._join(message)
            case _:
                raise BadMessage(f"it sent a {type(message).__name__} out of turn")

    def _deliver(self, row: Row, now: float) -> None:
        id, index, tokens, logprobs, finish, cached, error, pooled = row
        if (entry := self._running.get(id) or self._start(id, cached, now)) is None:
            return  # recalled, and the worker had not heard yet
        choice, generation = entry.choice, entry.ticket.generation
        if tokens and index != choice.position:
            raise BadMessage(f"it sent position {index} where {choice.position} was due")
        if not (tokens or finish):
            return
        if finish:
            self._release(id)
        if finish == "error":
            if choice.job.grammar or choice.job.token_filter:
                return entry.refuse(str(error), "grammar")
            return generation.fail(Unavailable(500, str(error)))
        if pooled is not None:
            choice.pooled = array("f", pooled)
        if entry.crashes:
            entry.crashes, entry.solo = {}, False
        outgrown = finish == "length" and self._has_outgrown_us(entry, gained=len(tokens))
        generation.receive(choice, tokens, logprobs, None if outgrown else finish, now)
        if choice.finish:
            self.recall(entry)  # the worker knows nothing of stop strings
            self._owner.finished(entry)
        elif outgrown:
            self._interrupt([entry])
            self._owner.returned([entry])

    def _start(self, id: str, cached_tokens: int, now: float) -> Entry | None:
        if entry := self._release(id):
            self._running[id], entry.interrupted = entry, False
            if not entry.choice.started:
                entry.ticket.generation.note_start(entry.choice, cached_tokens, now)
        return entry

    def _has_outgrown_us(self, entry: Entry, gained: int) -> bool:
        """Whether it was only this worker's context that ended the reply."""
        wanted = entry.choice.sampling.max_tokens
        wants_more = wanted is None or entry.choice.completion_tokens + gained < wanted
        return wants_more and self._owner.has_larger(self, entry)

    def _interrupt(self, entries: list[Entry]) -> None:
        for entry in entries:
            entry.interrupted = entry.ticket.generation.terms.streamed

    def _join(self, welcome: Welcome) -> None:
        self._owner.check(welcome)
        self.state, self.welcome, self.stats = "ready", welcome, welcome.stats
        self.boot = welcome.boot
        self.loss, self._retry_seconds = NO_ANSWER, FIRST_RETRY_SECONDS
        log.info("Worker %s is ready (pid %d)", self.address, welcome.pid)
        self._owner.joined(self)

    def _lose(self, loss: Loss) -> None:
        self.close()
        self._failed_handshakes = self._failed_handshakes + 1 if loss is WRONG_SECRET else 0
        if 0 < self._failed_handshakes < 3:  # a worker that is dying fails one or two, whatever its secret
            loss = NO_ANSWER
        was_ready, is_news = self.ready, loss is not NO_ANSWER and loss != self.loss
        self.state, self.loss = "draining" if loss.draining else "down", loss
        if was_ready:
            self._give_up_entries(loss)
        elif is_news:
            log.warning("Cannot use worker %s: %s", self.address, loss.reason)

    def _give_up_entries(self, loss: Loss) -> None:
        running = list(self._running.values())
        entries, suspects = [*running, *self.waiting.values()], {*running, *self._next_to_start()}
        level = logging.INFO if loss.draining else logging.WARNING
        log.log(level, "Worker %s is gone (%s); requests to resume: %d", self.address, loss.reason, len(entries))
        self.lost_at, self.stats, self.prefixes = time.monotonic(), NO_STATS, {}
        self.waiting, self._running, self._waiting_tokens, self.sent, self.counted = {}, {}, 0, 0, 0
        self._interrupt(running)
        if loss.crashed:
            for entry in entries:
                entry.blame(self.welcome.boot, running=entry in suspects)
        self._owner.returned(entries)
        self._owner.lost(self)

    def _next_to_start(self) -> list[Entry]:
        """Those that the step after its last report had room for. A crash in that step leaves their start untold."""
        free_slots, free_tokens, tokens, starting = self.slots - self.stats.running, self.free_tokens, 0, []
        for entry in sorted(self.waiting.values(), key=lambda entry: entry.turn)[: max(free_slots, 0)]:
            step_is_full = tokens >= self.welcome.info.max_num_batched_tokens
            tokens += entry.choice.length
            free_tokens -= self._pool_tokens_for(entry)
            if step_is_full or free_tokens < 0:
                break
            starting.append(entry)
        return starting
