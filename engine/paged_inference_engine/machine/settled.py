"""These are the settings once none is left to the engine. `settle` makes them, and all later code takes them."""

from typing import Literal

from ..api import EngineConfig
from ..spec.memory import CacheConfig
from ..spec.model import ModelSpec, TowerSpec

Precision = Literal["bfloat16", "float16", "float32"]


class Settled(EngineConfig):
    """Only `num_blocks` may still be None, since it depends on what the weights leave free."""

    device: Literal["cpu", "cuda"]
    dtype: Precision
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    enable_expert_parallel: bool = False
    speculative_tokens: int = 0  # No step makes more drafts than this.
    has_standby: bool = False  # The card keeps room for a second engine, which borrows this one's weights and pool.
    standby_is_asked_for: bool = False  # Otherwise a start does without one that would cost much.

    @property
    def uses_regions(self) -> bool:
        """Tells whether the weights and the pool lie in regions of virtual memory, and not in torch's allocator."""
        return self.has_standby or (self.device == "cuda" and bool(self.enable_sleep_mode))

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def state_interval(self) -> int:
        """Returns how often a decode writes its state. Skipping writes pays only on a GPU, and there only this far."""
        return 2 if self.device == "cuda" else 1

    @property
    def draft_code(self) -> Literal["float", "int4", "int8"]:
        """Returns the form in which a draft head keeps its copy of the vocabulary's matrix."""
        return "int4" if self.device == "cuda" else "int8"

    def tower_of(self, spec: ModelSpec) -> TowerSpec | None:
        """Returns the model's vision tower, unless these settings leave it out."""
        return None if self.language_model_only else spec.tower

    @property
    def cache(self) -> CacheConfig:
        return CacheConfig(
            block_size=self.block_size,
            ranks=self.tensor_parallel_size,
            dtype=self.dtype,
            int8_kv=self.kv_cache_dtype == "int8",
            state_interval=self.state_interval,
            speculative_tokens=self.speculative_tokens,
        )
