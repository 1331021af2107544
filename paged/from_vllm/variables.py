"""vLLM's variables. The settings read VLLM_API_KEY. Most others tune its kernels, and only a few cannot be ignored."""

from paged_common.sources.environment import read_variables
from paged_inference_engine.api import SetupError

OFF = ("0", "false")
REFUSED = {
    "VLLM_USE_MODELSCOPE": "the same name on Hugging Face may be another model: download it, and give its folder",
    "VLLM_MODEL_REDIRECT_PATH": "names are not redirected: give the model's folder",
    "VLLM_PLUGINS": "plug-ins are not loaded, so what they check or change would be missing",
    "VLLM_BATCH_INVARIANT": "answers here can vary with the batch, within rounding",
}
LIMITS = {  # These are our own limits, which are fixed.
    "VLLM_HTTP_MAX_REQUEST_BODY_SIZE": 32 * 2**20,
    "VLLM_MAX_N_SEQUENCES": 128,
    "VLLM_MAX_COMPLETION_PROMPTS": 1024,
    "VLLM_MAX_STOP_STRINGS": 64,
    "VLLM_MAX_STOP_TOKEN_IDS": 1024,
    "VLLM_MAX_TOKENIZE_TOKENS": 2**18,
}


def check_vllm_variables() -> list[str]:
    """Raises `SetupError` for a variable that is refused. Returns a notice of those that are ignored, if any are."""
    given = {name: value for name, value in read_variables().items() if value and name.startswith("VLLM_")}
    for name, value in given.items():
        if name in REFUSED and value.strip().lower() not in OFF:
            raise SetupError(f"unset {name}, since {REFUSED[name]}")
        if name in LIMITS and value.isdecimal() and 0 < int(value) < LIMITS[name]:
            raise SetupError(f"unset {name}, since that limit is fixed at {LIMITS[name]}: keep a lower one in a proxy")
    ignored = sorted(given.keys() - {"VLLM_API_KEY"})
    if not ignored:
        return []
    return [f"Ignoring {', '.join(ignored)}: of vLLM's variables, only VLLM_API_KEY is read"]
