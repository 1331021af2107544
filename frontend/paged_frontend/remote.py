"""A worker as one frontend sees it: its state, the link to it, and the choices that it is running for us."""

import logging
import secrets
import time
from functools import partial
from typing import TYPE_CHECKING, Literal

from paged_common.messages import (
    Abort,
    Accepted,
    BadMessage,
    Goodbye,
    Message,
    Proceed,
    Refused,
    Report,
    Returned,
    Row,
    Welcome,
)
from paged_common.sockets import WRONG_SECRET
from paged_inference_engine.api import Stats

from .generation import Choice, Unavailable
from .link import NO_ANSWER, Link

if TYPE_CHECKING:
    from .pool import Pool

log = logging.getLogger("paged.link")

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.05, 0.4
NO_STATS = Stats(0, 0, 0, 0)


class Remote:
    def __init__(self, address: str, pool: "Pool") -> None:
        self.address = address
        self.state: Literal["ready", "draining", "down"] = "down"
        self.problem = NO_ANSWER  # why it is not ready
        self.welcome: Welcome | None = None  # present while it is ready
        self.stats = NO_STATS
        self.prefixes: dict[int, None] = {}  # hashes of the prompt prefixes sent here, oldest first
        self.sent = 0  # submits on this link
        self._counted = 0  # how many of them `stats` includes
        self._choices: dict[str, Choice] = {}
        self._pool = pool
        self._link: Link | None = None
        self._failed_handshakes = 0  # in a row
        self._retry_at, self._retry_seconds = 0.0, FIRST_RETRY_SECONDS

    @property
    def load(self) -> int:
        """Its requests from all frontends, with those of ours that are still on their way."""
        return self.stats.running + self.stats.waiting + self.sent - self._counted

    @property
    def room(self) -> int:
        """How many more requests could start at once or, if negative, how many are waiting."""
        assert self.welcome
        slots = self.stats.running if self.stats.waiting else self.welcome.info.max_num_seqs
        return slots - self.load

    def fits(self, choice: Choice) -> bool:
        """Workers can differ in the size of their KV pools."""
        assert self.welcome
        return self.welcome.info.limits.fits(choice.prompt_tokens + choice.completion_tokens, choice.job.sampling)

    def submit(self, choice: Choice) -> None:
        assert self._link
        id = secrets.token_urlsafe(9)
        self._link.send(choice.submit(id))
        self._choices[id] = choice
        choice.withdraw = partial(self._abort, id)
        self.sent += 1

    def tick(self, now: float) -> None:
        if self._link:
            self._link.tick(now)
        if not self._link and now >= self._retry_at:
            self._retry_at = now + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, LAST_RETRY_SECONDS)
            self._link = Link(self.address, self._pool.settings.link_secret, self._receive, self._lose)

    def close(self) -> None:
        if self._link:
            self._link.close()
            self._link = None

    def _abort(self, id: str) -> None:
        if self._choices.pop(id, None) and self._link:
            self._link.send(Abort(id))

    def _receive(self, message: Message) -> None:
        match message:
            case Report(rows, submits, stats) if self.welcome:
                self.stats, self._counted = stats, submits
                self._pool.metrics.count_engine(self.address, stats)
                self._deliver(rows)
            case Accepted(id):
                if (choice := self._choices.get(id)) and self._link:
                    choice.accepted = True
                    choice.generation.wake()
                    if choice.solo:
                        self._link.send(Proceed(id))
            case Refused(id, reason, param):
                if choice := self._choices.pop(id, None):
                    choice.refuse(reason, param)
            case Returned(ids):
                self._pool.resume([choice for id in ids if (choice := self._choices.pop(id, None))])
            case Goodbye(reason, draining):
                self._lose(reason, crashed=False, draining=draining)
            case Welcome() if not self.welcome:
                self._join(message)
            case _:
                raise BadMessage(f"it sent a {type(message).__name__} out of turn")

    def _deliver(self, rows: list[Row]) -> None:
        now = time.monotonic()
        for id, index, tokens, logprobs, finish, cached, error in rows:
            if (choice := self._choices.get(id)) is None:
                continue  # aborted, and the worker had not heard yet
            if tokens and index != choice.position:
                raise BadMessage(f"it sent position {index} where {choice.position} was due")
            if finish:
                del self._choices[id]
            if finish != "error":
                choice.receive(tokens, logprobs, finish, cached, now)
            elif choice.job.grammar:
                choice.refuse(str(error), "grammar")
            else:
                choice.generation.fail(Unavailable(500, str(error)))

    def _join(self, welcome: Welcome) -> None:
        if welcome.fingerprint != self._pool.fingerprint:
            remedy = "give the frontend and the worker the same model"
            raise BadMessage(f"it serves {welcome.model}, whose config or vocabulary differs from ours: {remedy}")
        self.state, self.problem, self.welcome, self.stats = "ready", "", welcome, welcome.stats
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._pool.metrics.count_engine(self.address, None)
        log.info("Worker %s is ready (pid %d)", self.address, welcome.pid)
        self._pool.greet(welcome)

    def _lose(self, reason: str, crashed: bool = True, draining: bool = False) -> None:
        """`crashed` is only a suspicion, which the pool lifts if the worker returns under the same boot id."""
        self.close()
        self._failed_handshakes = self._failed_handshakes + 1 if reason == WRONG_SECRET else 0
        if 0 < self._failed_handshakes < 3:  # a worker that is dying fails one or two, whatever its secret
            reason = NO_ANSWER
        welcome, choices = self.welcome, list(self._choices.values())
        if welcome:
            level = logging.INFO if draining else logging.WARNING
            log.log(level, "Worker %s is gone (%s); requests to resume: %d", self.address, reason, len(choices))
        elif reason not in (self.problem, NO_ANSWER):
            log.warning("Cannot use worker %s: %s", self.address, reason)
        self.state, self.problem, self.welcome, self.stats = "draining" if draining else "down", reason, None, NO_STATS
        self._choices, self.prefixes, self.sent, self._counted = {}, {}, 0, 0
        if welcome and crashed:
            for choice in choices:
                choice.blame(welcome.boot)
        self._pool.resume(choices)
