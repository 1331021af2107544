"""Measures what drafts add to a step, on this machine and with these settings, unless an earlier start has.

It times real steps, so the figures cover the drafter, the longer forward pass, the experts that more rows read, and the
host's own work. The contexts are short. That overstates the cost a little, since drafts add next to nothing to
attention's reading.
"""

import hashlib
import logging
import math
import os
import platform
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from pydantic import TypeAdapter, ValidationError

from ...api import Info, Request, Sampling, Update
from ...files.timings import Timings
from ...machine.settled import Settled
from ...schedule.drafting import StepCosts
from ...spec.model.drafts import DraftSpec
from ..graphs import up_to

log = logging.getLogger("paged.engine")

SEQUENCES = (1, 4, 16, 64, 256, 1024)
UNTIMED_STEPS = 3  # These read the prompts, and fill the pipeline.
TIMED_STEPS = 5
# Where the host bounds a step, its time drifts by a fifth. So quick steps are timed in several rounds, which alternate
# between the counts, for as long as a step of each count takes under QUICK_ROUND_SECONDS all together.
ROUNDS = 5
QUICK_ROUND_SECONDS = 0.05
SLOW_STEP_SECONDS = 0.1  # A step that takes longer varies little, so it is timed once.
# Once a step of each count takes so long all together, larger batches are not timed and get no drafts. This goes by the
# timed steps alone, since those before them may have to compile kernels.
LONGEST_ROUND_SECONDS = 1.0
NEVER = 1e9  # This is the cost of a count that does not fit into a step.
# These change a step's time. Without a warm-up, a GPU's kernels are not tuned.
SETTINGS = {
    *("dtype", "quantization", "kv_cache_dtype", "max_num_batched_tokens", "block_size"),
    *("tensor_parallel_size", "nnodes", "enable_expert_parallel", "warmup"),
}


class Stepper(Protocol):
    """This is the part of an engine that is timed."""

    info: Info

    def add(self, request: Request) -> None: ...

    def abort(self, request_id: str) -> None: ...

    def step(self) -> list[Update]: ...

    def run_until_done(self) -> dict[str, Update]: ...


def step_costs(engine: Stepper, fix_count: Callable[[int], None], draft: DraftSpec, config: Settled) -> StepCosts:
    """`fix_count` makes the engine's steps have so many drafts from then on."""
    sizes = _sizes(engine.info, max(draft.counts))
    described = engine.info.computation, repr(draft.parts), draft.vocab_size, draft.counts, sizes
    key = hashlib.sha256(repr((described, config.model_dump_json(include=SETTINGS))).encode()).hexdigest()
    with Timings.locked(_cache_path(config.device)) as timings:
        if costs := _valid(timings.entries.get(key), draft.counts):
            return costs
        log.info("Timing steps with drafts, which later starts will not need to do")
        costs = _measure(engine, fix_count, sizes, draft.counts)
        timings.entries[key] = costs
        timings.save()
        return costs


def _sizes(info: Info, most_drafts: int) -> list[int]:
    """Returns sizes of batch that can run for all the timed steps, without ending or being preempted."""
    length = (UNTIMED_STEPS + TIMED_STEPS + 1) * (1 + most_drafts) + 1
    fitting = info.limits.pages // info.limits.geometry.pages_for(length) if length <= info.limits.context else 0
    return up_to(min(fitting, info.max_num_seqs, info.max_num_batched_tokens), SEQUENCES)


def _measure(engine: Stepper, fix_count: Callable[[int], None], sizes: list[int], counts: tuple[int, ...]) -> StepCosts:
    costs = StepCosts(sequences=[], ratios={count: [] for count in counts})
    for sequences in sizes:
        fitting = [count for count in (0, *counts) if sequences * (1 + count) <= engine.info.max_num_batched_tokens]
        seconds = _seconds_by_count(engine, fix_count, sequences, fitting)
        for count in counts:
            ratio = seconds[count] / seconds[0] if count in seconds else NEVER
            costs.ratios[count].append(max(1.0, ratio))  # Less than that is noise.
        costs.sequences.append(sequences)
        if sum(seconds.values()) > LONGEST_ROUND_SECONDS:
            break
    return costs


def _seconds_by_count(
    engine: Stepper, fix_count: Callable[[int], None], sequences: int, counts: list[int]
) -> dict[int, float]:
    """Returns each count's fastest round, since whatever else the machine does can only add time."""
    seconds = dict.fromkeys(counts, math.inf)
    for _ in range(ROUNDS):
        for count in counts:
            fix_count(count)
            seconds[count] = min(seconds[count], _step_seconds(engine, sequences))
        if sum(seconds.values()) > QUICK_ROUND_SECONDS:
            break
    return seconds


def _step_seconds(engine: Stepper, sequences: int) -> float:
    """The prompts and the draws are random, so that rows choose different experts, as those of real requests do."""
    first_tokens = random.Random(0).choices(range(engine.info.limits.vocab_size), k=sequences)
    for index, token in enumerate(first_tokens):
        engine.add(Request(str(index), [token], Sampling(seed=index, ignore_eos=True, use_prefix_cache=False)))
    for _ in range(UNTIMED_STEPS):
        engine.step()
    seconds: list[float] = []
    while len(seconds) < TIMED_STEPS and min(seconds, default=0) < SLOW_STEP_SECONDS:
        started = time.perf_counter()
        engine.step()
        seconds.append(time.perf_counter() - started)
    for index in range(sequences):
        engine.abort(str(index))
    engine.run_until_done()
    return statistics.median(seconds)


def _valid(entry: object, counts: tuple[int, ...]) -> StepCosts | None:
    try:
        costs = TypeAdapter(StepCosts).validate_python(entry)
    except ValidationError:
        return None
    is_whole = set(costs.ratios) == set(counts) and all(
        len(each) == len(costs.sequences) for each in costs.ratios.values()
    )
    return costs if is_whole else None


def _cache_path(device: str) -> Path:
    """On a GPU the file lies beside the kernels' timings, and is made again whenever those are."""
    if device == "cuda":
        from ...ops.cuda.tuning_cache import cache_path

        return cache_path().with_suffix(".drafts.json")
    machine = f"{platform.machine()}-{torch.backends.cpu.get_cpu_capability()}-{torch.get_num_threads()}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "paged" / "draft-costs" / f"{machine}-torch-{torch.__version__}.json"
