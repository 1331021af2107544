"""Knows which version of the weights a worker holds, and puts another one into its engine."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from paged_common.link.messages import WeightsOrder
from paged_common.sources import identity
from paged_common.sources.model_files import Variant

from .weight_files import WeightFiles, changed_files

if TYPE_CHECKING:
    from paged_inference_engine.engine import Engine


@dataclass(frozen=True, slots=True, kw_only=True)
class Version:
    digest: str  # This covers the tensors alone, so it is the same for workers with any settings.
    files: WeightFiles  # They had that digest when they had these marks.


@dataclass(frozen=True, slots=True, kw_only=True)
class Holding:
    """Says which weights an engine was started with, and which it has now."""

    first: Version
    present: Version
    # This brought the present ones. A standby that gets them must know it too.
    order: WeightsOrder = field(default_factory=WeightsOrder)


class Versions:
    def __init__(self, engine: "Engine", holding: Holding, variant: Variant) -> None:
        self.holding = holding
        self._engine = engine
        self._variant = variant
        self._last_checked = holding.present  # An order for this one probably follows, and need not hash it again.

    @property
    def cache_salt(self) -> str:
        """Keeps apart the KV of different weights. Host memory is keyed only by the first ones."""
        present = self.holding.present.digest
        return "" if present == self.holding.first.digest else present

    def digest_for(self, order: WeightsOrder) -> str:
        return order.digest or self.holding.first.digest

    def find(self, source: str) -> Version:
        """Fetches and hashes the files. Any thread may call this."""
        return _hashed(WeightFiles.fetch(source, self._variant))

    def check(self, version: Version, *, may_free_pool: bool) -> None:
        """Raises `SetupError` if the engine could not load it, and changes nothing."""
        self._engine.check_weights(version.files.folder, may_free_pool=may_free_pool)
        version.files.check_unchanged()
        self._last_checked = version

    def locate(self, order: WeightsOrder) -> Version:
        """Returns files that have the ordered digest, or raises `SetupError`."""
        digest = self.digest_for(order)
        for known in self._last_checked, self.holding.present, self.holding.first:
            if known.digest == digest and not known.files.have_changed:
                return known
        first_folder = self.holding.first.files.folder
        found = self.find(order.source) if order.source else _hashed(WeightFiles.at(first_folder))
        if found.digest != digest:
            raise changed_files(order.source or first_folder)
        return found

    def load(self, version: Version, order: WeightsOrder) -> None:
        """Raises `SetupError` if that fails. The engine then has no weights that can be trusted."""
        self.holding = replace(self.holding, present=replace(version, digest=""))
        self._engine.load_weights(None if version == self.holding.first else version.files.folder)
        version.files.check_unchanged()
        self.holding = replace(self.holding, present=version, order=order)


def _hashed(files: WeightFiles) -> Version:
    digest = identity.digest_weights(files.folder)
    files.check_unchanged()
    return Version(digest=digest, files=files)
