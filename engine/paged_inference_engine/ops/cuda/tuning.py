"""Chooses among a kernel's candidates by timing them on the card, inside the model's own forward pass.

Code that has several ways to launch something asks `fastest` which to take. During warm-up, `tune` runs a few layers
once for each candidate of each such choice, and keeps the one that makes them fastest. Kernels overlap, so one that is
timed alone often loses among its neighbours. What was chosen is cached, so that a later start times nothing, and a
replacement worker computes the same bits.
"""

import logging
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from triton.runtime.errors import OutOfResources

from ..capture import capturing
from .launch import compiling_together, launching_nothing
from .tuning_cache import TuningCache, cache_path

log = logging.getLogger("paged.engine")

Candidate = TypeVar("Candidate")
Key = tuple[str | int, ...]  # all that the best candidate depends on, besides the card
Pass = Callable[[], object]  # queues some kernels, and can be captured in a CUDA graph

ROUNDS = 5  # of timing. The candidates take turns, so that a card which warms up favours none of them
FINALISTS = 3  # of each choice. They are timed again once all the other choices of their pass have a winner


@dataclass(slots=True)
class _Trial:
    """What `fastest` answers while `tune` runs, and the choices that it was asked for but that are not made yet."""

    tried: dict[Key, Any] = field(default_factory=dict)
    open_choices: dict[Key, Sequence[Any]] = field(default_factory=dict)


_chosen: dict[Key, Any] = {}
_trial: ContextVar[_Trial | None] = ContextVar("trial", default=None)


def fastest(key: Key, candidates: Callable[[], Sequence[Candidate]]) -> Candidate:
    """Returns the candidate that was timed as the fastest. Until then it returns the first, which fits any card."""
    if key in _chosen:
        return _chosen[key]
    trial = _trial.get()
    if trial and key in trial.tried:
        return trial.tried[key]
    options = candidates()
    if trial and len(options) > 1:
        trial.open_choices[key] = options
    return options[0]


def tune(passes: Sequence[Pass]) -> None:
    """Makes every choice that the passes meet. A choice is timed in the first pass that meets it."""
    choices_by_pass = _open_choices(passes)
    known = TuningCache(cache_path())  # A start that times nothing must not wait for another model's turn.
    choices_by_pass = [_without_cached(choices, known) for choices in choices_by_pass]
    if not any(choices_by_pass):
        return
    with TuningCache.locked(cache_path()) as cache:
        untimed = [(run, _without_cached(choices, cache)) for run, choices in zip(passes, choices_by_pass, strict=True)]
        untimed = [(run, choices) for run, choices in untimed if choices]
        if not untimed:
            return
        log.info("Timing kernels on this card, which later starts will not need to do")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
            _compile_candidates(untimed)
            for run, choices in untimed:
                for key, winner in _time_choices(run, choices).items():
                    _chosen[key] = winner
                    cache.remember(key, winner)
        cache.save()


@contextmanager
def _trying(tried: dict[Key, Any]) -> Iterator[_Trial]:
    trial = _Trial(tried)
    before = _trial.set(trial)
    try:
        yield trial
    finally:
        _trial.reset(before)


def _open_choices(passes: Sequence[Pass]) -> list[dict[Key, Sequence[Any]]]:
    """Returns, for each pass, the choices which are still open and which no earlier pass meets."""
    choices_by_pass = []
    met: dict[Key, Any] = {}
    for run in passes:
        with launching_nothing(), _trying(met) as trial:
            run()
        choices_by_pass.append(trial.open_choices)
        met |= {key: options[0] for key, options in trial.open_choices.items()}
    return choices_by_pass


def _without_cached(choices: dict[Key, Sequence[Any]], cache: TuningCache) -> dict[Key, Sequence[Any]]:
    """Makes the choices that the cache knows, and returns the others."""
    for key, options in choices.items():
        if (cached := cache.recall(key, options)) is not None:
            _chosen[key] = cached
    return {key: options for key, options in choices.items() if key not in _chosen}


def _compile_candidates(untimed: list[tuple[Pass, dict[Key, Sequence[Any]]]]) -> None:
    """This also runs each product that cuBLAS takes, which sets it up. That cannot be done during a capture."""
    with compiling_together():
        for run, choices in untimed:
            for index in range(max(map(len, choices.values()))):
                with _trying({key: options[index] for key, options in choices.items() if index < len(options)}):
                    run()


def _time_choices(run: Pass, choices: dict[Key, Sequence[Any]]) -> dict[Key, Any]:
    """Improves one choice at a time, while the others keep their best candidates so far."""
    best = {key: options[0] for key, options in choices.items()}
    contenders = dict(choices)
    for _ in ("heats", "finals"):
        for key, options in contenders.items():
            times = _time_variants(run, [best | {key: option} for option in options])
            torch.cuda.empty_cache()  # nothing else could use the memory of those graphs, and the KV pool leaves little
            ranking = sorted(zip(times, options, strict=True), key=lambda timed: timed[0])
            log.debug("Timed %s", key, extra={"key": key, "ranking": ranking})
            contenders[key] = [option for _, option in ranking[:FINALISTS]]
            best[key] = contenders[key][0]
    return best


def _time_variants(run: Pass, variants: list[dict[Key, Any]]) -> list[float]:
    """Returns each variant's median time as a CUDA graph, in microseconds. One that cannot run takes forever."""
    pool = torch.cuda.graph_pool_handle()
    graphs = [_capture(run, variant, pool) for variant in variants]
    replays: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in graphs]
    for _ in range(1 + ROUNDS):
        for graph, own_replays in zip(graphs, replays, strict=True):
            if graph is not None:
                own_replays.append(_replay(graph))
    torch.cuda.synchronize()
    # A graph's first replay also uploads it, so that one is left out.
    times = [[1000 * start.elapsed_time(end) for start, end in own_replays[1:]] for own_replays in replays]
    return [statistics.median(own_times or [math.inf]) for own_times in times]


def _capture(run: Pass, variant: dict[Key, Any], pool: Any) -> torch.cuda.CUDAGraph | None:
    """Returns None if the card has no room for one of the variant's kernels."""
    graph = torch.cuda.CUDAGraph()
    try:
        with capturing(graph, pool), _trying(variant):
            run()
    except OutOfResources:
        return None
    return graph


def _replay(graph: torch.cuda.CUDAGraph) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    start.record()
    graph.replay()
    end.record()
    return start, end
