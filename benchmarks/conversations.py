"""Turns per second of conversations whose histories outgrow the device, with and without KV in host memory.

python benchmarks/conversations.py [--model SHAPE_OR_FOLDER] [--host-gib 80] [--device-gib 16] [--tokens 16000]
"""

import argparse
import os
import random
import tempfile
import time
from collections import deque
from contextlib import closing
from pathlib import Path

from paged.bench.shapes import SHAPES, write_shape
from paged.segments import make_segment, paths_of
from paged_inference_engine import Engine, EngineConfig, HostMemory, Request, Sampling

GIB = 2**30
TURNS = 4
AT_ONCE = 4
TOKENS_IN = 256
REPLY = Sampling(max_tokens=64, ignore_eos=True)


def fresh(count: int) -> list[int]:
    return random.choices(range(10, 30000), k=count)


def take_turns(engine: Engine, histories: list[list[int]], turns: int) -> float:
    """Gives each conversation so many turns, in rotation. Returns the seconds until the last reply has ended."""
    start = time.perf_counter()
    due = deque(list(range(len(histories))) * turns)
    talking: set[int] = set()
    while due or talking:
        while due and len(talking) < AT_ONCE and due[0] not in talking:
            index = due.popleft()
            histories[index] += fresh(TOKENS_IN)
            engine.add(Request(str(index), list(histories[index]), REPLY))
            talking.add(index)
        for update in engine.step():
            assert not update.error, update.error
            histories[int(update.id)] += update.tokens
            if update.finish:
                talking.remove(int(update.id))
    return time.perf_counter() - start


def measure(folder: Path, options: argparse.Namespace) -> None:
    config = EngineConfig(load_format="dummy", kv_cache_memory_bytes=int(options.device_gib * GIB))
    with closing(Engine.load(folder, config)) as engine:
        for has_host_memory in False, True:
            if has_host_memory:
                segment = make_segment(int(options.host_gib * GIB))
                engine.use_host_memory(HostMemory(own=paths_of([segment])[0], weights="random"))
                os.close(segment)
                while engine.is_pinning:
                    time.sleep(0.1)
            histories = [fresh(options.tokens - TOKENS_IN) for _ in range(options.conversations)]
            take_turns(engine, histories, turns=1)  # This turn reads them, and is not counted.
            before = engine.stats()
            seconds = take_turns(engine, histories, turns=TURNS)
            after = engine.stats()
            hits = after.prefix_hit_tokens - before.prefix_hit_tokens
            cached = hits / (after.prefix_query_tokens - before.prefix_query_tokens)
            label = "with" if has_host_memory else "without"
            print(f"{label} host memory: {TURNS * len(histories) / seconds:.2f} turns/s, {cached:.0%} cached")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama-3.1-8b")
    parser.add_argument("--conversations", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=16000)
    parser.add_argument("--device-gib", type=float, default=16)
    parser.add_argument("--host-gib", type=float, default=80)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        measure(write_shape(options.model, Path(name)) if options.model in SHAPES else Path(options.model), options)


if __name__ == "__main__":
    main()
