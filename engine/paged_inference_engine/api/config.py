"""Holds the engine's settings, with their bounds."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

MAX_DRAFTS = 15
MAX_LORA_RANK = 512
SPARE_ADAPTER_PLACES = 4  # Unless `max_loras` is set, so many adapters that were read later fit on the device at once.


class EngineConfig(BaseModel):
    """Holds the engine's settings. Each description is the help text of the flag with that name."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="Where to run. auto takes a GPU if there is one."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="Precision. auto follows the checkpoint, or is float32 on a CPU without native bfloat16."
    )
    max_model_len: int | None = Field(
        None,
        ge=2,
        le=2**24,
        description="Longest prompt plus reply, in tokens. "
        "Default: the model's own limit, or with LongRoPE its original context.",
    )
    max_num_seqs: int | None = Field(
        None, ge=1, le=1024, description="Most requests running at once. Default: 256 on a GPU, 64 on a CPU."
    )
    max_num_batched_tokens: int | None = Field(
        None,
        ge=1,
        le=2**15,
        description="Most tokens in one step. Default: 8192 on a GPU, or 16384 with many experts and room; "
        "256 on a CPU, or 1024 to embed or score.",
    )
    gpu_memory_utilization: float = Field(
        0.9,
        gt=0,
        le=1,
        description="Share of the GPU's memory to use in all. Unless set, experts take all that is free.",
    )
    cpu_kv_share: float = Field(
        0.25, gt=0, le=1, description="On a CPU, the KV pool's share of the free memory, counting at most 32 GiB."
    )
    block_size: int | None = Field(
        None, description="Tokens in a KV block: 16, 32, 64, 128 or 256. Default: 64 on a GPU, 16 on a CPU."
    )
    num_blocks: int | None = Field(None, ge=1, description="Size of the KV pool. Default: sized from free memory.")
    kv_cache_memory_bytes: int | None = Field(
        None,
        ge=1,
        description="Most bytes that the KV pool takes on each device, in place of --gpu-memory-utilization "
        "and --cpu-kv-share.",
    )
    kv_cache_dtype: Literal["auto", "int8"] = Field("auto", description="int8 nearly doubles the tokens that fit.")
    quantization: Literal["fp8", "int8"] | None = Field(
        None, description="8-bit weights, made at load: fp8 on a GPU (sm_89 or later), int8 on a CPU."
    )
    enable_prefix_caching: bool = Field(True, description="Reuse the KV of prompt prefixes seen before.")
    speculative_tokens: int | None = Field(
        None,
        ge=0,
        le=MAX_DRAFTS,
        description="Tokens to draft in each step, from a draft head or else from n-gram matches. 0 is off. "
        "Default: the engine chooses step by step if there is a head, and otherwise drafts nothing.",
    )
    max_lora_rank: int | None = Field(
        None,
        ge=1,
        le=MAX_LORA_RANK,
        description="Keep room for LoRA adapters that are loaded at run time, up to this rank. "
        "Default: 16 for a server that has an admin.",
    )
    max_loras: int | None = Field(
        None,
        ge=1,
        description="Most LoRA adapters on the device at once. Others wait their turn. "
        f"Default: all that are given at start-up, and {SPARE_ADAPTER_PLACES} that are loaded later.",
    )
    language_model_only: bool = Field(False, description="Leave out the vision tower, and refuse images.")
    enable_sleep_mode: bool | None = Field(
        None,
        description="Keep the weights and the KV pool where a sleep can give them back to the GPU. "
        "Default: on for a server that has an admin.",
    )
    warmup: bool = Field(True, description="Compile kernels and capture CUDA graphs before reporting ready.")
    load_format: Literal["auto", "dummy"] = Field("auto", description="dummy makes random weights, for benchmarks.")
    tensor_parallel_size: int = Field(1, ge=1, le=64, description="Processes (one GPU each) that share one model.")
    nnodes: int = Field(1, ge=1, le=64, description="Machines among which those processes are divided equally.")
    enable_expert_parallel: bool | None = Field(
        None,
        description="Give each rank whole experts, not a slice of every expert. "
        "Default: only where slices would be thin, or would cut a quantisation group.",
    )

    @property
    def ranks_per_node(self) -> int:
        return self.tensor_parallel_size // self.nnodes

    @field_validator("block_size")
    @classmethod
    def _tileable(cls, size: int | None) -> int | None:
        if size not in (None, 16, 32, 64, 128, 256):
            raise ValueError("must be 16, 32, 64, 128 or 256")
        return size
