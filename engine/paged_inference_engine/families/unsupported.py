"""Refuses well-known families that the engine cannot run, and says which mechanism it lacks for each."""

from ..api import SetupError

SPARSE = "sparse attention"
COMPRESSED = "compressed attention"
SIDE_BY_SIDE = "layers in which attention and Mamba-2 read the same input"
KDA = "Kimi delta attention (KDA)"
STREAMS = "several residual streams"

# Each `model_type` has the name by which people know the family, and then what it needs.
UNSUPPORTED: dict[str, tuple[str, list[str]]] = {
    "deepseek_v2": ("DeepSeek V2", ["routing by a softmax with a scale and groups"]),
    "deepseek_v32": ("DeepSeek V3.2", [SPARSE]),
    "deepseek_v4": ("DeepSeek V4", [COMPRESSED, SPARSE, STREAMS]),
    "deepseek_v41": ("DeepSeek V4.1", [COMPRESSED, SPARSE, STREAMS]),
    "falcon_h1": ("Falcon-H1", [SIDE_BY_SIDE]),
    "glm5_next": ("GLM-5.3-Flash", [SPARSE, KDA, STREAMS]),
    "glm_moe_dsa": ("GLM-5", [SPARSE]),
    "kimi_linear": ("Kimi Linear", [KDA]),
    "mimo_v2": ("MiMo V2.5 and later", ["a reader for Q, K and V that were fused and quantised in shards"]),
    "minimax_m3_vl": ("MiniMax M3", [SPARSE]),
    "qwen4": ("Qwen4", [SPARSE, STREAMS]),
    "qwen4_exp": ("Qwen3.8-Flash-Next", [SPARSE, STREAMS, "an n-gram embedding table"]),
    "qwen4_moe": ("Qwen4", [SPARSE, STREAMS]),
}


def refuse_if_listed(model_type: str) -> None:
    """Raises for a family in the table, or for its text model, whose `model_type` also has `_text`."""
    if known := UNSUPPORTED.get(model_type.removesuffix("_text")):
        name, mechanisms = known
        *others, last = mechanisms
        lacking = f"{', '.join(others)} and {last}" if others else last
        raise SetupError(f"model_type {model_type!r} ({name}) is not supported: this engine lacks {lacking}")
