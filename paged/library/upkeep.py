"""Lets an `LLM` sleep, wake and take other weights. The engine must be idle for each."""

from collections.abc import Collection
from typing import Literal

from paged_common.sources.model_files import Variant
from paged_inference_engine import Engine
from paged_inference_engine.api import SleepLevel, SleepTag
from paged_worker.weight_files import WeightFiles

Level = Literal[0, SleepLevel]  # vLLM's level 0 frees nothing, and its tag "scheduling" wakes only that.
Tag = Literal["scheduling", SleepTag]


class LocalUpkeep:
    def __init__(self, engine: Engine, first: WeightFiles, variant: Variant) -> None:
        self._engine = engine
        self._variant = variant
        self._first = first
        self._served = first  # A sleep that drops the weights is followed by reading these.
        self._is_stopped = False

    @property
    def is_asleep(self) -> bool:
        return self._is_stopped or bool(self._engine.sleeping)

    def check_awake(self) -> None:
        if self.is_asleep:
            raise RuntimeError("the model is asleep: call wake_up() first")

    def sleep(self, level: Level) -> None:
        if level == 0:
            self._is_stopped = True
        else:
            self._engine.sleep(level)

    def update(self, source: str) -> None:
        files = WeightFiles.fetch(source, self._variant)
        self._engine.check_weights(files.folder, may_free_pool=True)
        files.check_unchanged()
        self._served = files
        if self._engine.has_weights or "weights" not in self._engine.sleeping:
            self._load()

    def wake_up(self, tags: Collection[Tag] | None) -> None:
        """Reads weights that were dropped only on the last waking, since an update may come first."""
        self._engine.wake_up([tag for tag in tags if tag != "scheduling"] if tags else None)
        self._is_stopped = False
        if not (self._engine.has_weights or self._engine.sleeping):
            self._served.check_unchanged()
            self._load()

    def _load(self) -> None:
        self._engine.load_weights(None if self._served is self._first else self._served.folder)
