"""Knows one model's LoRA adapters, and loads and unloads them at run time.

A load has two steps, so that a bad adapter changes nothing. Every ready worker first reads it. Only then does it enter
the `Switches`, which bring it to every other frontend.
"""

import asyncio
import secrets
import time
from collections.abc import Iterable

from msgspec import structs

from paged_common.link.messages import AdapterChoice, AdapterLoad, AdapterRead, ReadAdapter
from paged_common.sources.adapters import Adapter
from paged_inference_engine.api import RequestError

from ..generations.generation import Unavailable
from .remote import Remote
from .roster import Roster
from .switchboard import POLL_SECONDS, Switchboard

MAX_LOADED = 1000  # Every order carries the list of them to every process.

Reading = dict[Remote, AdapterRead | None]  # These workers were asked, and those with None have not answered yet.


class Adapters:
    def __init__(self, roster: Roster, switchboard: Switchboard, *, named: list[str], resume_timeout: float) -> None:
        """`named` has the names in this frontend's own settings."""
        self._roster = roster
        self._switchboard = switchboard
        self._named = named
        self._resume_timeout = resume_timeout
        self._readings: dict[str, Reading] = {}  # The key is the id of a load that is under way.

    @property
    def names(self) -> list[str]:
        """Lists those in the settings, those that a worker has started with, and those that an admin has loaded."""
        orders = self._switchboard.adapters
        names = dict.fromkeys([*self._named, *self._roster.adapters, *orders])
        return [name for name in names if name not in orders or orders[name].load]

    def choice_for(self, name: str | None) -> AdapterChoice:
        """Returns what a name stands for now. A request keeps that to its end, whatever is loaded meanwhile."""
        order = self._switchboard.adapters.get(name) if name else None
        return order.load if order and order.load else name

    def check_served(self, name: str) -> None:
        if name not in self.names:
            raise RequestError(f"the adapter {name} has just been unloaded", "model")
        if isinstance(self.choice_for(name), AdapterLoad):
            ready = self._roster.ready
            if ready and not any(remote.welcome.info.max_lora_rank for remote in ready):
                raise Unavailable(503, f"no worker has room for the adapter {name}: start them with --max-lora-rank")
        elif name not in self._roster.adapters:
            raise Unavailable(503, f"no worker has the adapter {name}: give it in their --lora-modules")

    async def load(self, adapter: Adapter) -> None:
        """Returns once every frontend has been told. Raises `RequestError` with the cause if a worker refuses it."""
        loaded = {name for name, order in self._switchboard.adapters.items() if order.load}
        if len(loaded | {adapter.name}) > MAX_LOADED:
            raise RequestError(f"{MAX_LOADED} adapters are loaded, which is the most: unload one first", "lora_name")
        load = AdapterLoad(id=secrets.token_hex(16), name=adapter.name, source=adapter.source, base=adapter.base)
        self._readings[load.id] = {}
        try:
            digest = await self._read_everywhere(load)
            await self._switchboard.order_adapter(load.name, structs.replace(load, digest=digest))
        finally:
            del self._readings[load.id]

    async def unload(self, name: str) -> None:
        was_given = name in self._named or name in self._roster.adapters
        await self._switchboard.order_adapter(name, None, is_permanent=was_given)

    def take_answer(self, remote: Remote, answer: AdapterRead) -> None:
        if answer.id in self._readings:
            self._readings[answer.id][remote] = answer

    def forget_questions_to(self, remote: Remote) -> None:
        """Has a worker asked again when it has a new link, since it may be a new process."""
        for reading in self._readings.values():
            reading.pop(remote, None)

    def tell_of_use(self, choices: Iterable[AdapterChoice]) -> None:
        """Keeps workers from dropping an adapter that is being loaded, or that an open request still needs."""
        of_requests = {choice.id for choice in choices if isinstance(choice, AdapterLoad)}
        in_use = frozenset(of_requests | self._readings.keys())
        for remote in self._roster.linked:
            remote.tell_of_adapters_in_use(in_use)

    async def _read_everywhere(self, load: AdapterLoad) -> str:
        """Returns the content's digest. If the workers die meanwhile, their replacements are asked."""
        reading = self._readings[load.id]
        had_worker_at = time.monotonic()
        while True:
            ready = self._roster.ready
            for remote in ready:
                if remote not in reading:
                    reading[remote] = None
                    remote.tell(ReadAdapter(load))
            answers = [answer for answer in reading.values() if answer]
            if refusal := next((answer.error for answer in answers if answer.error), None):
                raise RequestError(refusal, "lora_path")
            if len({answer.digest for answer in answers}) > 1:
                raise RequestError(f"the workers found different files at {load.source}", "lora_path")
            if ready and all(reading.get(remote) for remote in ready):
                return answers[0].digest
            if ready:
                had_worker_at = time.monotonic()
            elif time.monotonic() - had_worker_at > self._resume_timeout:
                raise Unavailable(503, f"nothing was loaded, since no worker was ready for {self._resume_timeout:g} s")
            await asyncio.sleep(POLL_SECONDS)
