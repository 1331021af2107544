"""Has every ready worker read an admin's files, which is the first step of loading an adapter or other weights."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from paged_common.link.messages import CheckWeights, FilesRead, ReadAdapter
from paged_inference_engine.api import RequestError

from ..generations.generation import Unavailable
from .remote import Remote
from .roster import Roster
from .switchboard import POLL_SECONDS

Answers = dict[Remote, FilesRead | None]  # These workers were asked, and those with None have not answered yet.


class Readings:
    def __init__(self, roster: Roster, resume_timeout: float) -> None:
        self._roster = roster
        self._resume_timeout = resume_timeout
        self.under_way: dict[str, Answers] = {}  # The key is the question's id.

    @contextmanager
    def opened(self, id: str) -> Iterator[Answers]:
        self.under_way[id] = {}
        try:
            yield self.under_way[id]
        finally:
            del self.under_way[id]

    async def digest_of(
        self, question: ReadAdapter | CheckWeights, answers: Answers, *, source: str, param: str
    ) -> str:
        """Raises `RequestError` if a worker refuses the files. The replacement of one that dies is asked too."""
        had_worker_at = time.monotonic()
        while True:
            ready = self._roster.ready
            for remote in ready:
                if remote not in answers:
                    answers[remote] = None
                    remote.tell(question)
            given = [answer for answer in answers.values() if answer]
            if refusal := next((answer.error for answer in given if answer.error), None):
                raise RequestError(refusal, param)
            if len({answer.digest for answer in given}) > 1:
                raise RequestError(f"the workers found different files at {source}", param)
            if ready and all(answers.get(remote) for remote in ready):
                return given[0].digest
            if ready:
                had_worker_at = time.monotonic()
            elif time.monotonic() - had_worker_at > self._resume_timeout:
                raise Unavailable(503, f"nothing was loaded, since no worker was ready for {self._resume_timeout:g} s")
            await asyncio.sleep(POLL_SECONDS)

    def take_answer(self, remote: Remote, answer: FilesRead) -> None:
        if answer.id in self.under_way:
            self.under_way[answer.id][remote] = answer

    def forget_questions_to(self, remote: Remote) -> None:
        """Has a worker asked again when it has a new link, since it may be a new process."""
        for answers in self.under_way.values():
            answers.pop(remote, None)
