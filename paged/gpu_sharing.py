"""Seats several models on too few GPUs, and gives each a `gpu_memory_utilization` on the cards that it shares.

A worker counts only its own memory against that setting, so the workers of one card can start in any order. Sizes come
from each model's config.json, so no model waits for another's weights. They are estimates: a worker measures its
weights once they are loaded, and its KV pool gets whatever is left of its share.
"""

import logging
from collections.abc import Container
from dataclasses import dataclass, field

from paged_common.settings import ServeSettings
from paged_common.sources.model_files import fetch_model
from paged_inference_engine.api import SetupError
from paged_inference_engine.spec.model import AttentionSpec, DeltaSpec, ModelSpec

log = logging.getLogger("paged.supervisor")

GIB = 2**30
PROCESS_BYTES = 3 * GIB // 2  # The engine sets this aside for a CUDA context, its kernels and its graphs.
LEAST_KV_BYTES = GIB  # This also leaves room for an estimate that is a little low.
SCALES = 1.125  # Quantised weights take up to this many times their own bytes, with their scales.
# On a GPU, the engine's steps have these sizes unless the settings give others.
STEP_TOKENS = 8192
STEP_SEQUENCES = 256
LOGIT_COPIES = 6  # Sampling holds this many float32 copies of a step's logits.
POSITION_BYTES = 6  # Each position of each slot has a token, and a part of a page table.
PENALTY_BYTES = GIB // 4  # Applying penalties to long histories takes this much.
STEP_MARGIN = 1.3  # This covers what only some models need: cuDNN's workspace, states and dequantized matrices.


@dataclass(frozen=True, slots=True, kw_only=True)
class Seat:
    """Says where one model runs."""

    gpus: list[str]
    fractions: dict[str, float] = field(default_factory=dict)  # It may use this much of each GPU that it shares.


@dataclass(frozen=True, slots=True, kw_only=True)
class _Demand:
    """Says what one model wants of each of its GPUs."""

    name: str
    least_bytes: float = 0.0
    least_fraction: float = 0.0  # A model whose entry sets its own share has this in place of `least_bytes`.
    claim: float = 0.0  # Memory that is left over goes to the models in proportion to this.

    def least_on(self, memory: int) -> float:
        return self.least_bytes + self.least_fraction * memory


def share_gpus(
    models: dict[int, ServeSettings], memory: dict[str, int], *, utilization: float, fixed: Container[int]
) -> dict[int, Seat]:
    """`memory` has each GPU's bytes, of which the models use `utilization` in all. The `fixed` ones keep their own."""
    demands = {index: _demand_of(model, is_fixed=index in fixed) for index, model in models.items()}
    free = {gpu: size * utilization for gpu, size in memory.items()}
    seats: dict[int, Seat] = {}
    largest_card = max(memory.values())
    for index in sorted(models, key=lambda index: demands[index].least_on(largest_card), reverse=True):
        count = models[index].data_parallel_size * models[index].tensor_parallel_size
        emptiest = sorted(free, key=free.__getitem__, reverse=True)[:count]
        seats[index] = Seat(gpus=[gpu for gpu in memory if gpu in emptiest])
        for gpu in emptiest:
            free[gpu] -= demands[index].least_on(memory[gpu])

    for gpu, size in memory.items():
        sharers = {index: demands[index] for index in models if gpu in seats[index].gpus}
        if len(sharers) > 1:
            for index, fraction in _divide(gpu, size, utilization, sharers).items():
                seats[index].fractions[gpu] = fraction
    return seats


def _divide(gpu: str, memory: int, utilization: float, demands: dict[int, _Demand]) -> dict[int, float]:
    """Returns each model's fraction of one GPU."""
    least = {index: demand.least_on(memory) for index, demand in demands.items()}
    spare = memory * utilization - sum(least.values())
    if round(spare) < 0:
        needs = ", ".join(f"{demands[index].name} {size / GIB:.1f} GiB" for index, size in least.items())
        problem = f"GPU {gpu} has {memory * utilization / GIB:.1f} GiB to share, and its models need more ({needs})"
        remedy = "raise --gpu-memory-utilization, use --quantization, or give a model `device: cpu` in --config"
        raise SetupError(f"too little memory: {problem}; {remedy}")
    all_claims = sum(demand.claim for demand in demands.values())
    fractions = {}
    for index, demand in demands.items():
        extra = spare * demand.claim / all_claims if demand.claim else 0
        fractions[index] = (least[index] + extra) / memory
        log.info("%s gets %.1f GiB of GPU %s", demand.name, fractions[index] * memory / GIB, gpu)
    return fractions


def _demand_of(model: ServeSettings, is_fixed: bool) -> _Demand:
    name = model.model_names[0]
    if is_fixed:
        return _Demand(name=name, least_fraction=model.gpu_memory_utilization)
    if model.num_blocks:
        remedy = "give it kv-cache-memory-bytes instead, or a gpu-memory-utilization of its own"
        raise SetupError(f"{name} may have to share a GPU, and num-blocks does not say how much it takes: {remedy}")
    from paged_inference_engine.families import read_spec  # Most starts have no use for this slow import.

    spec = read_spec(fetch_model(model.model, weights=False, variant=model.variant))
    weights = _weight_bytes(spec, model)
    before_kv = weights + _step_bytes(spec, model) + PROCESS_BYTES
    if model.kv_cache_memory_bytes:
        return _Demand(name=name, least_bytes=before_kv + model.kv_cache_memory_bytes)
    return _Demand(name=name, least_bytes=before_kv + LEAST_KV_BYTES, claim=weights)


def _weight_bytes(spec: ModelSpec, model: ServeSettings) -> float:
    """Estimates the weights on each GPU. Tensor parallelism divides the layers, but not the embeddings."""
    plain = _itemsize(model)
    in_mixers = sum(part.weights_read(1) for part in spec.parts if isinstance(part, AttentionSpec | DeltaSpec))
    in_mlps = spec.weights_read() - in_mixers
    if spec.quantization:
        packed = SCALES * max(scheme.bytes_each for scheme in spec.quantization.schemes)
        # Checkpoints with experts often leave their attention as it was.
        layers = in_mlps * packed + in_mixers * (plain if spec.has_experts else packed)
    else:
        layers = (in_mlps + in_mixers) * (1 if model.quantization else plain)
    table_width = spec.hidden if spec.tied_head or spec.task != "generate" else 2 * spec.hidden
    if spec.layer_inputs:
        table_width += spec.layer_inputs.projection.outputs
    return layers / model.tensor_parallel_size + spec.vocab_size * table_width * plain


def _step_bytes(spec: ModelSpec, model: ServeSettings) -> float:
    """Estimates what the engine keeps free for its steps: two passes' activations, the logits and the tokens."""
    values_per_token = 2 * spec.hidden + max(sum(part.working_values for part in layer) for layer in spec.layers)
    activations = 2 * (model.max_num_batched_tokens or STEP_TOKENS) * values_per_token * _itemsize(model)
    sequences = model.max_num_seqs or STEP_SEQUENCES
    logits = LOGIT_COPIES * 4 * max(sequences, STEP_SEQUENCES) * spec.vocab_size
    token_table = POSITION_BYTES * sequences * (model.max_model_len or spec.max_positions)
    return STEP_MARGIN * (activations + logits + token_table + PENALTY_BYTES)


def _itemsize(model: ServeSettings) -> int:
    return 4 if model.dtype == "float32" else 2
