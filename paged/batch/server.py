"""A server with no port: the frontend's app in this process, and workers that are restarted as under `paged serve`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx

from paged_common.settings import FrontendSettings, ServeSettings
from paged_frontend.app import create_app

from ..supervisor import POLL_SECONDS, Child, plan_workers, socket_folder

# Nobody else can call it, and the batch limits its own queue.
_PRIVATE: dict[str, Any] = {"api_key": None, "root_path": None, "max_queued_requests": 2**31}


@asynccontextmanager
async def private_server(
    settings: ServeSettings, tasks: asyncio.TaskGroup
) -> AsyncIterator[tuple[httpx.AsyncClient, int]]:
    """Once a worker is ready: a client, and how many sequences can run at once.

    A worker that fails to start raises its `SetupError` in `tasks`.
    """
    with socket_folder() as folder:
        workers, endpoints = plan_workers(settings, folder)
        app = create_app(FrontendSettings(**settings.model_dump(exclude_unset=True) | _PRIVATE, workers=endpoints))
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://batch", trust_env=False)
        tending = tasks.create_task(_tend(workers))
        try:
            async with app.router.lifespan_context(app), client:
                await app.state.pool.was_ready.wait()
                yield client, app.state.pool.info.max_num_seqs * len(workers)
        finally:
            tending.cancel()
            for worker in workers:
                worker.kill()


async def _tend(workers: list[Child]) -> None:
    while True:
        for worker in workers:
            worker.tend()
        await asyncio.sleep(POLL_SECONDS)
