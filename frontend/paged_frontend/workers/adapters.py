"""Knows one model's LoRA adapters, and loads and unloads them at run time.

A load has two steps, so that a bad adapter changes nothing. Every ready worker first reads it. Only then does it enter
the `Switches`, which bring it to every other frontend.
"""

import secrets
from collections.abc import Iterable

from msgspec import structs

from paged_common.link.messages import AdapterChoice, AdapterLoad, ReadAdapter
from paged_common.sources.adapters import Adapter
from paged_inference_engine.api import RequestError

from ..generations.generation import Unavailable
from .readings import Readings
from .roster import Roster
from .switchboard import Switchboard

MAX_LOADED = 1000  # Every order carries the list of them to every process.


class Adapters:
    def __init__(self, roster: Roster, switchboard: Switchboard, readings: Readings, *, named: list[str]) -> None:
        """`named` has the names in this frontend's own settings."""
        self._roster = roster
        self._switchboard = switchboard
        self._named = named
        self._readings = readings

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
        with self._readings.opened(load.id) as answers:
            digest = await self._readings.digest_of(ReadAdapter(load), answers, source=load.source, param="lora_path")
            await self._switchboard.order_adapter(load.name, structs.replace(load, digest=digest))

    async def unload(self, name: str) -> None:
        was_given = name in self._named or name in self._roster.adapters
        await self._switchboard.order_adapter(name, None, is_permanent=was_given)

    def tell_of_use(self, choices: Iterable[AdapterChoice]) -> None:
        """Keeps workers from dropping an adapter that is being loaded, or that an open request still needs."""
        of_requests = {choice.id for choice in choices if isinstance(choice, AdapterLoad)}
        in_use = frozenset(of_requests | self._readings.under_way.keys())
        for remote in self._roster.linked:
            remote.tell_of_adapters_in_use(in_use)
