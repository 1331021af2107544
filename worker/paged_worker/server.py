"""The worker's loop: take in messages, add or abort requests, step the engine, send the results."""

import logging
from concurrent.futures import Future
from typing import TYPE_CHECKING

from paged_common.link.messages import Abort, Accepted, Proceed, Refused, Returned, Submit, row_of
from paged_inference_engine.api import Constraint, Logprob, Request, RequestError, Update

from .filtering import Filtered
from .grammar import Grammars
from .port import Peer, Port
from .seating import Seating
from .watchdog import Watchdog

if TYPE_CHECKING:
    from paged_inference_engine.engine import Engine

log = logging.getLogger("paged.worker")

IDLE_WAIT, COMPILE_WAIT = 0.05, 0.001  # seconds; neither a signal nor a finished grammar ends a wait
LOGPROBS_PER_REPORT = 1024  # a frontend reads a message in one go, and these take it 30 ms with 20 alternatives each


class Server:
    def __init__(self, engine: "Engine", port: Port, grammars: Grammars) -> None:
        self._engine, self._port, self._grammars = engine, port, grammars
        self._owners: dict[str, Peer] = {}  # every open request
        self._held: dict[str, tuple[Submit, Future[Constraint] | None]] = {}  # those that the engine does not have yet
        self._seating = Seating(engine.info.max_num_seqs)  # those that it has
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
        order, yielded = self._seating.arrange()
        if yielded:
            self._hand_back(yielded, yielded=True)
        if order:
            self._engine.reorder(order)
        updates = self._engine.step()
        self._seating.note_step(updates)
        for update in updates:
            if peer := self._owners.get(update.id):
                if update.logprobs:
                    self._add_in_parts(peer, update, update.logprobs)
                else:
                    peer.rows.append(row_of(update))
                if update.finish:
                    del self._owners[update.id]
                    self._seating.remove(update.id)
                if update.id == self._solo and update.tokens:
                    self._solo = None

    def _add_in_parts(self, peer: Peer, update: Update, logprobs: list[Logprob]) -> None:
        """One step can score thousands of a prompt's tokens."""
        for start in range(0, len(logprobs), LOGPROBS_PER_REPORT):
            end = min(start + LOGPROBS_PER_REPORT, len(logprobs))
            if peer.logprobs + end - start > LOGPROBS_PER_REPORT:
                self._port.flush(peer)
            part = update._replace(
                index=update.index + start,
                tokens=update.tokens[start:end],
                logprobs=logprobs[start:end],
                finish=update.finish if end == len(logprobs) else None,
            )
            peer.rows.append(row_of(part))
            peer.logprobs += end - start

    def _take(self, peer: Peer, message: Submit | Abort | Proceed | None) -> None:
        if isinstance(message, Submit):
            peer.taken += 1
            if message.id in self._owners:
                self._port.send(peer, Refused(message.id, "this id is in use", "id"))
                return
            self._owners[message.id] = peer
            output = message.tokens[message.prompt_len :]
            compiling = self._grammars.compile(message.grammar, output) if message.grammar else None
            self._held[message.id] = message, compiling
        elif isinstance(message, Abort):
            if self._owners.get(message.id) is peer:
                self._drop(message.id)
        elif isinstance(message, Proceed):
            self._solo_may_run |= message.id == self._solo
        elif ids := [id for id, owner in self._owners.items() if owner is peer]:
            log.info("A frontend is gone; requests dropped: %d", len(ids))
            for id in ids:
                self._drop(id)

    def _drop(self, id: str) -> None:
        del self._owners[id]
        _, compiling = self._held.pop(id, (None, None))
        if compiling:
            compiling.cancel()
        self._seating.remove(id)
        self._engine.abort(id)

    def _admit(self) -> None:
        ready = [submit for submit, compiling in self._held.values() if not compiling or compiling.done()]
        if suspect := next((submit for submit in ready if submit.solo), None):
            self._clear_engine()
            self._solo, self._solo_may_run, ready = suspect.id, False, [suspect]
        for submit in ready:
            self._add(submit)

    def _add(self, submit: Submit) -> None:
        id, peer, compiling = submit.id, self._owners[submit.id], self._held.pop(submit.id)[1]
        try:
            constraint = compiling.result() if compiling else None
            if submit.token_filter:
                output, vocab_size = submit.tokens[submit.prompt_len :], self._engine.info.limits.vocab_size
                constraint = Filtered(submit.token_filter, vocab_size, constraint, output)
            self._engine.add(
                Request(
                    id=id,
                    tokens=submit.tokens,
                    sampling=submit.sampling,
                    prompt_len=submit.prompt_len,
                    score_from=submit.score_from,
                    constraint=constraint,
                    pooling=submit.pooling,
                    adapter=submit.adapter,
                )
            )
        except RequestError as error:
            del self._owners[id]
            self._port.send(peer, Refused(id, str(error), error.param))
        else:
            self._seating.add(submit)
            if submit.grammar or submit.solo:
                self._port.send(peer, Accepted(id))

    def _clear_engine(self) -> None:
        self._hand_back([id for id in self._owners if id not in self._held], yielded=False)
        while self._engine.busy:  # a step in flight could still crash, and the suspect would get the blame
            self._engine.step()

    def _hand_back(self, ids: list[str], yielded: bool) -> None:
        """To their frontends, which send them here again or to another worker."""
        returned: dict[Peer, list[str]] = {}
        for id in ids:
            returned.setdefault(self._owners[id], []).append(id)
            self._drop(id)
        for peer, theirs in returned.items():
            self._port.send(peer, Returned(theirs, yielded))
