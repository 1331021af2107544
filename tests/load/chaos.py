"""Sends requests through real frontends and real workers while killing, freezing, cutting off and draining the workers.

The engine is the fake one, so every token is checked. The seed fixes the requests and the faults, but not their timing.
`benchmarks.load.chaos` runs it at length.
"""

import asyncio
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.load.client import Reply, allow_connections, complete
from tests.load.orders import Order
from tests.proxy import Proxy
from tests.servers import Paged, Server, byte_model, free_endpoint

FRONTENDS = 2
WORKERS = [  # the alphabet that its weights write, and its flags
    ("a", ("--max-num-seqs", 64)),
    ("a", ("--max-num-seqs", 32, "--num-blocks", 160)),  # runs out of blocks before slots
    ("a", ("--max-num-seqs", 16, "--max-model-len", 128)),  # too small for about half of the requests
    ("A", ("--max-num-seqs", 48)),
]
FAULTS = ("kill", "freeze", "reset", "drain")
OUTCOMES = ("right", "wrong", "stuck", "failed")
# A batch or a low priority may wait for minutes while others are served. Once the clients have stopped, nothing may.
STUCK_SECONDS = 60  # without any request ending
PACE = {"FAKE_STEP_SECONDS": "0.015"}  # slower than the frontends, so that the queue forms behind them
DRAIN_SECONDS = 1  # Some streams finish in this time, and the rest wait for the replacement.
PROGRESS_FAULTS = 50  # between two lines of progress
SECRET = ("--link-secret", "chaos")


class Place:
    """A worker behind a proxy, replaced whenever it ends."""

    def __init__(self, model, flags, stack):
        endpoint = free_endpoint()
        self._command = "worker", model, "--bind", endpoint, "--shutdown-timeout", DRAIN_SECONDS, *flags, *SECRET
        self.proxy = stack.enter_context(Proxy(endpoint))
        self.struck = False
        self._life = stack.enter_context(ExitStack())
        self._start()

    def _start(self):
        self._life.close()
        self.worker = self._life.enter_context(Paged(*self._command, fake=True, env=PACE))

    async def strike(self, fault, freeze_seconds):
        process = self.worker.process
        if fault == "reset":
            self.proxy.reset()
        elif fault == "freeze":
            process.suspend()
            await asyncio.sleep(freeze_seconds)
            process.resume()
        else:
            process.kill() if fault == "kill" else process.terminate()
            status = await asyncio.to_thread(self.worker.wait)
            assert fault == "kill" or status == 0, self.worker.log
            self._start()
        await asyncio.sleep(0.1)
        self.struck = False


class Chaos:
    def __init__(self, servers, places, requests, faults, largest_batch, seed):
        self.servers, self.places = servers, places
        self.alphabets = {}  # The replies show which one each fingerprint writes in.
        self.requests, self.largest_batch, self.seed = requests, largest_batch, seed
        self.plan = [FAULTS[i % len(FAULTS)] for i in range(faults)]
        self.counts = Counter(dict.fromkeys([*OUTCOMES, "hung up", "batches", *FAULTS], 0))
        self.deadlines, self.ended_at = set(), time.monotonic()
        self.longest_by_priority = Counter()  # seconds, of a request with one choice
        self.sent, self.memory, self.waiting, self.struck_all = 0, [], [], False

    async def run(self, clients):
        """Each frontend has its share of the clients, and one more that sends only the largest batches."""
        usual = [self._client(self.servers[i % FRONTENDS]) for i in range(clients)]
        large = [self._client(server, prompts=self.largest_batch) for server in self.servers]
        watchdog = asyncio.create_task(self._end_the_stuck())
        await asyncio.gather(self._strike_all(), *usual, *large)
        watchdog.cancel()

    async def _end_the_stuck(self):
        while True:
            await asyncio.sleep(1)
            while self.deadlines and time.monotonic() - self.ended_at > STUCK_SECONDS:
                self.deadlines.pop().reschedule(0)

    async def _strike_all(self):
        """Each fault hits a worker that is ready, spread over the run. Several can be out at once, even all."""
        chance, strikes = random.Random(self.seed), []
        chance.shuffle(self.plan)
        for i, fault in enumerate(self.plan):
            while True:
                ready = {worker["endpoint"] for worker in await asyncio.to_thread(self.servers[0].ready_workers)}
                targets = [place for place in self.places if place.proxy.endpoint in ready and not place.struck]
                if targets and self.sent >= self.requests * i / len(self.plan):
                    break
                await asyncio.sleep(0.1)
            place = targets[int(chance.random() * len(targets))]
            place.struck = True
            strikes.append(asyncio.create_task(place.strike(fault, chance.uniform(1, 5))))  # noticed after 3 s
            self.counts[fault] += 1
            self.memory.append(max(server.process.memory_info().rss for server in self.servers) / 1e6)
            strikes.append(asyncio.create_task(asyncio.to_thread(self._note_waiting)))
            if (i + 1) % PROGRESS_FAULTS == 0:
                outcomes = ", ".join(f"{self.counts[outcome]} {outcome}" for outcome in OUTCOMES)
                print(f"after {i + 1} faults: {outcomes}; {self.memory[-1]:.0f} MB", file=sys.stderr)
            await asyncio.sleep(chance.uniform(0, 0.3))
        await asyncio.gather(*strikes)
        self.struck_all = True

    def _note_waiting(self):
        first, *others = self.servers
        queued_elsewhere = sum(server.series("paged_parked_requests")[0] for server in others)
        self.waiting.append(first.metrics()["waiting"] + queued_elsewhere)

    async def _client(self, server, prompts=None):
        while sum(self.counts[outcome] for outcome in OUTCOMES) < self.requests or not self.struck_all:
            self.sent += 1
            self.counts[await self._request(server, random.Random(f"{self.seed} {self.sent}"), prompts)] += 1

    async def _request(self, server, chance, prompts):
        order, hang_up = Order.draw(chance, prompts), chance.random() < 0.05
        sent_at = time.monotonic()
        try:
            async with asyncio.timeout(chance.uniform(0, 2) if hang_up else None) as deadline:
                if not hang_up:
                    self.deadlines.add(deadline)
                reply = await complete(server.port, Reply(), **order.body())
                self.deadlines.discard(deadline)
        except TimeoutError:
            return "hung up" if hang_up else "stuck"
        self.ended_at = time.monotonic()
        if len(order.prompts) == order.n == 1:
            self.longest_by_priority |= {order.priority: round(self.ended_at - sent_at)}
        self.counts["batches"] += len(order.prompts) > 1
        if reply.error:
            print(reply.error, file=sys.stderr)
            return "failed"
        return "right" if order.is_answered_by(reply, self.alphabets) else "wrong"


def run(requests, faults, clients, largest_batch, seed):
    """The counts of each outcome and fault, and what the run left behind."""
    allow_connections()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        models = {alphabet: byte_model(folder / str(ord(alphabet)), alphabet) for alphabet in "aA"}
        places = [Place(models[alphabet], flags, stack) for alphabet, flags in WORKERS]
        command = "frontend", models["a"], "--workers", ",".join(place.proxy.endpoint for place in places), *SECRET
        servers = [stack.enter_context(Server(*command, "--max-queued-requests", 2**20)) for _ in range(FRONTENDS)]

        def descriptors():
            """The least of a few looks, since one may catch a connection that is closing."""
            processes = [each.process for each in (*servers, *(place.worker for place in places))]
            return min(time.sleep(0.05) or sum(map(psutil.Process.num_fds, processes)) for _ in range(5))

        for server in servers:  # libuv keeps a spare descriptor after its first connection
            server.wait_ready(len(WORKERS)).post("/generate", prompt="first", max_tokens=1)
        before, started = descriptors(), time.monotonic()
        chaos = Chaos(servers, places, requests, faults, largest_batch, seed)
        asyncio.run(chaos.run(clients))
        with suppress(AssertionError):  # the report says what is left
            for server in servers:
                server.wait_ready(len(WORKERS)).wait_idle()
        metrics, quarter = servers[0].metrics(), len(chaos.memory) // 4
        return dict(chaos.counts) | {
            "seconds": round(time.monotonic() - started),
            "longest request by priority, seconds": dict(sorted(chaos.longest_by_priority.items())),
            "waiting at a fault, median": round(statistics.median(chaos.waiting)),
            **{
                name: round(sum(server.series(f"paged_{name}_total")[0] for server in servers))
                for name in ("generated_tokens", "resumes", "yields")
            },
            "leaked blocks": metrics["total_blocks"] - metrics["free_blocks"],
            "leaked descriptors": max(descriptors() - before, 0),
            "tracebacks": sum(server.log.count("Traceback") for server in servers),
            "MB by quarter": [round(statistics.median(chaos.memory[i * quarter :][:quarter])) for i in range(4)],
        }


def problems(report):
    """Memory may grow in the first quarter, while buffers and the router's tables fill."""
    bad = ("wrong", "stuck", "failed", "leaked blocks", "leaked descriptors", "tracebacks")
    _, second, _, last = report["MB by quarter"]
    found = [name for name in bad if report[name]]
    if last > 1.1 * second:
        found.append("memory grows")
    return found
