"""Measures, with 1,000 prompts waiting, the pause after a fault and the wait of a short request.

Without MODEL it runs the fake engine, with steps of 20 ms and 64 slots in each of the two workers.

python -m benchmarks.load.crowd [--crowd batch requests streams] [--rounds 3] [--tokens 200] [MODEL [FLAGS]]
"""

import argparse
import asyncio
import os
import random
import signal
import statistics
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

from tests.load.client import Reply, allow_connections, complete
from tests.servers import Server, byte_model

WAITING = 1000
BATCH = 1024
STREAMS = 4
PROMPTS = WAITING + 300  # The extra ones make up for those that run, or are being sent again.
FAULTS = {"kill": [signal.SIGKILL], "drain": [signal.SIGTERM], "two kills": [signal.SIGKILL] * 2}
STEADY = {"ignore_eos": True, "temperature": 0}


@asynccontextmanager
async def in_background(calls):
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for task in tasks:
            if not task.cancelled():
                task.result()  # A failure must not pass for a quiet client.


def crowd_of(server, kind, tokens, replies):
    """Returns clients that send the prompts again and again: as two batches, as single requests, or as streams."""

    async def client(prompt, chance):
        while True:
            body = {"stream": kind == "streams", "max_tokens": chance.randint(tokens // 2, tokens * 3 // 2), **STEADY}
            reply = Reply()
            replies.append(reply)
            await complete(server.port, reply, prompt=prompt, **body)
            assert not reply.error, reply.error

    prompts = [f"{i} is a number" for i in range(PROMPTS)]
    groups = [prompts[:BATCH], prompts[BATCH:]] if kind == "batch" else prompts
    return [client(group, random.Random(seed)) for seed, group in enumerate(groups)]


async def pause(server, kind, tokens, signals):
    """Returns the longest pause of a few older streams, that of any, and the fewest prompts waiting at a fault."""
    replies = [Reply() for _ in range(STREAMS)]
    others = []
    waiting = []
    body = {"max_tokens": 2**30, "logprobs": 0, **STEADY}  # Logprobs give an event for every token.

    async def until(condition):
        await asyncio.to_thread(server.wait_for, condition, 120)

    async def all_speak():
        moment = time.monotonic()
        begun = [*replies, *(reply for reply in others if reply.last_at)]
        await until(lambda: all(reply.last_at > moment or not reply.error for reply in begun))

    streams = [complete(server.port, reply, prompt=f"Chapter {i}", **body) for i, reply in enumerate(replies)]
    async with in_background(streams):
        await until(lambda: all(reply.last_at for reply in replies))
        async with in_background(crowd_of(server, kind, tokens, others)):
            await until(lambda: server.metrics()["waiting"] >= WAITING)
            await asyncio.sleep(0.5)
            for reply in replies + others:
                reply.longest_pause = 0.0
            # The first holds half of the streams, and the second then holds them all.
            for number, victim in zip(signals, await asyncio.to_thread(server.ready_workers), strict=False):
                waiting.append((await asyncio.to_thread(server.metrics))["waiting"])
                os.kill(victim["pid"], number)
                await until(lambda gone=victim["pid"]: len({w["pid"] for w in server.ready_workers()} - {gone}) == 2)
                await all_speak()
    longest_of_older = max(reply.longest_pause for reply in replies)
    longest_of_any = max(reply.longest_pause for reply in replies + others)
    return longest_of_older, longest_of_any, min(waiting)


async def beside_a_batch(server, tokens):
    """Returns the seconds that a batch takes, and those of each short request that is sent while it runs."""
    prompts = [f"{i} is a number" for i in range(BATCH)]
    waits = []
    started = time.monotonic()
    call = complete(server.port, Reply(), stream=False, prompt=prompts, max_tokens=tokens, **STEADY)
    async with in_background([call]) as (batch,):
        while not (await asyncio.wait([batch], timeout=0.5))[0]:
            sent = time.monotonic()
            short = await complete(server.port, Reply(), prompt="Hello", max_tokens=8, **STEADY)
            assert not short.error, short.error
            waits.append(time.monotonic() - sent)
        assert not batch.result().error, batch.result().error
        return batch.result().last_at - started, waits


def measure(server, options):
    for kind in options.crowd:
        for fault, signals in FAULTS.items():
            rounds = []
            for _ in range(options.rounds):
                server.wait_ready(2).wait_idle()
                rounds.append(asyncio.run(pause(server, kind, options.tokens, signals)))
            pauses, of_any, waiting = zip(*rounds, strict=True)
            figures = (
                f"median {statistics.median(pauses):.2f} s, longest {max(pauses):.2f} s, of any {max(of_any):.2f} s"
            )
            print(f"{kind}, {fault}: {figures}, with {min(waiting)} or more waiting", flush=True)
    server.wait_ready(2).wait_idle()
    seconds, waits = asyncio.run(beside_a_batch(server, options.tokens))
    figures = f"median {statistics.median(waits):.2f} s, longest {max(waits):.2f} s ({max(waits) / seconds:.1%})"
    print(f"{len(waits)} requests of 8 tokens beside a batch that took {seconds:.1f} s: {figures}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    kinds = ["batch", "requests", "streams"]
    parser.add_argument("--crowd", nargs="*", choices=kinds, default=kinds, help="how the waiting prompts are sent")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=200, help="in the reply to a waiting prompt, on average")
    options, flags = parser.parse_known_args()
    allow_connections()
    with tempfile.TemporaryDirectory() as folder:
        fake = [byte_model(Path(folder)), "--max-num-seqs", 64]
        with Server("serve", *(flags or fake), "--dp", 2, fake=not flags, env={"FAKE_STEP_SECONDS": "0.02"}) as server:
            server.wait_for(server.ready_workers, 600)  # The first start may download and compile.
            measure(server, options)


if __name__ == "__main__":
    main()
