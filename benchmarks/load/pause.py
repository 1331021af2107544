"""Measures the longest pause that any stream sees when its worker is killed, drained or frozen.

python -m benchmarks.load.pause [--streams 16] [--rounds 5] MODEL [flags of paged serve]
"""

import argparse
import asyncio
import signal
import statistics
import time

import psutil

from tests.load.client import Reply, complete
from tests.servers import Server

FAULTS = {"kill": signal.SIGKILL, "drain": signal.SIGTERM, "freeze": signal.SIGSTOP}


async def measure(server, fault, streams):
    replies = [Reply() for _ in range(streams)]
    body = {"max_tokens": 2**30, "ignore_eos": True, "temperature": 0, "logprobs": 0}  # Every token is then an event.
    tasks = [
        asyncio.create_task(complete(server.port, reply, prompt=f"Chapter {i}. Once upon a time", **body))
        for i, reply in enumerate(replies)
    ]

    async def all_speak_after(moment):
        while any(reply.last_at <= moment for reply in replies):
            ended = [reply.error or "a stream ended" for task, reply in zip(tasks, replies, strict=True) if task.done()]
            assert not ended, ended[0]
            await asyncio.sleep(0.01)

    def all_resumed():
        return sum(worker["running"] for worker in server.ready_workers() if worker["pid"] != victim.pid) == streams

    await all_speak_after(0)
    await asyncio.sleep(0.2)
    victim = psutil.Process(max(server.ready_workers(), key=lambda worker: worker["running"])["pid"])
    for reply in replies:
        reply.longest_pause = 0.0
    victim.send_signal(FAULTS[fault])
    await asyncio.to_thread(server.wait_for, all_resumed)
    await all_speak_after(time.monotonic())
    if fault == "freeze":
        victim.resume()
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    return max(reply.longest_pause for reply in replies)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dp", type=int, default=1)
    options, flags = parser.parse_known_args()
    with Server("serve", *flags, "--dp", options.dp, env={"OMP_NUM_THREADS": str(psutil.cpu_count())}) as server:
        server.wait_for(server.ready_workers, 600)  # The first start may download and compile.
        for fault in FAULTS if options.dp > 1 else ["kill"]:  # The others need a second worker to take over.
            pauses = []
            for _ in range(options.rounds):
                server.wait_ready(options.dp).wait_idle()
                pauses.append(asyncio.run(measure(server, fault, options.streams)))
            each = " ".join(f"{pause:.2f}" for pause in pauses)
            print(f"{fault}: median {statistics.median(pauses):.2f} s, longest {max(pauses):.2f} s ({each})")


if __name__ == "__main__":
    main()
