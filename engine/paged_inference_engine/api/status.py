"""These records say what a loaded engine is, and what it has done."""

from dataclasses import dataclass
from typing import Literal

from .images import ImageInput
from .limits import Limits

# A "pooling" model embeds or scores, and a "decision" model answers `Questions`. Neither generates tokens.
ModelTask = Literal["generate", "pooling", "decision"]


@dataclass(frozen=True, slots=True)
class Info:
    """Says what a loaded engine settled on."""

    device: str
    dtype: str
    limits: Limits
    max_num_seqs: int
    eos_token_ids: tuple[int, ...]  # These are from generation_config.json, or else config.json, and the tokenizer.
    max_num_batched_tokens: int
    task: ModelTask = "generate"
    adapters: tuple[str, ...] = ()  # These are the names of those that it was loaded with.
    computation: str = ""  # This is a digest of all that decides the answers, apart from the weights' bytes.
    images: ImageInput | None = None  # An engine without a vision tower has None.
    max_loras: int = 0  # So many adapters can be on the device at once.
    max_lora_rank: int = 0  # `Engine.read_adapter` takes adapters up to this rank, and none if it is 0.
    drafter: str = ""  # This is "ngram" or a head's method, such as "mtp". It is empty if nothing is drafted.
    needs_adapter: bool = False  # The checkpoint lacks its classifier, so only adapters that carry one can answer.
    can_sleep: bool = True  # On a GPU, that needs `enable_sleep_mode`.


@dataclass(frozen=True, slots=True)
class Stats:
    free_blocks: int  # These are pages of the pool. Cached ones that no request holds count as free.
    total_blocks: int
    waiting: int
    running: int
    # The next five count up from the engine's start.
    preemptions: int = 0
    prefix_query_tokens: int = 0
    prefix_hit_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    drafted_spans: int = 0  # So many times a request's drafts were checked. This and the next count up too.
    accepted_by_position: tuple[int, ...] = ()  # These count the first drafts that were kept, the second, and so on.
    lacks_adapter_place: bool = False  # The first waiting request cannot start until an adapter leaves the device.
    # The rest are 0 without host memory. The last three count up from the engine's start.
    restoring: int = 0  # So many of the waiting requests wait only for their pages to come from host memory.
    host_used_bytes: int = 0
    host_total_bytes: int = 0
    host_hit_tokens: int = 0  # These are the part of `prefix_hit_tokens` that came from host memory.
    host_saved_bytes: int = 0
    host_restored_bytes: int = 0
