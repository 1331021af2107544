"""Times the turns of conversations whose histories outgrow the device, with or without KV in host memory.

python -m benchmarks.conversations paged [--model SHAPE_OR_FOLDER] [--host-gib 80] [--device-gib 16] [--tokens 16000]
/path/to/vllm-venv/bin/python -m benchmarks.conversations vllm
"""

import argparse
import gc
import os
import random
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from paged.bench.contender import attach_host_memory
from paged.bench.shapes import SHAPES, write_shape

GIB = 2**30
AT_ONCE = 4
TOKENS_IN = 256
TOKENS_OUT = 64


class Reply(NamedTuple):
    request_id: str
    tokens: list[int]
    cached_tokens: int


class Contender(NamedTuple):
    add: Callable[[str, list[int]], None]
    step: Callable[[], list[Reply]]  # This returns the replies that have ended.


def paged(folder: Path, *, context: int, device_gib: float, host_gib: float) -> Contender:
    from paged_inference_engine import Engine, EngineConfig, Request, Sampling

    config = EngineConfig(load_format="dummy", max_model_len=context, kv_cache_memory_bytes=int(device_gib * GIB))
    engine = Engine.load(folder, config)
    if host_gib:
        attach_host_memory(engine, host_gib)
    gc.freeze()
    open_replies: dict[str, Reply] = {}

    def add(request_id: str, prompt: list[int]) -> None:
        engine.add(Request(request_id, prompt, Sampling(max_tokens=TOKENS_OUT, ignore_eos=True)))

    def step() -> list[Reply]:
        ended = []
        for update in engine.step():
            assert not update.error, update.error
            reply = open_replies.setdefault(update.id, Reply(update.id, [], update.cached))
            reply.tokens.extend(update.tokens)
            if update.finish:
                ended.append(open_replies.pop(update.id))
        return ended

    return Contender(add, step)


def vllm(folder: Path, *, context: int, device_gib: float, host_gib: float) -> Contender:
    """vLLM keeps its host memory in /dev/shm, which must have room for it."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    from vllm import LLM, SamplingParams
    from vllm.sampling_params import RequestOutputKind

    llm = LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=context,
        kv_cache_memory_bytes=int(device_gib * GIB),
        kv_offloading_size=host_gib or None,
        worker_extension_cls="paged.bench.contender.LikeOurWeights",
    )
    llm.collective_rpc("redraw_weights")
    sampling = SamplingParams(
        max_tokens=TOKENS_OUT, ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY
    )

    def add(request_id: str, prompt: list[int]) -> None:
        llm.llm_engine.add_request(request_id, {"prompt_token_ids": prompt}, sampling)

    def step() -> list[Reply]:
        ended = [output for output in llm.llm_engine.step() if output.finished]
        return [Reply(each.request_id, list(each.outputs[0].token_ids), each.num_cached_tokens) for each in ended]

    return Contender(add, step)


def fresh(count: int) -> list[int]:
    return random.choices(range(10, 30000), k=count)


def take_turns(contender: Contender, histories: list[list[int]], turns: int) -> tuple[float, float]:
    """Gives each conversation so many turns, in rotation. Returns the turns a second, and the prompts' cached share."""
    start = time.perf_counter()
    due = deque(list(range(len(histories))) * turns)
    talking: set[int] = set()
    prompt_tokens = 0
    cached_tokens = 0
    while due or talking:
        while due and len(talking) < AT_ONCE and due[0] not in talking:
            index = due.popleft()
            histories[index] += fresh(TOKENS_IN)
            prompt_tokens += len(histories[index])
            contender.add(str(index), list(histories[index]))
            talking.add(index)
        for reply in contender.step():
            assert len(reply.tokens) == TOKENS_OUT
            histories[int(reply.request_id)] += reply.tokens
            cached_tokens += reply.cached_tokens
            talking.remove(int(reply.request_id))
    return turns * len(histories) / (time.perf_counter() - start), cached_tokens / prompt_tokens


def main() -> None:
    engines = {"paged": paged, "vllm": vllm}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=engines)
    parser.add_argument("--model", default="llama-3.1-8b")
    parser.add_argument("--conversations", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=16000)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--device-gib", type=float, default=16)
    parser.add_argument("--host-gib", type=float, default=80)
    options = parser.parse_args()

    folder = write_shape(options.model) if options.model in SHAPES else Path(options.model)
    context = options.tokens + (1 + options.turns) * (TOKENS_IN + TOKENS_OUT)
    load = engines[options.engine]
    contender = load(folder, context=context, device_gib=options.device_gib, host_gib=options.host_gib)
    histories = [fresh(options.tokens - TOKENS_IN) for _ in range(options.conversations)]
    take_turns(contender, histories, turns=1)  # This turn reads them, and is not counted.
    rate, cached_share = take_turns(contender, histories, turns=options.turns)
    print(f"{rate:.2f} turns/s, with {cached_share:.0%} of the prompts' tokens cached")


if __name__ == "__main__":
    main()
