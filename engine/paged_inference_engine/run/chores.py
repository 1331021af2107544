"""A *chore* is work that every rank does between steps: loading other weights, sleeping or waking."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from ..api import SetupError, SleepLevel, SleepTag
from ..api.errors import TooLittleMemory
from ..machine.group import Group
from ..model.decoder import Decoder
from ..model.loader import Setup
from ..model.overwrite import overwrite
from ..model.part import View
from .regions import Regions
from .sleep import Sleeper

log = logging.getLogger("paged.engine")

NO_ROOM_TO_WAKE = "the GPU has too little free memory to wake up: have the trainer free its memory, and wake up again"
NO_ROOM_TO_READ = (
    "the GPU has too little free memory to read the embedding, the head and one layer: "
    "free some, or start with --enable-sleep-mode so that the KV cache can make room"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Chore:
    action: Literal["check weights", "load weights", "sleep", "free the pool", "wake"]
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

    def do(self, chore: Chore) -> SetupError | None:
        """Returns once every rank has done it, with the error if any could not."""
        group = self._group
        problem = None
        is_out_of_memory = False
        try:
            self._do(chore)
        except torch.OutOfMemoryError:
            is_out_of_memory = True
        except Exception as error:  # Whatever is wrong with an admin's files, the ranks must stay in step.
            problem = str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
            if not (group.leads and isinstance(error, SetupError)):
                log.warning("Rank %d could not %s", group.rank, chore.action, exc_info=True)
        if group.device.type == "cuda":
            torch.cuda.empty_cache()

        first_failed = group.least(group.rank if problem else group.size)
        if first_failed < group.size:
            return SetupError(problem or f"rank {first_failed} could not {chore.action}, and the worker's log says why")
        all_had_memory = group.least(int(not is_out_of_memory))
        if all_had_memory:
            return None
        return TooLittleMemory(NO_ROOM_TO_WAKE if chore.action == "wake" else NO_ROOM_TO_READ)

    def _do(self, chore: Chore) -> None:
        match chore.action:
            case "check weights" | "load weights":
                self._overwrite(self._setup_for(chore.folder), writes=chore.action == "load weights")
            case "sleep" if self._sleeper:
                self._sleeper.sleep(chore.level)
            case "free the pool" if self._sleeper:
                self._sleeper.free_pool()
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
