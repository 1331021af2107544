"""Seats several models on too few GPUs, and gives each a `gpu_memory_utilization` on the cards that it shares.

A worker counts only its own memory against that setting, so the workers of one card can start in any order. Sizes are
counted from each model's config.json, as `paged fit` counts them, so no model waits for another's weights. A worker
measures its weights once they are loaded, and its KV pool gets whatever is left of its share.
"""

import logging
import subprocess
import sys
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import msgspec

from paged_common.settings import ServeSettings
from paged_common.settings.roles import EngineSettings
from paged_common.sources.model_files import fetch_draft, fetch_model
from paged_inference_engine.api import SetupError

log = logging.getLogger("paged.supervisor")

GIB = 2**30
LEAST_KV_BYTES = GIB
# A worker's fraction is of the memory that CUDA reports, which is up to 2% less than NVML's figure. Torch's allocator
# also leaves gaps. A model's share has this much of a margin for the two.
MARGIN = 1.03


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """Asks `fit/needs.py` about one model."""

    folder: str
    config: dict[str, Any]  # These are the engine's settings that were given.
    draft: str | None = None  # This is the folder of a separate draft head.
    card_memory: int  # The engine takes longer steps on a larger card.
    standby: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Need:
    """Holds one model's bytes on each of its GPUs."""

    weights: int
    before_pool: float  # This counts the weights, the working memory of steps, and the process.
    asked_pool: int | None  # The settings may fix the size of the KV pool.


@dataclass(frozen=True, slots=True, kw_only=True)
class Seat:
    """Says where one model runs."""

    gpus: list[str]
    fractions: dict[str, float] = field(default_factory=dict)  # It may use this much of each GPU that it shares.


@dataclass(frozen=True, slots=True, kw_only=True)
class _Demand:
    """Says what one model wants of each of its GPUs."""

    name: str
    least_bytes: float = 0.0
    least_fraction: float = 0.0  # A model whose entry sets its own share has this in place of `least_bytes`.
    claim: float = 0.0  # Memory that is left over goes to the models in proportion to this.

    def least_on(self, memory: int) -> float:
        return self.least_bytes + self.least_fraction * memory


def share_gpus(
    models: dict[int, ServeSettings], memory: dict[str, int], *, utilization: float, fixed: Container[int]
) -> dict[int, Seat]:
    """`memory` has each GPU's bytes, of which the models use `utilization` in all. The `fixed` ones keep their own."""
    largest_card = max(memory.values())
    demands = _demands_of(models, largest_card, fixed)
    free = {gpu: size * utilization for gpu, size in memory.items()}
    seats: dict[int, Seat] = {}
    for index in sorted(models, key=lambda index: demands[index].least_on(largest_card), reverse=True):
        count = models[index].data_parallel_size * models[index].tensor_parallel_size
        emptiest = sorted(free, key=free.__getitem__, reverse=True)[:count]
        seats[index] = Seat(gpus=[gpu for gpu in memory if gpu in emptiest])
        for gpu in emptiest:
            free[gpu] -= demands[index].least_on(memory[gpu])

    for gpu, size in memory.items():
        sharers = {index: demands[index] for index in models if gpu in seats[index].gpus}
        if len(sharers) > 1:
            for index, fraction in _divide(gpu, size, utilization, sharers).items():
                seats[index].fractions[gpu] = fraction
    return seats


def _divide(gpu: str, memory: int, utilization: float, demands: dict[int, _Demand]) -> dict[int, float]:
    """Returns each model's fraction of one GPU."""
    least = {index: demand.least_on(memory) for index, demand in demands.items()}
    spare = memory * utilization - sum(least.values())
    if round(spare) < 0:
        needs = ", ".join(f"{demands[index].name} {size / GIB:.1f} GiB" for index, size in least.items())
        problem = f"GPU {gpu} has {memory * utilization / GIB:.1f} GiB to share, and its models need more ({needs})"
        remedy = "raise --gpu-memory-utilization, use --quantization, or give a model `device: cpu` in --config"
        raise SetupError(f"too little memory: {problem}; {remedy}")
    all_claims = sum(demand.claim for demand in demands.values())
    fractions = {}
    for index, demand in demands.items():
        extra = spare * demand.claim / all_claims if demand.claim else 0
        fractions[index] = (least[index] + extra) / memory
        log.info("%s gets %.1f GiB of GPU %s", demand.name, fractions[index] * memory / GIB, gpu)
    return fractions


def _demands_of(models: dict[int, ServeSettings], card_memory: int, fixed: Container[int]) -> dict[int, _Demand]:
    demands = {}
    questions = {}
    for index, model in models.items():
        if index in fixed:
            demands[index] = _Demand(name=model.model_names[0], least_fraction=model.gpu_memory_utilization)
        else:
            questions[index] = question_about(model, card_memory)
    if questions:
        for index, need in zip(questions, count_needs(list(questions.values())), strict=True):
            demands[index] = _demand_for(models[index].model_names[0], need)
    return demands


def _demand_for(name: str, need: Need | str) -> _Demand:
    if isinstance(need, str):
        raise SetupError(f"{name}: {need}")
    if need.asked_pool:
        return _Demand(name=name, least_bytes=MARGIN * (need.before_pool + need.asked_pool))
    return _Demand(name=name, least_bytes=MARGIN * (need.before_pool + LEAST_KV_BYTES), claim=need.weights)


def question_about(model: EngineSettings, card_memory: int) -> Question:
    """Fetches the model's small files."""
    folder = fetch_model(model.model, weights=False, variant=model.variant)
    config = model.engine_config.model_dump(exclude_unset=True)
    draft = str(fetch_draft(model.draft, weights=False)) if model.draft else None
    return Question(
        folder=str(folder), config=config, draft=draft, card_memory=card_memory, standby=bool(model.standby)
    )


def count_needs(questions: list[Question]) -> list[Need | str]:
    """Has another process count, since that loads torch. A text in the result is the engine's refusal of a model."""
    command = [sys.executable, "-P", "-m", "paged.fit.needs"]
    output = subprocess.check_output(command, input=msgspec.json.encode(questions))
    return msgspec.json.decode(output, type=list[Need | str])
