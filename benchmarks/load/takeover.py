"""Kills a worker or its standby ten times under deep streams, and prints each pause and the memory in use.

python -m benchmarks.load.takeover [--streams 16] [--tokens 8000] SHAPE_OR_FOLDER [flags of paged serve]
"""

import argparse
import asyncio
import os
import random
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml

from paged.bench.shapes import SHAPES, write_shape, write_tokenizer
from paged_inference_engine.families import read_spec
from tests.load.client import Reply, complete
from tests.servers import Server
from tests.system.keeping import is_alive, with_standbys

GIB = 2**30
DEATHS = "kill,fault,saving,standby,kill,fault,saving,standby,kill,kill"
SIGNALS = {"kill": signal.SIGKILL, "fault": signal.SIGUSR2, "saving": signal.SIGKILL, "standby": signal.SIGKILL}
SAVING_SECONDS = 0.3  # By then an 8B model has read a new prompt, and is copying its KV to host memory.


def random_prompt(tokens):
    return random.choices(range(10, 290), k=tokens)


def start_stream(server, reply, prompt, max_tokens):
    body = {"ignore_eos": True, "temperature": 0, "logprobs": 0}  # Every token is then an event.
    return asyncio.create_task(complete(server.port, reply, prompt=prompt, max_tokens=max_tokens, **body))


async def strike(server, worker, death, prompts, max_tokens):
    """Returns the longest pause of any stream. Raises unless each gets all its tokens."""
    replies = [Reply() for _ in prompts]
    tasks = [start_stream(server, reply, prompt, max_tokens) for reply, prompt in zip(replies, prompts, strict=True)]
    while not all(reply.last_at or task.done() for reply, task in zip(replies, tasks, strict=True)):
        await asyncio.sleep(0.01)
    if death == "saving":
        tasks.append(start_stream(server, Reply(), random_prompt(len(prompts[0])), max_tokens))
        await asyncio.sleep(SAVING_SECONDS)
    assert not any(task.done() for task in tasks), "a stream has ended already: raise --max-tokens"
    for reply in replies:
        reply.longest_pause = 0.0
    victim = worker["standby_pid" if death == "standby" else "pid"]
    os.kill(victim, SIGNALS[death])
    for reply in await asyncio.gather(*tasks):
        assert not reply.error, reply.error
        assert reply.usage["completion_tokens"] == max_tokens
    assert not is_alive(victim)
    return max(reply.longest_pause for reply in replies)


async def read_prompts(server, prompts):
    await asyncio.gather(*(start_stream(server, Reply(), prompt, 1) for prompt in prompts))


def memory_in_use():
    """Counts the whole machine's and its first card's, since a leak may belong to no process."""
    text = f"{psutil.virtual_memory().used / GIB:.1f} GiB of host memory"
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0))
        text += f" and {card.used / GIB:.2f} GiB of the card"
    return text


def measure(model, options, flags):
    paths = [str(Path(__file__).parent / "faulting"), os.environ.get("PYTHONPATH")]
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "OMP_NUM_THREADS": str(psutil.cpu_count())}
    prompts = [random_prompt(options.tokens) for _ in range(options.streams)]
    with Server("serve", model, "--standby", *flags, env=variables) as server:
        server.wait_for(server.ready_workers, 600)  # The first start may download and compile.
        print(f"with a worker: {memory_in_use()}", flush=True)
        asyncio.run(read_prompts(server, prompts))
        for death in options.deaths.split(","):
            started = time.monotonic()
            (worker,) = with_standbys(server)
            print(f"with a standby, after {time.monotonic() - started:.1f} s: {memory_in_use()}", flush=True)
            pause = asyncio.run(strike(server, worker, death, prompts, options.max_tokens))
            print(f"{death}: the longest pause was {pause:.2f} s", flush=True)
        if options.show_log:
            print(server.log)
        processes = server.process.children(recursive=True)
    psutil.wait_procs(processes, 10)
    print(f"after kill -9 of the supervisor: {memory_in_use()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--max-tokens", type=int, default=100)
    parser.add_argument("--deaths", default=DEATHS, help=f"with commas between, each one of: {', '.join(SIGNALS)}")
    parser.add_argument("--show-log", action="store_true")
    options, flags = parser.parse_known_args()
    print(f"before: {memory_in_use()}")
    if options.model not in SHAPES:
        return measure(options.model, options, flags)
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(write_shape(options.model, Path(folder)), read_spec(Path(folder)).vocab_size)
        measure(folder, options, [*flags, "--load-format", "dummy"])


if __name__ == "__main__":
    main()
