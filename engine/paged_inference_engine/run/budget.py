"""How much memory the KV cache can have, once the weights are loaded."""

import math

import torch

from ..api import SetupError
from ..machine.host_memory import GIB, free_memory
from ..machine.settled import Settled
from ..spec.model import ModelSpec
from .arena import one_page
from .cudnn_chunks import cudnn_layer, space_shape
from .sampler import PENALIZED_TOKENS, SCORED_ROWS

# Torch's allocator counts neither of these.
CUDA_CONTEXT = 3 * GIB // 4  # already taken when the pool is sized
KERNELS_AND_GRAPHS = 3 * GIB // 4  # still to come
CPU_FREE_MOST = 32 * GIB  # of which the pool takes its share. Pages are only taken as blocks are first used
MOST_BLOCKS = 2**17  # only the smallest models get here


def check_num_blocks(spec: ModelSpec, config: Settled) -> None:
    if config.num_blocks and config.num_blocks <= (state_pages := one_page(spec, config).state_pages):
        raise SetupError(f"--num-blocks must be at least {state_pages + 1}: a sequence's state takes {state_pages}")


def count_blocks(spec: ModelSpec, config: Settled, device: torch.device) -> int:
    """In pages."""
    sizes = one_page(spec, config)
    if config.num_blocks:
        return config.num_blocks * sizes.block_pages
    each, fewest = sizes.page_bytes, sizes.state_pages + sizes.block_pages
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * config.gpu_memory_utilization - torch.cuda.memory_reserved(device) - CUDA_CONTEXT
        room = (
            (free if config.kv_cache_memory_bytes else min(free, allowed))
            - KERNELS_AND_GRAPHS
            - _working_bytes(spec, config)
        )
        room -= sizes.state_pages * each  # a state on its way to or from a snapshot
        remedy = "raise --gpu-memory-utilization, lower --max-num-batched-tokens"
    elif config.kv_cache_memory_bytes:
        room = free_memory() / config.tensor_parallel_size
        remedy = "free some"
    else:
        room = min(free_memory(), CPU_FREE_MOST) * config.cpu_kv_share / config.tensor_parallel_size
        remedy = "raise --cpu-kv-share"
    if config.kv_cache_memory_bytes:
        room = min(room, config.kv_cache_memory_bytes)
    if room < fewest * each:
        raise SetupError(
            f"too little memory: the KV cache is {(fewest * each - room) / GIB:.1f} GiB short of its first block; "
            f"{remedy}, or use --quantization or a smaller model"
        )
    two_steps = 2 * config.max_num_batched_tokens // config.block_size + config.max_num_seqs
    return min(int(room // each), MOST_BLOCKS if spec.causal else 2 * two_steps)  # an encoder caches nothing


def _working_bytes(spec: ModelSpec, config: Settled) -> int:
    """A bound on all that steps allocate, which the GPU tests check at the largest batch."""
    row = 2 * spec.hidden + max(sum(part.working_values for part in layer) for layer in spec.layers)
    row += 3 * spec.layer_inputs.projection.outputs if spec.layer_inputs else 0
    forward = 2 * config.max_num_batched_tokens * row * config.itemsize  # once for the graphs, once without
    sampler = 6 * max(config.max_num_seqs, SCORED_ROWS) * spec.vocab_size * 4 + 64 * PENALIZED_TOKENS
    slot_table = 5 * config.max_num_seqs * config.max_model_len
    decision = 16 * config.max_model_len * spec.hidden if spec.decision_head else 0  # a prompt, normed in float32
    layer = cudnn_layer(spec, config)
    gathered = math.prod(space_shape(layer, config)) * config.itemsize if layer else 0
    slot_table += (
        4 * config.max_num_seqs * config.max_model_len // config.block_size * one_page(spec, config).window_pages
    )
    head = spec.vocab_size * spec.hidden if config.max_num_seqs > SCORED_ROWS else 0  # only many rows widen a matrix
    widened = config.itemsize * (2 * spec.largest_matrix + head) if spec.quantization else 0
    return forward + sampler + slot_table + decision + gathered + widened
