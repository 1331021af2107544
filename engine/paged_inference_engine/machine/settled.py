"""The settings once nothing is left to the engine. `machine.settle` makes them, and all later code takes these."""

from typing import Literal

from ..api import EngineConfig

Precision = Literal["bfloat16", "float16", "float32"]


class Settled(EngineConfig):
    """Only `num_blocks` may still be None, since it depends on what the weights leave free."""

    device: Literal["cpu", "cuda"]
    dtype: Precision
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def state_interval(self) -> int:
        """See `States`. It trades writes for arithmetic, which pays only on a GPU, and there only this far."""
        return 2 if self.device == "cuda" else 1
