"""Streams requests through a real frontend and real workers while killing, freezing, cutting off and draining them.

The engine is the fake one, so every token is checked. The seed fixes the requests and the faults, but not their timing.

python -m tests.load.chaos [--requests 10000] [--faults 120] [--seed 0]
"""

import argparse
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

from tests.fake_engine.fake_engine import expected_text
from tests.load.client import Reply, complete
from tests.proxy import Proxy
from tests.servers import Paged, Server, byte_model, free_endpoint

WORKERS, CLIENTS = 3, 192
FAULTS = ("kill", "freeze", "reset", "drain")
OUTCOMES = ("right", "wrong", "stuck", "failed")
STUCK_SECONDS = 120
SECRET = ("--link-secret", "chaos")


class Place:
    """A worker behind a proxy, replaced whenever it ends."""

    def __init__(self, model, stack):
        self._endpoint, self._model, self._stack = free_endpoint(), model, stack
        self.proxy = stack.enter_context(Proxy(self._endpoint))
        self.struck = False
        self._start()

    def _start(self):
        flags = "--bind", self._endpoint, "--max-num-seqs", 64, *SECRET  # fewer slots than clients, so some queue
        self.worker = self._stack.enter_context(Paged("worker", self._model, *flags, fake=True))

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
    def __init__(self, server, places, requests, faults, seed):
        self.server, self.places, self.requests, self.seed = server, places, requests, seed
        self.plan = [FAULTS[i % len(FAULTS)] for i in range(faults)]
        self.counts = Counter(dict.fromkeys([*OUTCOMES, "hung up", *FAULTS], 0))
        self.sent, self.memory, self.struck_all = 0, [], False

    async def run(self):
        await asyncio.gather(self._strike_all(), *(self._client() for _ in range(CLIENTS)))

    async def _strike_all(self):
        """Each fault hits a worker that is ready, spread over the run. Several can be out at once, even all."""
        chance, strikes = random.Random(self.seed), []
        chance.shuffle(self.plan)
        for i, fault in enumerate(self.plan):
            while True:
                ready = {worker["endpoint"] for worker in await asyncio.to_thread(self.server.ready_workers)}
                targets = [place for place in self.places if place.proxy.endpoint in ready and not place.struck]
                if targets and self.sent >= self.requests * i / len(self.plan):
                    break
                await asyncio.sleep(0.05)
            place = targets[int(chance.random() * len(targets))]
            place.struck = True
            strikes.append(asyncio.create_task(place.strike(fault, chance.uniform(1, 5))))  # noticed after 3 s
            self.counts[fault] += 1
            self.memory.append(self.server.process.memory_info().rss / 1e6)
            await asyncio.sleep(chance.uniform(0, 0.3))
        await asyncio.gather(*strikes)
        self.struck_all = True

    async def _client(self):
        while sum(self.counts[outcome] for outcome in OUTCOMES) < self.requests or not self.struck_all:
            self.sent += 1
            self.counts[await self._request(random.Random(f"{self.seed} {self.sent}"))] += 1

    async def _request(self, chance):
        prompt = "".join(chance.choices("01", k=chance.randint(1, 200)))
        length, n, seed = chance.randint(1, 200), chance.choice([1, 1, 1, 3]), chance.randrange(1000)
        wanted = [expected_text(prompt, length, seed + i) for i in range(n)]
        body, tokens = {"prompt": prompt, "max_tokens": length, "n": n, "seed": seed, "temperature": 1}, n * length
        if n == 1 and length > 3 and chance.random() < 0.2:
            body["stop"] = stop = wanted[0][length // 2 :][:3]
            wanted = [wanted[0].partition(stop)[0]]
            tokens = len(wanted[0] + stop)
        hang_up = chance.random() < 0.05
        try:
            async with asyncio.timeout(chance.uniform(0, 0.5) if hang_up else STUCK_SECONDS):
                reply = await complete(self.server.port, Reply(), **body)
        except TimeoutError:
            return "hung up" if hang_up else "stuck"
        if reply.error:
            print(reply.error, file=sys.stderr)
            return "failed"
        usage = reply.usage["prompt_tokens"], reply.usage["completion_tokens"]
        return "right" if reply.texts == dict(enumerate(wanted)) and usage == (len(prompt), tokens) else "wrong"


def run(requests, faults, seed):
    """The counts of each outcome and fault, and what the run left behind."""
    with ExitStack() as stack:
        model = byte_model(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        places = [Place(model, stack) for _ in range(WORKERS)]
        endpoints = ",".join(place.proxy.endpoint for place in places)
        server = stack.enter_context(Server("frontend", model, "--workers", endpoints, *SECRET)).wait_ready(WORKERS)

        def descriptors():
            """The least of a few looks, since one may catch a connection that is closing."""
            processes = [server.process, *(place.worker.process for place in places)]
            return min(time.sleep(0.05) or sum(map(psutil.Process.num_fds, processes)) for _ in range(5))

        server.post("/generate", prompt="libuv keeps a spare descriptor after its first connection", max_tokens=1)
        before, chaos = descriptors(), Chaos(server, places, requests, faults, seed)
        asyncio.run(chaos.run())
        with suppress(AssertionError):  # the report says what is left
            server.wait_ready(WORKERS).wait_idle()
        metrics, quarter = server.metrics(), len(chaos.memory) // 4
        return dict(chaos.counts) | {
            "tokens": metrics["generated_tokens"],
            "resumes": metrics["resumes"],
            "leaked blocks": metrics["total_blocks"] - metrics["free_blocks"],
            "leaked descriptors": max(descriptors() - before, 0),
            "tracebacks": server.log.count("Traceback"),
            "MB by quarter": [round(statistics.median(chaos.memory[i * quarter :][:quarter])) for i in range(4)],
        }


def problems(report):
    """Memory may grow in the first quarter, while buffers and the router's tables fill."""
    bad = ("wrong", "stuck", "failed", "leaked blocks", "leaked descriptors", "tracebacks")
    _, second, _, last = report["MB by quarter"]
    return [name for name in bad if report[name]] + ["memory grows"] * (last > 1.1 * second)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10000, help="at least this many are checked")
    parser.add_argument("--faults", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    report = run(**vars(parser.parse_args()))
    print(*(f"{name}: {value}" for name, value in report.items()), sep="\n")
    sys.exit(f"FAILED: {', '.join(problems(report))}" if problems(report) else 0)
