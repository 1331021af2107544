"""Lets an `LLM` sleep, wake and take other weights. The engine must be idle for each."""

from collections.abc import Collection

from paged_common.sources.model_files import Variant
from paged_inference_engine import Engine
from paged_inference_engine.api import SleepTag
from paged_worker.weight_files import WeightFiles


class LocalUpkeep:
    def __init__(self, engine: Engine, first: WeightFiles, variant: Variant) -> None:
        self._engine = engine
        self._variant = variant
        self._first = first
        self._served = first  # A sleep that drops the weights is followed by reading these.

    def update(self, source: str) -> None:
        files = WeightFiles.fetch(source, self._variant)
        self._engine.check_weights(files.folder)
        files.check_unchanged()
        self._served = files
        if self._engine.has_weights or "weights" not in self._engine.sleeping:
            self._load()

    def wake_up(self, tags: Collection[SleepTag] | None) -> None:
        """Reads weights that were dropped only on the last waking, since an update may come first."""
        self._engine.wake_up(tags)
        if not (self._engine.has_weights or self._engine.sleeping):
            self._served.check_unchanged()
            self._load()

    def _load(self) -> None:
        self._engine.load_weights(None if self._served is self._first else self._served.folder)
