"""Time to first token on the 8B shape: with and without a cached 2,000-token prefix.

python benchmarks/long_prompts.py
"""

import random
import statistics
import tempfile
import time
from pathlib import Path

from paged.bench.shapes import write_shape
from paged_inference_engine import Engine, EngineConfig, Request, Sampling


def fresh(count: int) -> list[int]:
    return random.choices(range(10, 30000), k=count)


def milliseconds(engine: Engine, prompt: list[int]) -> float:
    start = time.perf_counter()
    engine.add(Request("one", prompt, Sampling(max_tokens=1)))
    engine.run_until_done()
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = write_shape("llama-3.1-8b", Path(name))
        engine = Engine.load(folder, EngineConfig(load_format="dummy"))
    prefixes = [fresh(2000) for _ in range(5)]
    for label in ("new", "cached"):
        median = statistics.median(milliseconds(engine, prefix + fresh(32)) for prefix in prefixes)
        print(f"2,000-token prefix, {label}, and 32 more tokens: {median:.1f} ms")


if __name__ == "__main__":
    main()
