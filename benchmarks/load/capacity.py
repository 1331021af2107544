"""Measures what one frontend process carries, with the fake engine offering tokens at a fixed rate.

MODEL supplies only the tokenizer.

python -m benchmarks.load.capacity [--streams 1000] [--rate 35000] [--tokens 700] [MODEL]
"""

import argparse
import asyncio
import time
from itertools import islice

import uvloop

from paged_common.sources.model_files import fetch_model
from paged_common.text.tokenizer import Tokenizer
from tests.fake_engine.fake_engine import letters
from tests.load.client import Reply, allow_connections, complete
from tests.servers import Paged, Server, free_endpoint


async def measure(server, tokenizer, streams, tokens):
    prompts = [list(f"p{i}".encode()) for i in range(streams)]

    async def peak_memory():
        nonlocal peak
        while True:
            peak = max(peak, server.process.memory_info().rss)
            await asyncio.sleep(0.2)

    def cpu_seconds():
        times = server.process.cpu_times()
        return times.user + times.system

    peak = 0
    watcher = asyncio.create_task(peak_memory())
    started = time.monotonic()
    cpu_before = cpu_seconds()
    calls = (complete(server.port, Reply(), prompt=prompt, max_tokens=tokens, temperature=0) for prompt in prompts)
    replies = await asyncio.gather(*calls)
    seconds = time.monotonic() - started
    cpu = cpu_seconds() - cpu_before
    watcher.cancel()
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.error is None, reply.error
        assert reply.texts[0] == tokenizer.decode(list(islice(letters(prompt, len(prompt), 0), tokens)))
    total = sum(reply.usage["completion_tokens"] for reply in replies)
    print(f"{streams} streams, every token checked: {total / seconds:,.0f} tokens/s over {seconds:.1f} s")
    print(f"frontend: {peak / 1e6:.0f} MB at most, {cpu / seconds:.0%} of a core, {cpu / total * 1e6:.1f} us a token")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--rate", type=int, default=35000, help="tokens/s that the engine offers")
    parser.add_argument("--tokens", type=int, default=700, help="in each reply")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    allow_connections()
    endpoint = free_endpoint()
    pace = {"FAKE_STEP_SECONDS": str(options.streams / options.rate)}
    model = fetch_model(options.model, weights=False)
    flags = "--bind", endpoint, "--max-num-seqs", options.streams, "--load-format", "dummy"
    with (
        Paged("worker", model, *flags, fake=True, env=pace),
        Server("frontend", model, "--workers", endpoint).wait_ready() as server,
    ):
        uvloop.run(measure(server, Tokenizer(model), options.streams, options.tokens))


if __name__ == "__main__":
    main()
