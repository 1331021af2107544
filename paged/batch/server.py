"""A server with no port: the frontend's app in this process, and workers that are restarted as under `paged serve`."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import IO, Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from paged_common.settings import FrontendSettings, ServeSettings
from paged_frontend.app import create_app
from paged_frontend.http.gate import FINGERPRINT_HEADER
from paged_frontend.serving.catalog import Catalog

from ..supervised import Child
from ..supervisor import POLL_SECONDS, plan_workers
from .lines import Response


@dataclass(frozen=True, slots=True, kw_only=True)
class PrivateServer:
    app: ASGIApp
    catalog: Catalog
    models: list[str]  # the names that its replies carry: each model's, and then its adapters'
    slots: int  # the sequences that its workers can run at once

    async def post(self, path: str, body: bytes, reply: IO[bytes]) -> Response:
        """Calls a route, and writes the body of its response to `reply` piece by piece.

        httpx.ASGITransport holds the whole body twice over, even for a streaming call: 144 MB for a reply of 73 MB.
        """
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        start: Message = {}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                start.update(message)
            else:
                reply.write(message["body"])

        request_headers = [(b"host", b"localhost")]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": request_headers}
        await self.app(scope, inbox.get, send)
        headers = Headers(raw=start["headers"])
        return Response(
            status_code=start["status"],
            request_id=headers["x-request-id"],
            system_fingerprint=headers.get(FINGERPRINT_HEADER),
            body=reply,
        )

    def fingerprints(self) -> Iterator[tuple[str, str]]:
        """Yields each model's name with the fingerprint of each set of weights that is ready to answer for it."""
        for service in self.catalog.services:
            for adapter in None, *service.adapters:
                for fingerprint in service.pool.fingerprints(adapter):
                    yield adapter or service.name, fingerprint


def answering_names(settings: ServeSettings) -> list[str]:
    names = []
    for model in settings.each_model():
        names += [model.model_names[0], *(adapter.name for adapter in model.adapters)]
    return names


@asynccontextmanager
async def private_server(settings: ServeSettings, tasks: asyncio.TaskGroup) -> AsyncIterator[PrivateServer]:
    """Yields the server once each model has a worker. One that fails to start raises its `SetupError` in `tasks`."""
    workers, frontend_settings = plan_workers(settings, all_must_start=True)
    app = create_app(FrontendSettings(**_private(frontend_settings)))
    catalog: Catalog = app.state.catalog
    tending = tasks.create_task(_tend(workers))
    try:
        async with app.router.lifespan_context(app):
            slots = 0
            for service, model in zip(catalog.services, settings.each_model(), strict=True):
                await service.pool.was_ready.wait()
                slots += service.pool.info.max_num_seqs * model.data_parallel_size
            yield PrivateServer(app=app, catalog=catalog, models=answering_names(settings), slots=slots)
    finally:
        tending.cancel()
        for worker in workers:
            worker.kill()


def _private(given: dict[str, Any]) -> dict[str, Any]:
    """Adapts a frontend's settings to a batch. Nobody else can call the server, and the batch limits its own queue."""
    unlimited = {"max_queued_requests": 2**31, "max_queued_image_bytes": 2**63}
    models = [entry | unlimited for entry in given.get("models", [])]
    return given | unlimited | {"models": models, "api_key": None, "tenants": None, "root_path": None}


async def _tend(workers: list[Child]) -> None:
    while True:
        for worker in workers:
            worker.tend()
        await asyncio.sleep(POLL_SECONDS)
