"""Names what a sleeping engine gives back, in vLLM's words."""

from typing import Literal

SleepLevel = Literal[1, 2]  # Level 1 keeps a copy of the weights in host memory, and level 2 keeps none.
SleepTag = Literal["weights", "kv_cache"]
SLEEP_TAGS: tuple[SleepTag, ...] = ("weights", "kv_cache")
