"""A *chore* is work that every rank does between steps: loading other weights, sleeping or waking."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from ..api import SetupError, SleepLevel, SleepTag
from ..machine.group import Group
from ..model.decoder import Decoder
from ..model.loader import Setup
from ..model.overwrite import overwrite
from ..model.part import View
from .regions import Regions
from .sleep import Sleeper

log = logging.getLogger("paged.engine")


@dataclass(frozen=True, slots=True, kw_only=True)
class Chore:
    action: Literal["check weights", "load weights", "sleep", "wake"]
    folder: Path | None = None  # Without one, the weights are those that each rank started with.
    level: SleepLevel = 1
    tags: tuple[SleepTag, ...] = ()  # These are to wake.


class Chores:
    """Does one rank's part of each chore. A rank without `regions` holds on to its memory while it sleeps."""

    def __init__(
        self, setup: Setup, group: Group, *, model: Decoder[Any], views: list[View | None], regions: Regions | None
    ) -> None:
        self._setup = setup
        self._group = group
        self._model = model
        self._views = views
        self._sleeper = Sleeper(regions, model, group.device) if regions else None

    def do(self, chore: Chore) -> str | None:
        """Returns once every rank has done it, with the reason if any could not."""
        problem = None
        try:
            self._do(chore)
        except Exception as error:  # Whatever is wrong with an admin's files, the ranks must stay in step.
            problem = _describe(error, chore)
            if not self._group.leads:
                log.warning("Rank %d could not %s: %s", self._group.rank, chore.action, problem)
        if self._group.device.type == "cuda":
            torch.cuda.empty_cache()
        first_failed = self._group.least(self._group.rank if problem else self._group.size)
        if first_failed == self._group.size:
            return None
        return problem or f"rank {first_failed} could not {chore.action}, and the worker's log says why"

    def _do(self, chore: Chore) -> None:
        match chore.action:
            case "check weights" | "load weights":
                self._overwrite(self._setup_for(chore.folder), writes=chore.action == "load weights")
            case "sleep" if self._sleeper:
                self._sleeper.sleep(chore.level)
            case "wake" if self._sleeper:
                self._sleeper.wake(chore.tags)

    def _overwrite(self, setup: Setup, *, writes: bool) -> None:
        may_swap = self._group.device.type == "cpu" and not self._sleeper
        if writes and self._sleeper:
            with self._sleeper.writing() as write:
                overwrite(self._model, self._views, setup, self._group, may_swap=may_swap, write=write)
        else:
            copy = torch.Tensor.copy_ if writes else None
            overwrite(self._model, self._views, setup, self._group, may_swap=may_swap, write=copy)

    def _setup_for(self, folder: Path | None) -> Setup:
        """Returns the same model and settings, with the weights that lie in another folder."""
        setup = self._setup
        if folder is None:
            return setup

        def moved(file: Path) -> Path:
            return folder / file.relative_to(setup.folder)

        spec = setup.spec
        if head := spec.decision_head:
            spec = replace(spec, decision_head=replace(head, file=moved(head.file)))
        if pooling := spec.pooling:
            steps = tuple(replace(step, file=moved(step.file)) if step.file else step for step in pooling.steps)
            spec = replace(spec, pooling=replace(pooling, steps=steps))
        return setup._replace(folder=folder, spec=spec, config=setup.config.model_copy(update={"load_format": "auto"}))


def _describe(error: Exception, chore: Chore) -> str:
    if isinstance(error, SetupError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError) and chore.action == "wake":
        return "the GPU has too little free memory to wake up: have the trainer free its memory, and wake up again"
    if isinstance(error, torch.OutOfMemoryError):
        remedy = "free some, or sleep first and update before waking the KV cache"
        return f"the GPU has too little free memory to read the embedding, the head and one layer: {remedy}"
    log.error("Could not %s", chore.action, exc_info=error)
    return f"{type(error).__name__}: {error}"
