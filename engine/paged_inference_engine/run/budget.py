"""Works out how many pages the pool can have, once the weights are loaded.

Only `measure_room` measures a device. A forecast gives `gpu_room` and `pages_in` the figures that it expects instead.
"""

import math
from typing import NamedTuple

import torch

from ..api import Geometry, Limits
from ..api.errors import TooLittleMemory
from ..machine.host_memory import GIB, free_memory
from ..machine.settled import Settled
from ..schedule.kinds import plan_pages
from ..spec.model import MambaSpec, ModelSpec
from ..spec.paging import Paging
from .cudnn_chunks import cudnn_layer, space_shape
from .drafts.passes import PASS_ROWS
from .footprint import weight_bytes
from .sampler import PENALIZED_TOKENS, SCORED_ROWS
from .tower_footprint import image_working_bytes

# Torch's allocator counts none of these three.
CUDA_CONTEXT = 3 * GIB // 4  # This is already taken when the pool is sized.
KERNELS_AND_GRAPHS = 3 * GIB // 4  # This is still to come.
STANDBY_PROCESS = GIB  # A standby has a context, kernels and graphs of its own: 0.79 GiB for an 8B model on an H200.
CPU_FREE_MOST = 32 * GIB  # The pool takes its share of at most this. A page takes memory only once it is used.
MOST_PAGES = 2**17  # Only the smallest models could have more.


class GpuMemory(NamedTuple):
    """Holds the bytes of one card, once its weights are loaded."""

    total: int
    free: int
    reserved: int  # Torch's allocator and the regions hold these.


def paging_of(spec: ModelSpec, config: Settled) -> Paging:
    return plan_pages(spec.needs(config.cache), config.block_size)


def check_pool_size(spec: ModelSpec, config: Settled) -> None:
    """Refuses a pool that was asked for, but that could not hold the shortest sequence."""
    geometry = paging_of(spec, config).geometry
    fewest = geometry.pages_for(1)
    if config.num_blocks:
        least = math.ceil(fewest / _pages_per_block(geometry))
        if config.num_blocks < least:
            raise TooLittleMemory(
                f"--num-blocks must be at least {least}: a sequence's state takes {geometry.fixed_pages}"
            )
    elif config.kv_cache_memory_bytes and config.kv_cache_memory_bytes < fewest * geometry.page_bytes:
        raise TooLittleMemory(f"--kv-cache-memory-bytes must be at least {fewest * geometry.page_bytes}, for one block")


def count_pages(spec: ModelSpec, config: Settled, geometry: Geometry, device: torch.device, in_regions: int = 0) -> int:
    """So many bytes of the weights lie `in_regions`, of which torch's allocator knows nothing."""
    if config.num_blocks:
        return pages_of_blocks(config.num_blocks, geometry)
    if device.type == "cuda":
        return pages_in(measure_room(spec, config, geometry, device, in_regions), spec, config, geometry)
    return pages_in(_cpu_room(config), spec, config, geometry)


def measure_room(spec: ModelSpec, config: Settled, geometry: Geometry, device: torch.device, in_regions: int) -> float:
    """Returns the bytes that this card has left for the pool, now that its weights are loaded."""
    room = gpu_room(spec, config, geometry, _measure(device, in_regions))
    if config.has_standby:  # The tensors that are in no region are those of which a standby has its own.
        room -= torch.cuda.memory_allocated(device)
    return room


def pages_of_blocks(blocks: int, geometry: Geometry) -> int:
    """Returns the pages of the pool that --num-blocks asks for."""
    return blocks * _pages_per_block(geometry)


def gpu_room(spec: ModelSpec, config: Settled, geometry: Geometry, memory: GpuMemory) -> float:
    """Returns the bytes that a card has left for the pool."""
    usable: float = memory.free
    if not (config.kv_cache_memory_bytes or config.num_blocks):
        allowed = memory.total * config.gpu_memory_utilization - memory.reserved - CUDA_CONTEXT
        usable = min(memory.free, allowed)
    if config.has_standby:
        usable -= standby_bytes(spec, config)
    return usable - KERNELS_AND_GRAPHS - _working_bytes(spec, config, geometry)


def standby_bytes(spec: ModelSpec, config: Settled) -> int:
    """Returns what a standby is expected to take beside its worker, apart from its places for adapters."""
    total = STANDBY_PROCESS + _slot_bytes(config, paging_of(spec, config).geometry)
    total += _pass_bytes(spec, config) // 2  # An 8B model's graphs keep a third of that bound, on an H200.
    if tower := config.tower_of(spec):
        total += image_working_bytes(tower, config, spec.hidden).lasting
    return total


def most_weight_bytes(spec: ModelSpec, config: Settled) -> int:
    """Counts the weights of the fullest rank, which sizes every pool.

    That is the leader, which has any tower, or else the second, whose groups of quantised weights are the smallest.
    """
    return max(weight_bytes(spec, config, rank) for rank in range(min(2, config.tensor_parallel_size)))


def room_for_pool(spec: ModelSpec, config: Settled, geometry: Geometry, *, memory: int, weights: int) -> float:
    """Returns the bytes that are left on a card that holds nothing else. They are negative if it is too small."""
    loaded = GpuMemory(total=memory, free=memory - weights - CUDA_CONTEXT, reserved=weights)
    return gpu_room(spec, config, geometry, loaded)


def limits_in(room: float, spec: ModelSpec, config: Settled) -> Limits:
    """Describes the pool that so many bytes would hold. It has no pages if they cannot hold --num-blocks."""
    geometry = paging_of(spec, config).geometry
    if config.num_blocks:
        asked = pages_of_blocks(config.num_blocks, geometry)
        pages = asked if asked * geometry.page_bytes <= room else 0
    else:
        pages = int(max(0, min(room, config.kv_cache_memory_bytes or room)) // geometry.page_bytes)
    return Limits.of_pool(
        vocab_size=spec.vocab_size, max_model_len=config.max_model_len, geometry=geometry, pages=pages
    )


def forecast_limits(spec: ModelSpec, config: Settled, memory: int) -> Limits:
    """Describes the pool that a card with so many bytes, and nothing else on it, is expected to have."""
    geometry = paging_of(spec, config).geometry
    room = room_for_pool(spec, config, geometry, memory=memory, weights=most_weight_bytes(spec, config))
    return limits_in(room, spec, config)


def forecast_context(spec: ModelSpec, config: Settled, memory: int) -> int:
    """Returns the longest sequence that such a card is expected to serve."""
    return max(0, forecast_limits(spec, config, memory).context)


def pages_in(room: float, spec: ModelSpec, config: Settled, geometry: Geometry) -> int:
    """Returns the pages that the pool takes of so many bytes, or raises `SetupError` if they hold no sequence."""
    if config.device == "cuda":
        remedy = "raise --gpu-memory-utilization, lower --max-num-batched-tokens"
    else:
        remedy = "raise --cpu-kv-share"
    if config.kv_cache_memory_bytes:
        room = min(room, config.kv_cache_memory_bytes)
        remedy = "free some memory"
    shortfall = geometry.pages_for(1) * geometry.page_bytes - room
    if shortfall > 0:
        raise TooLittleMemory(
            f"too little memory: the KV cache is {shortfall / GIB:.1f} GiB short of its first block; "
            f"{remedy}, or use --quantization or a smaller model"
        )
    most = MOST_PAGES
    if not spec.causal:  # An encoder caches nothing, so it has no use for more than the steps in flight hold.
        two_steps = 2 * config.max_num_batched_tokens // config.block_size + config.max_num_seqs
        most = 2 * two_steps
    return min(int(room // geometry.page_bytes), most)


def _pages_per_block(geometry: Geometry) -> int:
    """Returns the pages that each of --num-blocks stands for. Without attention, it stands for one state."""
    return max(1, geometry.pages_per_block)


def _measure(device: torch.device, in_regions: int) -> GpuMemory:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return GpuMemory(total=total, free=free, reserved=torch.cuda.memory_reserved(device) + in_regions)


def _cpu_room(config: Settled) -> float:
    if config.kv_cache_memory_bytes:
        return free_memory() / config.ranks_per_node
    return min(free_memory(), CPU_FREE_MOST) * config.cpu_kv_share / config.ranks_per_node


def _pass_bytes(spec: ModelSpec, config: Settled) -> int:
    """Returns a bound on what the largest forward pass allocates."""
    row_values = 2 * spec.hidden + max(sum(part.working_values for part in layer) for layer in spec.layers)
    if spec.layer_inputs:
        row_values += 3 * spec.layer_inputs.projection.outputs
    if spec.draft:  # The taps are copied, joined and normed. Then a few rows of the head's width make its KV.
        row_values += 3 * len(spec.taps) * spec.hidden + 8 * max(spec.hidden, spec.draft.hidden)
    return config.max_num_batched_tokens * row_values * config.itemsize


def _slot_bytes(config: Settled, geometry: Geometry) -> int:
    positions = config.max_num_seqs * config.max_model_len
    return 5 * positions + 4 * positions // config.block_size * geometry.pages_per_block


def _mamba_decode_bytes(spec: ModelSpec, config: Settled) -> int:
    """Returns the size of Mamba-2's `Prepared`, which has the decodes' rows and the tokens that each state may lack."""
    layers = [part for part in spec.parts if isinstance(part, MambaSpec)]
    token_values = max((each.kept_rows(config.tensor_parallel_size) * each.state_size for each in layers), default=0)
    missed_tokens = config.max_num_seqs * (config.state_interval - 1 + config.speculative_tokens)
    decode_rows = min(config.max_num_seqs * (1 + config.speculative_tokens), config.max_num_batched_tokens)
    return 4 * (missed_tokens + decode_rows) * token_values


def _working_bytes(spec: ModelSpec, config: Settled, geometry: Geometry) -> int:
    """Returns a bound on all that steps allocate. The GPU tests check it at the largest batch."""
    one_pass = _pass_bytes(spec, config)
    total = 2 * one_pass  # The graphs keep one pass's memory, and a step without a graph takes another's.
    total += 2 * _mamba_decode_bytes(spec, config)  # Each of those two passes has its own.

    float32_logits = 4 * max(config.max_num_seqs, SCORED_ROWS) * spec.vocab_size
    total += 6 * float32_logits + 64 * PENALIZED_TOKENS
    total += _slot_bytes(config, geometry)
    total += geometry.fixed_pages * geometry.page_bytes  # A state may be on its way to or from a snapshot.

    if spec.draft:  # Its passes have graphs of their own, and a chain keeps some features for each slot.
        total += 4 * 4 * PASS_ROWS * spec.vocab_size
        total += (1 + config.max_num_seqs) * (1 + config.speculative_tokens) * spec.hidden * config.itemsize
    if spec.decision_head:  # It norms a whole prompt in float32.
        total += 16 * config.max_model_len * spec.hidden
    if tower := config.tower_of(spec):
        images = image_working_bytes(tower, config, spec.hidden)
        total += images.lasting + max(0, images.passing - one_pass)  # It runs before a pass, in the same memory.
    if layer := cudnn_layer(spec, config):
        total += math.prod(space_shape(layer, config)) * config.itemsize
    if spec.quantization:  # A product with many rows dequantizes its whole matrix first.
        head = spec.vocab_size * spec.hidden if config.max_num_seqs > SCORED_ROWS else 0
        total += config.itemsize * (2 * spec.largest_matrix + head)
    return total
