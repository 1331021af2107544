"""Gives one model's workers other weights at run time, so that no reply mixes two versions.

Every ready worker first checks the files, so that bad ones change nothing. The order then enters the `Switches`. From
then on, each frontend starts requests only on the new weights, and tells its workers which earlier ones its open
replies still need. A worker loads the new ones once no frontend needs those that it has.
"""

import asyncio
import secrets
import time
from collections.abc import Iterable
from typing import NamedTuple

from paged_common.link.messages import CheckWeights, WeightsInUse, WeightsOrder

from ..generations.generation import Unavailable
from .readings import Readings
from .roster import Roster
from .switchboard import POLL_SECONDS, Switchboard
from .ticket import Ticket


class _OpenReply(NamedTuple):
    fingerprint: str | None  # If its request has another by now, it has started over on the new weights.
    order: WeightsOrder  # It began on these weights.


class Weights:
    def __init__(self, roster: Roster, switchboard: Switchboard, readings: Readings, resume_timeout: float) -> None:
        self._roster = roster
        self._switchboard = switchboard
        self._readings = readings
        self._resume_timeout = resume_timeout
        self._one_at_a_time = asyncio.Lock()
        self._open_replies: dict[Ticket, _OpenReply] = {}  # These began before the last order.

    @property
    def are_changing(self) -> bool:
        """Says whether some worker is on its way to the ordered weights."""
        behind = [remote for remote in self._roster.ready if not self._roster.has_ordered_weights(remote)]
        return any(not remote.welcome.condition.weights_problem for remote in behind)

    async def update(self, source: str) -> None:
        """Returns once every ready worker has the weights, or will load them when a pause or a sleep allows."""
        async with self._one_at_a_time:
            question = CheckWeights(id=secrets.token_hex(16), source=source)
            with self._readings.opened(question.id) as answers:
                digest = await self._readings.digest_of(question, answers, source=source, param="model_path")
            await self._await_workers(self._switchboard.order_weights(source, digest))

    def note_open_replies(self, started: Iterable[Ticket], order: WeightsOrder) -> None:
        """Takes in the requests that have started, at the moment when `order` gives way to a new one."""
        self._forget_finished()
        for ticket in started:
            self._open_replies.setdefault(ticket, _OpenReply(ticket.generation.weights, order))

    def tell_of_use(self) -> None:
        stamp = self._switchboard.weights.stamp
        if not stamp:
            return
        self._forget_finished()
        earlier = tuple(dict.fromkeys(reply.order for reply in self._open_replies.values()))
        for remote in self._roster.linked:
            remote.tell_of_weights_in_use(WeightsInUse(stamp=stamp, earlier=earlier))

    def _forget_finished(self) -> None:
        for ticket, reply in list(self._open_replies.items()):
            if ticket.generation.ended or ticket.generation.weights != reply.fingerprint:
                del self._open_replies[ticket]

    async def _await_workers(self, order: WeightsOrder) -> None:
        had_worker_at = time.monotonic()
        while self._switchboard.weights == order:
            conditions = [remote.welcome.condition for remote in self._roster.ready]
            if conditions and all(condition.weights_stamp == order.stamp for condition in conditions):
                if problem := next((each.weights_problem for each in conditions if each.weights_problem), None):
                    raise Unavailable(503, f"the files passed their check, but a worker could not load them: {problem}")
                return
            if conditions:
                had_worker_at = time.monotonic()
            elif time.monotonic() - had_worker_at > self._resume_timeout:
                problem = f"no worker was ready for {self._resume_timeout:g} s"
                raise Unavailable(503, f"{problem}, and the next one will load the new weights: see /health")
            await asyncio.sleep(POLL_SECONDS)
        raise Unavailable(409, "another update has taken this one's place")
