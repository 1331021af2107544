"""The one way from a model's name to a running engine, for a worker and for `LLM` alike.

The small files come first, so that whatever they rule out is reported before the weights are downloaded.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

import paged_inference_engine  # Its `Engine` loads torch on first use.
from paged_common.sources.adapters import Adapter, check_bases, fetch_adapters
from paged_common.sources.model_files import Variant, fetch_draft, fetch_model, model_name
from paged_inference_engine.api import EngineConfig, FirstNode, OtherNodes

if TYPE_CHECKING:
    from paged_inference_engine.engine import Engine


class ModelLoader:
    """Fetches the small files of a model, its adapters and its draft head. Call `fetch_weights`, and then `load`."""

    def __init__(
        self,
        model: str | None,
        *,
        variant: Variant,
        adapters: Sequence[Adapter],
        config: EngineConfig,
        draft: str | None = None,
    ):
        self._model = model
        self._variant = variant
        self._adapters = adapters
        self._config = config
        self.folder = fetch_model(model, weights=False, variant=variant)
        self._draft = None if config.speculative_tokens == 0 else draft
        self.draft_folder = fetch_draft(self._draft, weights=False) if self._draft else None
        self.name = model_name(model)
        self.adapter_folders = fetch_adapters(adapters, weights=False)
        check_bases(adapters, self.adapter_folders, self.name)

    def fetch_weights(self) -> None:
        """Downloads the weights, unless the engine could not run them. This may change the folders."""
        if self._config.load_format != "dummy":
            check = paged_inference_engine.Engine.check
            uses_draft = check(self.folder, self._config, self.adapter_folders, self.draft_folder)
            self.folder = fetch_model(self._model, weights=True, variant=self._variant)
            if self._draft and uses_draft:  # vLLM's lines may name a whole model here, which is of no use.
                self.draft_folder = fetch_draft(self._draft, weights=True)
        self.adapter_folders = fetch_adapters(self._adapters, weights=True)

    def load(self, nodes: OtherNodes | None = None, *, standby: bool | None = False) -> "Engine":
        engine = paged_inference_engine.Engine
        return engine.load(self.folder, self._config, self.adapter_folders, self.draft_folder, nodes, standby=standby)

    def follow(self, first: FirstNode) -> NoReturn:
        """Takes the place of `load` on each machine of a model but the first."""
        paged_inference_engine.Engine.follow(self.folder, self._config, self.adapter_folders, self.draft_folder, first)
