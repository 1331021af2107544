"""How a burst of clients gets in. It is counted in turns of the event loop, not in seconds."""

import asyncio
import socket
from contextlib import ExitStack

import uvloop

from paged_frontend.http.connection import entrances
from paged_frontend.http.gate import Gate


def test_waiting_connections_are_accepted_in_a_few_turns():
    accepted = []

    class Counted(asyncio.Protocol):
        def connection_made(self, transport):
            accepted.append(transport.close())

    async def turns_to_accept(count):
        loop, listener, turns = asyncio.get_running_loop(), socket.create_server(("127.0.0.1", 0)), 0
        with ExitStack() as stack:
            for entrance in entrances(listener):
                stack.callback((await loop.create_server(Counted, sock=entrance, backlog=count)).close)
            for _ in range(count):
                stack.enter_context(socket.create_connection(listener.getsockname()))
            while len(accepted) < count:
                await asyncio.sleep(0)
                turns += 1
        return turns

    assert uvloop.run(turns_to_accept(100)) < 10


def test_the_first_of_a_burst_is_served_before_the_last_is_parsed():
    order = []

    async def route(scope, receive, send):
        order.append("parsed")
        await asyncio.sleep(0)  # as when it tokenizes
        order.append("submitted")

    async def request(gate):
        inbox = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": b"{}"})
        await gate({"type": "http", "method": "POST", "path": "/generate", "headers": []}, inbox.get, None)

    async def burst():
        gate = Gate(route, api_keys=[])
        await asyncio.gather(*(request(gate) for _ in range(256)))

    uvloop.run(burst())
    assert order.count("submitted") == 256
    assert order.index("submitted") <= 128
