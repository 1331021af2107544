"""Works out what a start would get on a GPU, with the engine's own settling and its own budget for the pool."""

from dataclasses import dataclass
from pathlib import Path

from paged_inference_engine import EngineConfig, Limits, SetupError
from paged_inference_engine.api import Geometry
from paged_inference_engine.machine.expert_parallel import is_expert_parallel
from paged_inference_engine.machine.gpu import Card
from paged_inference_engine.machine.host_memory import GIB
from paged_inference_engine.machine.settle import settle
from paged_inference_engine.machine.settled import Settled
from paged_inference_engine.run import budget
from paged_inference_engine.spec.model import ModelSpec
from paged_inference_engine.start import choose

from ..bench.limit import decode_bytes, limit
from ..bench.workloads import Workload
from .cards import Gpu

MOST_RANKS = 8  # More are tried only if --tp asks for them, since few machines have more GPUs.
BOUNDLESS = Card(memory=2**60, capability=(9, 0))  # What is refused on this card is no fault of any card.


@dataclass(frozen=True, slots=True, kw_only=True)
class Start:
    """Holds what a start gets. Bytes are those on one card, and rates are upper limits in tokens a second."""

    weight_bytes: int
    page_bytes: int
    pages: int
    pool_tokens: int
    context: int
    streams: int
    one_stream_limit: int | None  # A model that does not generate has neither this nor the next.
    all_streams_limit: int | None
    prompt_limit: int
    draft_head: str | None  # This is the method of the head that is counted, if the card has room for one.
    reads_images: bool  # The vision tower is counted.
    standby_bytes: int  # This is 0 without a standby.


@dataclass(frozen=True, slots=True, kw_only=True)
class Forecast:
    """Holds the outcome on so many cards of one kind, which is either a `start` or the engine's `refusal`."""

    gpu: Gpu
    ranks: int
    start: Start | None = None
    refusal: str | None = None


def settle_for_any_card(config: EngineConfig, spec: ModelSpec) -> Settled:
    """Raises the `SetupError` that a start would raise whatever its cards."""
    if config.device == "cpu":
        raise SetupError("`paged fit` is only for GPUs: leave out --device cpu")
    settled = settle(config, spec, BOUNDLESS)
    budget.check_pool_size(spec, settled)
    return settled


def rank_counts(config: EngineConfig, spec: ModelSpec) -> list[int]:
    """Returns the --tp that was given, or else each that divides the model."""
    if "tensor_parallel_size" in config.model_fields_set:
        return [config.tensor_parallel_size]
    return [ranks for ranks in range(1, MOST_RANKS + 1) if _divides(config, spec, ranks)]


def _divides(config: EngineConfig, spec: ModelSpec, ranks: int) -> bool:
    expert_parallel = is_expert_parallel(config.model_copy(update={"tensor_parallel_size": ranks}), spec)
    return not spec.problem_with_ranks(ranks, expert_parallel=expert_parallel)


def forecast(
    config: EngineConfig,
    spec: ModelSpec,
    gpu: Gpu,
    *,
    ranks: int,
    stream_len: int,
    draft: Path | None = None,
    standby: bool | None = False,
) -> Forecast:
    try:
        on_ranks = config.model_copy(update={"tensor_parallel_size": ranks})
        choice = choose(spec, on_ranks, draft, gpu.card, standby=standby)
        return Forecast(gpu=gpu, ranks=ranks, start=_start(choice.spec, choice.config, gpu, stream_len))
    except SetupError as error:
        return Forecast(gpu=gpu, ranks=ranks, refusal=str(error))


def _start(spec: ModelSpec, config: Settled, gpu: Gpu, stream_len: int) -> Start:
    weights = budget.most_weight_bytes(spec, config)
    geometry = budget.paging_of(spec, config).geometry
    pages = _pages(spec, config, geometry, gpu.card, weights)
    limits = Limits.of_pool(
        vocab_size=spec.vocab_size, max_model_len=config.max_model_len, geometry=geometry, pages=pages
    )
    streams = min(config.max_num_seqs, pages // geometry.pages_for(stream_len))
    length = min(stream_len, limits.context)
    generates = spec.task == "generate"
    return Start(
        weight_bytes=weights,
        page_bytes=geometry.page_bytes,
        pages=pages,
        pool_tokens=limits.pool_tokens,
        context=limits.context,
        streams=streams,
        one_stream_limit=_decode_limit(spec, config, gpu, streams=1, length=length) if generates else None,
        all_streams_limit=_decode_limit(spec, config, gpu, streams=streams, length=length) if generates else None,
        prompt_limit=round(limit(Workload(temperature=0, sizes=[(length, 1)]), spec, config, gpu.hardware)),
        draft_head=spec.draft.method if spec.draft else None,
        reads_images=config.tower_of(spec) is not None,
        standby_bytes=budget.standby_bytes(spec, config) if config.has_standby else 0,
    )


def _pages(spec: ModelSpec, config: Settled, geometry: Geometry, card: Card, weights: int) -> int:
    """Sizes the pool on a card that holds nothing else."""
    room = budget.room_for_pool(spec, config, geometry, memory=card.memory, weights=weights)
    if not config.num_blocks:
        return budget.pages_in(room, spec, config, geometry)
    pages = budget.pages_of_blocks(config.num_blocks, geometry)
    shortfall = pages * geometry.page_bytes - room
    if shortfall > 0:  # A start takes --num-blocks on trust, and would run out of memory.
        raise SetupError(f"too little memory: the card is {shortfall / GIB:.1f} GiB short; lower --num-blocks")
    return pages


def _decode_limit(spec: ModelSpec, config: Settled, gpu: Gpu, *, streams: int, length: int) -> int:
    """Returns the rate of all the streams together, if a step took only the time to read its weights and their KV."""
    if not streams:
        return 0
    one_step = Workload(temperature=0, sizes=[(length - 1, 2)] * streams)  # The prompt gives the first token.
    bytes_per_second = config.tensor_parallel_size * gpu.hardware.bytes_per_second
    return round(streams * bytes_per_second / decode_bytes(one_step, spec, config))
