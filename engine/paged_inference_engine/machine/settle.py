"""Settles what was left to the engine, from the model and the machine, or says why they cannot run together."""

from ..api import EngineConfig, SetupError
from ..ops.cpu.packing import native_bfloat16
from ..spec.model import AttentionSpec, ExpertsSpec, ModelSpec, PartSpec
from .expert_parallel import is_expert_parallel
from .gpu import Card, check_card, usable_card, uses_gpu
from .host_memory import GIB, total_memory
from .settled import Precision, Settled

GPU_STEP_ROWS = 8192
# With fewer rows than this in a step, reading an expert and padding its last tile take a share of the time that shows.
EXPERT_ROWS = 512
WIDEST_GPU_HEAD = 512
GPU_ALIGNMENT = 16  # This many values keep each row at a multiple of 16 bytes, even in 8 bits.


def settle(config: EngineConfig, spec: ModelSpec, card: Card | None = None) -> Settled:
    """Settles for this machine or, if a `card` is given, for one that has enough such cards."""
    gpu = card is not None or uses_gpu(config)
    if spec.quantization:  # The checkpoint has chosen a format for each matrix.
        config = config.model_copy(update={"quantization": None})
    if config.quantization not in (None, "fp8" if gpu else "int8"):
        raise SetupError(f"--quantization {config.quantization} cannot run here: a GPU takes fp8, a CPU takes int8")
    config = config.model_copy(update={"enable_expert_parallel": is_expert_parallel(config, spec)})
    _check_model(config, spec)
    if card:
        check_card(config, card)
    elif gpu:
        card = usable_card(config)
    if gpu:
        _check_kernels(config, spec)
    memory = card.memory if card else total_memory()
    _check_weights_fit(config, spec, gpu, memory)
    context = config.max_model_len or _default_context(spec)
    step_rows = config.max_num_batched_tokens or _step_rows(config, spec, gpu, memory)
    sequences = config.max_num_seqs or (256 if gpu else 64)
    if spec.tower and spec.tower.bidirectional_layers and not config.language_model_only:
        step_rows = max(step_rows, spec.tower.most_tokens + sequences)  # A step holds a whole image beside its decodes.
    chosen: dict[str, object] = {
        "device": "cuda" if gpu else "cpu",
        "dtype": _precision(config, spec, gpu),
        "max_model_len": context,
        "max_num_seqs": sequences,
        "max_num_batched_tokens": step_rows,
        "speculative_tokens": max(spec.draft.counts) if spec.draft else config.speculative_tokens or 0,
        "block_size": config.block_size or (64 if gpu else 16),
    }
    if not spec.causal:  # An encoder reads a prompt in one step, and its KV is of no use afterwards.
        chosen |= {"max_num_batched_tokens": max(step_rows, context), "enable_prefix_caching": False}
    # A step reads every expert however few its rows, so the rate follows the size of the KV pool, which the weights
    # leave small. On an H100, the last tenth gives Qwen3-30B-A3B two thirds more KV.
    if spec.has_experts and "gpu_memory_utilization" not in config.model_fields_set:
        chosen["gpu_memory_utilization"] = 1.0
    return Settled.model_validate(config.model_dump(include=set(Settled.model_fields)) | chosen)


def _default_context(spec: ModelSpec) -> int:
    """Keeps LongRoPE to its original context. Any longer one would change the answers to short prompts as well."""
    original_contexts = [rope.original_positions for rope in spec.ropes if rope.long_frequencies]
    return min([spec.max_positions, *original_contexts])


def _step_rows(config: EngineConfig, spec: ModelSpec, gpu: bool, memory: int) -> int:
    if not gpu:  # A long step holds up every stream, but a pooling model has no streams.
        return 1024 if spec.pooling else 256
    moe_parts = [part for part in spec.parts if isinstance(part, ExpertsSpec)]
    experts_get_few_rows = any(GPU_STEP_ROWS * part.chosen / part.count < EXPERT_ROWS for part in moe_parts)
    has_room = _weight_bytes(config, spec, gpu) < memory / 2  # A longer step takes memory from the KV.
    return 2 * GPU_STEP_ROWS if experts_get_few_rows and has_room else GPU_STEP_ROWS


def _precision(config: EngineConfig, spec: ModelSpec, gpu: bool) -> Precision:
    if config.quantization == "fp8":  # torch's fp8 product can write bfloat16 bits into a float16 result.
        if config.dtype not in ("auto", "bfloat16"):
            raise SetupError(f"--quantization fp8 cannot run in {config.dtype}: use --dtype bfloat16")
        return "bfloat16"
    if spec.outgrows_float16 and config.dtype == "float16":
        raise SetupError("this model's values overflow float16: use --dtype bfloat16")
    if config.dtype != "auto":
        return config.dtype
    if not gpu:
        return "bfloat16" if native_bfloat16() and spec.dtype == "bfloat16" else "float32"
    # An encoder gains from float16's extra bits, and it needs no more range, since it norms all its values.
    is_precise_encoder = not spec.causal and spec.dtype != "bfloat16"
    prefers_float16 = spec.dtype == "float16" or is_precise_encoder
    return "float16" if prefers_float16 and not spec.outgrows_float16 else "bfloat16"


def _check_model(config: EngineConfig, spec: ModelSpec) -> None:
    if (config.max_model_len or 0) > spec.max_positions:
        raise SetupError(f"--max-model-len {config.max_model_len} is above the model's limit of {spec.max_positions}")
    if config.tensor_parallel_size % config.nnodes:
        uneven = f"--nnodes {config.nnodes} does not divide --tp {config.tensor_parallel_size}"
        raise SetupError(f"{uneven}, which counts the ranks of all machines together")
    expert_parallel = bool(config.enable_expert_parallel)
    if problem := spec.problem_with_ranks(config.tensor_parallel_size, expert_parallel=expert_parallel):
        raise SetupError(problem)
    if spec.latent_attentions and config.kv_cache_dtype == "int8":
        raise SetupError("--kv-cache-dtype int8 is not supported with latent attention (MLA): leave it at auto")


def _check_kernels(config: EngineConfig, spec: ModelSpec) -> None:
    for part in spec.all_parts:
        if isinstance(part, AttentionSpec):
            _check_head_size(part.dim)
    for latent in spec.latent_attentions:
        for dim in latent.latent_dim, latent.rope_dim, latent.plain_dim, latent.value_dim:
            _check_head_size(dim)
    if config.quantization == "fp8":
        for width in spec.hidden, *(_width_on_a_rank(part, config) for part in spec.parts):
            if width % GPU_ALIGNMENT:
                raise SetupError(f"--quantization fp8 needs widths that are multiples of {GPU_ALIGNMENT}, not {width}")


def _width_on_a_rank(part: PartSpec, config: EngineConfig) -> int:
    is_whole = isinstance(part, ExpertsSpec) and config.enable_expert_parallel
    return part.width if is_whole else part.width // config.tensor_parallel_size


def _check_head_size(dim: int) -> None:
    if dim % GPU_ALIGNMENT or dim > WIDEST_GPU_HEAD:
        supported = f"multiples of {GPU_ALIGNMENT} up to {WIDEST_GPU_HEAD}"
        raise SetupError(f"head size {dim} is not supported on a GPU; supported: {supported}")


def _least_bytes(config: EngineConfig, spec: ModelSpec) -> float:
    """Returns the fewest bytes that one weight of the layers can take."""
    if spec.quantization:
        return min(scheme.bytes_each for scheme in spec.quantization.schemes)
    return 1 if config.quantization else 2


def _weight_bytes(config: EngineConfig, spec: ModelSpec, gpu: bool) -> float:
    """Returns a lower bound on the bytes of weights that one device holds."""
    sharing = config.tensor_parallel_size if gpu else config.nnodes
    embedding = 2 * spec.vocab_size * spec.hidden
    return (spec.weights_read() * _least_bytes(config, spec) + embedding) / sharing


def _check_weights_fit(config: EngineConfig, spec: ModelSpec, gpu: bool, memory: int) -> None:
    """Refuses before the download. On a CPU, Linux would hand out the memory and then kill the process in silence."""
    least = _weight_bytes(config, spec, gpu)
    if least > memory:
        sizes = f"the weights need at least {least / GIB:.1f} GiB, and there is {memory / GIB:.1f} GiB"
        remedy = "--quantization fp8, more GPUs with --tp" if gpu else "--quantization int8"
        if spec.quantization:
            remedy = "more GPUs with --tp" if gpu else "a machine with more"
        raise SetupError(f"too little memory: {sizes}; use {remedy} or a smaller model")
