"""A server with no port: the frontend's app in this process, and workers that are restarted as under `paged serve`."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from paged_common.settings import FrontendSettings, ServeSettings
from paged_frontend.app import create_app

from ..supervised import Child
from ..supervisor import POLL_SECONDS, plan_workers

# Nobody else can call it, and the batch limits its own queue.
_PRIVATE: dict[str, Any] = {"api_key": None, "root_path": None, "max_queued_requests": 2**31}


@dataclass(frozen=True, slots=True)
class PrivateServer:
    app: ASGIApp
    models: list[str]  # the names that its replies carry
    slots: int  # sequences that its workers can run at once

    async def post(self, path: str, body: bytes) -> tuple[int, str, dict[str, Any]]:
        """The reply's status, request id and JSON."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
        await self.app(scope, inbox.get, send)
        head, *pieces = sent
        reply = json.loads(b"".join(piece["body"] for piece in pieces))
        return head["status"], Headers(raw=head["headers"])["x-request-id"], reply


def answering_names(settings: ServeSettings) -> list[str]:
    return [settings.model_names[0], *(adapter.name for adapter in settings.adapters)]


@asynccontextmanager
async def private_server(settings: ServeSettings, tasks: asyncio.TaskGroup) -> AsyncIterator[PrivateServer]:
    """Once a worker is ready. One that fails to start raises its `SetupError` in `tasks`."""
    workers, link = plan_workers(settings)
    app = create_app(FrontendSettings(**settings.model_dump(exclude_unset=True) | _PRIVATE | link))
    tending = tasks.create_task(_tend(workers))
    try:
        async with app.router.lifespan_context(app):
            await app.state.pool.was_ready.wait()
            slots = app.state.pool.info.max_num_seqs * len(workers)
            yield PrivateServer(app, models=answering_names(settings), slots=slots)
    finally:
        tending.cancel()
        for worker in workers:
            worker.kill()


async def _tend(workers: list[Child]) -> None:
    while True:
        for worker in workers:
            worker.tend()
        await asyncio.sleep(POLL_SECONDS)
