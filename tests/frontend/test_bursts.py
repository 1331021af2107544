"""How a burst of clients gets in, and how a client's work ends. Both are counted in turns and steps, not in seconds."""

import asyncio
import socket
import threading
from contextlib import ExitStack

import uvloop

from paged_common.settings import HttpSettings
from paged_frontend.http.acceptor import Acceptor
from paged_frontend.http.access import AllowedHosts, ApiKeys
from paged_frontend.http.gate import ARRIVALS_PER_TURN, Gate
from paged_frontend.http.refusals import Refusals
from paged_frontend.telemetry.registry import Registry
from paged_frontend.threads.cancellation import WorkCancelled, check_cancelled, in_thread


def refusals():
    return Refusals(Registry())


def open_gate(route):
    return Gate(route, keys=ApiKeys(HttpSettings()), hosts=AllowedHosts([]), refusals=refusals())


async def post(gate, inbox):
    inbox.put_nowait({"type": "http.request", "body": b"{}"})
    await gate({"type": "http", "method": "POST", "path": "/generate", "headers": []}, inbox.get, None)


def test_waiting_connections_are_accepted_in_a_few_turns():
    accepted = []

    class Counted(asyncio.Protocol):
        def connection_made(self, transport):
            accepted.append(transport.close())

    async def turns_to_accept(count):
        listener = socket.create_server(("127.0.0.1", 0), backlog=count)
        acceptor = Acceptor(
            listener,
            new_connection=Counted,
            connections=(),
            count_workers=lambda: 1,
            refusals=refusals(),
            per_turn=ARRIVALS_PER_TURN,
            tls=None,
            client_timeout=30,
        )
        turns = 0
        with ExitStack() as stack:
            acceptor.start()
            stack.callback(acceptor.close)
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

    async def burst():
        gate = open_gate(route)
        await asyncio.gather(*(post(gate, asyncio.Queue()) for _ in range(256)))

    uvloop.run(burst())
    assert order.count("submitted") == 256
    assert order.index("submitted") <= 128


def test_a_hang_up_stops_that_client_s_work_in_a_thread_and_no_other():
    both_started = threading.Barrier(3)
    may_go_on = threading.Event()
    endings = []

    def work():
        both_started.wait(20)
        may_go_on.wait(20)
        try:
            check_cancelled()
        except WorkCancelled:
            endings.append("stopped")
            raise
        endings.append("finished")

    async def route(scope, receive, send):
        await in_thread(work)

    async def one_of_two_leaves():
        gate = open_gate(route)
        inbox = asyncio.Queue()
        leaving = asyncio.create_task(post(gate, inbox))
        staying = asyncio.create_task(post(gate, asyncio.Queue()))
        await asyncio.to_thread(both_started.wait, 20)
        inbox.put_nowait({"type": "http.disconnect"})
        await leaving
        await asyncio.sleep(0)  # the turn in which the route sees that it is cancelled
        may_go_on.set()
        await staying

    uvloop.run(one_of_two_leaves())
    assert sorted(endings) == ["finished", "stopped"]
