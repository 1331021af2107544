"""What a recurrent state's snapshots save, and Clef's rates, on the Qwen3.5-9B shape with random weights.

python benchmarks/hybrid.py chat
python benchmarks/hybrid.py clef
"""

import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from paged.bench.shapes import write_shape
from paged_inference_engine import Engine, EngineConfig, Request, Sampling
from paged_inference_engine.api import Question, Questions

CLEF_FLASH = {"hidden_size": 4096, "width": 1024, "routing_layers": 2, "layers": 4, "heads": 16, "feedforward": 4096}
SCHEMA = 200  # tokens: four questions, each with three options
RUNS = 3


def fresh(count: int) -> list[int]:
    return random.choices(range(10, 30000), k=count)


def milliseconds(engine: Engine, *requests: Request) -> float:
    start = time.perf_counter()
    for request in requests:
        engine.add(request)
    engine.run_until_done()
    return 1000 * (time.perf_counter() - start)


def turn(tokens: list[int]) -> Request:
    return Request("turn", tokens, Sampling(max_tokens=1))


def decision(state: list[int], name: object = "one") -> Request:
    questions = []
    for start in range(len(state), len(state) + SCHEMA, SCHEMA // 4):
        wording, *options = ((at, at + 10) for at in range(start, start + 40, 10))
        questions.append(Question("choice", wording, options))
    return Request(str(name), state + fresh(SCHEMA), Sampling(max_tokens=0), pooling=Questions(questions, len(state)))


def time_chats(engine: Engine) -> None:
    histories = [fresh(16000) for _ in range(RUNS)]
    for label, added in ("first turn, of 16,000 tokens", 0), ("second turn, with 300 more", 300):
        median = statistics.median(milliseconds(engine, turn(history + fresh(added))) for history in histories)
        print(f"{label}: first token in {median:.1f} ms")


def time_decisions(engine: Engine) -> None:
    def batch() -> list[Request]:
        return [decision(fresh(2000 - SCHEMA), name) for name in range(64)]

    alone = statistics.median(milliseconds(engine, decision(fresh(2000 - SCHEMA))) for _ in range(RUNS))
    print(f"one request of 2,000 tokens: {alone:.1f} ms")
    states = [fresh(8000) for _ in range(RUNS)]
    for label in "new", "seen before":
        median = statistics.median(milliseconds(engine, decision(state)) for state in states)
        print(f"an 8,000-token state, {label}: {median:.1f} ms")
    together = statistics.median(milliseconds(engine, *batch()) for _ in range(RUNS))
    print(f"64 requests of 2,000 tokens: {64 * 2000 / together * 1000:,.0f} tokens/s")


def main(what: str) -> None:
    measure = {"chat": time_chats, "clef": time_decisions}[what]
    with tempfile.TemporaryDirectory() as name:
        folder = write_shape("qwen3.5-9b", Path(name))
        if what == "clef":
            (folder / "joint_head_config.json").write_text(json.dumps(CLEF_FLASH))
        measure(Engine.load(folder, EngineConfig(load_format="dummy", max_model_len=16384)))


if __name__ == "__main__":
    main(*sys.argv[1:])
