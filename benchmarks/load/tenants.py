"""Measures a tenant's short requests beside another tenant that has 1,000 requests waiting.

The same load is then sent with --api-key, whose keys share one queue. Without MODEL it runs the fake engine, with
steps of 20 ms and 64 slots.

python -m benchmarks.load.tenants [--tokens 100] [MODEL [FLAGS]]
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.load.crowd import STEADY, WAITING, in_background
from tests.load.client import Reply, allow_connections, complete
from tests.servers import Server, byte_model

REQUESTS = WAITING + 400  # The extra ones make up for those that run, or end while the rest are being sent.
TENANTS = "[{name: bulk, keys: [bulk-key]}, {name: chat, keys: [chat-key]}]"
AIM = 0.05


async def beside_a_crowd(server, tokens):
    """Returns the seconds in which the last 1,000 waiting requests end, and those of each short request meanwhile."""
    body = {"stream": False, "key": "bulk-key", "max_tokens": tokens, "priority": -1, **STEADY}
    calls = [complete(server.port, Reply(), prompt=f"{i} is a number", **body) for i in range(REQUESTS)]
    waits = []
    async with in_background(calls) as crowd:
        for condition in (lambda: waiting(server) > WAITING), (lambda: waiting(server) <= WAITING):
            await asyncio.to_thread(server.wait_for, condition, 600)
        started = time.monotonic()
        while not all(task.done() for task in crowd):
            sent = time.monotonic()
            short = await complete(server.port, Reply(), key="chat-key", prompt="Hello", max_tokens=8, **STEADY)
            assert not short.error, short.error
            waits.append(time.monotonic() - sent)
            await asyncio.sleep(0.5)
        replies = [task.result() for task in crowd]
    assert not any(reply.error for reply in replies)
    return max(reply.last_at for reply in replies) - started, waits


def waiting(server):
    return server.metrics()["waiting"]


def measure(title, flags, is_fake, tokens):
    """Prints the figures, and returns the longest short request as a share of the crowd's time."""
    with Server("serve", *flags, fake=is_fake, env={"FAKE_STEP_SECONDS": "0.02"}) as server:
        server.wait_for(server.ready_workers, 600)  # The first start may download and compile.
        seconds, waits = asyncio.run(beside_a_crowd(server, tokens))
    share = max(waits) / seconds
    figures = f"median {statistics.median(waits):.2f} s, longest {max(waits):.2f} s ({share:.1%})"
    print(f"{title}: the crowd took {seconds:.1f} s; {len(waits)} requests of 8 tokens: {figures}", flush=True)
    return share


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--tokens", type=int, default=100, help="in the reply to each waiting request")
    options, given = parser.parse_known_args()
    allow_connections()
    with tempfile.TemporaryDirectory() as folder:
        tenants = Path(folder, "tenants.yaml")
        tenants.write_text(TENANTS)
        flags = given or [byte_model(Path(folder, "model")), "--max-num-seqs", 64]
        share = measure("--tenants", [*flags, "--tenants", tenants], not given, options.tokens)
        measure("--api-key", [*flags, "--api-key", "bulk-key", "chat-key"], not given, options.tokens)
    if share >= AIM:
        sys.exit(f"FAILED: with tenants, a short request took {AIM:.0%} of the crowd's time or more")


if __name__ == "__main__":
    main()
