"""The worker's loop: take in messages, add or abort requests, step the engine, send the results."""

import logging
from concurrent.futures import Future
from typing import TYPE_CHECKING

from paged_common.messages import Abort, Accepted, Proceed, Refused, Returned, Submit
from paged_inference_engine.api import Constraint, Request, RequestError

from .grammar import Grammars
from .port import Link, Port
from .watchdog import Watchdog

if TYPE_CHECKING:
    from paged_inference_engine.engine import Engine

log = logging.getLogger("paged.worker")

IDLE_WAIT, COMPILE_WAIT = 0.05, 0.001  # seconds; neither a signal nor a finished grammar ends a wait


class Server:
    def __init__(self, engine: "Engine", port: Port, grammars: Grammars) -> None:
        self._engine, self._port, self._grammars = engine, port, grammars
        self._owners: dict[str, Link] = {}  # every open request
        self._held: dict[str, tuple[Submit, Future[Constraint] | None]] = {}  # those that the engine does not have yet
        self._solo: str | None = None  # has the engine to itself, until it gains a token
        self._solo_may_run = False  # until its frontend says `Proceed`

    def run(self, watchdog: Watchdog) -> None:
        """Returns when the port drains."""
        engine, port = self._engine, self._port
        while not port.draining:
            watchdog.feed()
            port.pump(0 if self._can_step else COMPILE_WAIT if self._held else IDLE_WAIT)
            while port.inbox:
                self._take(*port.inbox.popleft())
            if self._held and self._solo not in self._owners:
                self._admit()
            if self._can_step:
                self._step()
            stats = engine.stats()
            port.publish(stats._replace(waiting=stats.waiting + len(self._held)) if self._held else stats)

    @property
    def _can_step(self) -> bool:
        return self._engine.busy and (self._solo_may_run or self._solo not in self._owners)

    def _step(self) -> None:
        for update in self._engine.step():
            if link := self._owners.get(update.id):
                link.rows.append(update)
                if update.finish:
                    del self._owners[update.id]
                if update.id == self._solo and update.tokens:
                    self._solo = None

    def _take(self, link: Link, message: Submit | Abort | Proceed | None) -> None:
        if isinstance(message, Submit):
            link.taken += 1
            if message.id in self._owners:
                self._port.send(link, Refused(message.id, "this id is in use", "id"))
                return
            self._owners[message.id] = link
            output = message.tokens[message.prompt_len :]
            compiling = self._grammars.compile(message.grammar, output) if message.grammar else None
            self._held[message.id] = message, compiling
        elif isinstance(message, Abort):
            if self._owners.get(message.id) is link:
                self._drop(message.id)
        elif isinstance(message, Proceed):
            self._solo_may_run |= message.id == self._solo
        elif ids := [id for id, owner in self._owners.items() if owner is link]:
            log.info("A frontend is gone; requests dropped: %d", len(ids))
            for id in ids:
                self._drop(id)

    def _drop(self, id: str) -> None:
        del self._owners[id]
        _, compiling = self._held.pop(id, (None, None))
        if compiling:
            compiling.cancel()
        self._engine.abort(id)

    def _admit(self) -> None:
        ready = [submit for submit, compiling in self._held.values() if not compiling or compiling.done()]
        if suspect := next((submit for submit in ready if submit.solo), None):
            self._clear_engine()
            self._solo, self._solo_may_run, ready = suspect.id, False, [suspect]
        for submit in ready:
            self._add(submit)

    def _add(self, submit: Submit) -> None:
        id, link, compiling = submit.id, self._owners[submit.id], self._held.pop(submit.id)[1]
        try:
            constraint = compiling.result() if compiling else None
            self._engine.add(
                Request(id, submit.tokens, submit.sampling, submit.prompt_len, submit.score_from, constraint)
            )
        except RequestError as error:
            del self._owners[id]
            self._port.send(link, Refused(id, str(error), error.param))
        else:
            if submit.grammar or submit.solo:
                self._port.send(link, Accepted(id))

    def _clear_engine(self) -> None:
        """Hand every running request back to its frontend, which sends it here again or to another worker."""
        returned: dict[Link, list[str]] = {}
        for id in [id for id in self._owners if id not in self._held]:
            returned.setdefault(self._owners[id], []).append(id)
            self._drop(id)
        for link, ids in returned.items():
            self._port.send(link, Returned(ids))
        while self._engine.busy:  # a step in flight could still crash, and the suspect would get the blame
            self._engine.step()
