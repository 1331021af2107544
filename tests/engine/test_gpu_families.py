"""Published widths, with two layers of random weights, against Transformers on the same GPU."""

import copy

import pytest
import torch

from tests.checkpoints import COMMON, FAMILIES, FULL, SLIDING, config_of, counts_from_zero, model_class
from tests.engine.driving import expected_logprobs, prompt, run, values

pytestmark = pytest.mark.usefixtures("gpu_only", "memory_returned")


def widths(hidden, mlp, heads, kv_heads):
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


QWEN3_EXPERTS = {"head_dim": 128, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
DELTA_NETS = {
    "head_dim": 256,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "attention_bias": False,
}
SHARED_EXPERT = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts_per_tok": 8}
GEMMA4_WIDTHS = {"head_dim": 256, "global_head_dim": 512, "num_experts": 128, "top_k_experts": 8}
GEMMA4_WIDTHS |= {"moe_intermediate_size": 704, "num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}
# These have fewer experts than were published, so that two layers in float32 fit beside the engine's copy.
SIGMOID = {"head_dim": 128, "num_experts_per_tok": 8}
GLM_AIR = SIGMOID | {"moe_intermediate_size": 1408, "n_routed_experts": 64, "n_group": 1, "topk_group": 1}
GLM_AIR |= {"use_qk_norm": False, "routed_scaling_factor": 1.0}
HY3 = SIGMOID | {"moe_intermediate_size": 1536, "num_experts": 48}
MINIMAX = SIGMOID | {"rotary_dim": 64, "num_local_experts": 32}
LAGUNA = SIGMOID | SHARED_EXPERT | {"num_experts": 128, "num_attention_heads_per_layer": [48, 64]}
QWEN3_NEXT = SHARED_EXPERT | {"num_experts": 256, "num_experts_per_tok": 10}
MUSE = {"head_dim": 128, "num_hidden_layers": 2, "post_norm_eps": 1e-8, "final_logit_softcapping": 20.0}
GRANITE4 = {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "mamba_expand": 2, "mamba_n_groups": 1}
GRANITE4 |= {"mamba_d_state": 128, "mamba_n_heads": 128}
GRANITE4 |= {"num_local_experts": 72, "num_experts_per_tok": 10, "shared_intermediate_size": 1536}
NEMOTRON = {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E", "head_dim": 128}
NEMOTRON |= {"mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128}
NEMOTRON_NANO = NEMOTRON | {"mamba_num_heads": 64, "n_routed_experts": 128, "num_experts_per_tok": 6}
NEMOTRON_NANO |= {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
NEMOTRON_SUPER = NEMOTRON | {"mamba_num_heads": 128, "n_routed_experts": 256, "num_experts_per_tok": 22}
NEMOTRON_SUPER |= {"moe_intermediate_size": 2688, "moe_shared_expert_intermediate_size": 5376, "moe_latent_size": 1024}
DEEPSEEK = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
DEEPSEEK |= {"v_head_dim": 128, "moe_intermediate_size": 2048, "n_routed_experts": 32, "num_experts_per_tok": 8}
GLM_FLASH = DEEPSEEK | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
GLM_FLASH |= {"moe_intermediate_size": 1536, "n_routed_experts": 64, "num_experts_per_tok": 4}
MISTRAL4 = DEEPSEEK | {"q_lora_rank": 1024, "kv_lora_rank": 256, "qk_nope_head_dim": 64, "num_experts_per_tok": 4}
MIMO = SIGMOID | {"head_dim": 192, "v_head_dim": 128, "moe_intermediate_size": 2048, "n_routed_experts": 32}
PUBLISHED = {
    "mimo-v2-flash": ("mimo_v2_flash", widths(4096, 16384, 64, 4) | MIMO | {"sliding_window": 129}),
    "deepseek-v3": ("deepseek_v3", widths(7168, 18432, 128, 128) | DEEPSEEK | {"n_group": 8, "topk_group": 4}),
    "kimi-k2": ("deepseek_v3", widths(7168, 18432, 64, 64) | DEEPSEEK | {"n_group": 1, "topk_group": 1}),
    "glm-4.7-flash": ("glm4_moe_lite", widths(2048, 10240, 20, 20) | GLM_FLASH),
    "mistral-small-4": ("mistral4", widths(4096, 12288, 32, 32) | MISTRAL4),
    "granite-4-h-small": ("granitemoehybrid", widths(4096, 768, 32, 8) | GRANITE4),
    "nemotron-3-nano-30b": ("nemotron_h", widths(2688, 1856, 32, 2) | NEMOTRON_NANO),
    "nemotron-3-super": ("nemotron_h", widths(4096, 2688, 32, 2) | NEMOTRON_SUPER),
    "glm-4.5-air": ("glm4_moe", widths(4096, 10944, 96, 8) | GLM_AIR),
    "hy3": ("hy_v3", widths(4096, 13312, 64, 8) | HY3),
    "minimax-m2": ("minimax_m2", widths(3072, 1536, 48, 8) | MINIMAX),
    "laguna-xs": ("laguna", widths(2048, 8192, 48, 8) | LAGUNA | {"sliding_window": 128}),
    "muse-glimmer-30b": ("muse_glimmer", widths(6656, 19968, 32, 2) | MUSE | {"sliding_window": 128}),
    "qwen3-next-80b-a3b": ("qwen3_next", widths(2048, 5120, 16, 2) | DELTA_NETS | QWEN3_NEXT),
    "gemma-4-26b-a4b": ("gemma4_text", widths(2816, 2112, 16, 8) | GEMMA4_WIDTHS | {"sliding_window": 128}),
    "gpt-oss-20b": ("gpt_oss", widths(2880, 2880, 64, 8) | {"head_dim": 64, "num_local_experts": 32}),
    "qwen3.5-9b": ("qwen3_5_text", widths(4096, 12288, 16, 4) | DELTA_NETS),
    "qwen3.5-35b-a3b": ("qwen3_5_moe_text", widths(2048, 1, 16, 2) | DELTA_NETS | SHARED_EXPERT | {"num_experts": 256}),
    "qwen3-30b-a3b": ("qwen3_moe", widths(2048, 6144, 32, 4) | QWEN3_EXPERTS),
    "mixtral-8x7b": ("mixtral", widths(4096, 14336, 32, 8) | {"num_local_experts": 8}),
    "granite-3b-a800m": ("granitemoe", widths(1536, 512, 24, 8) | {"num_local_experts": 40, "num_experts_per_tok": 8}),
    "granite-8b": ("granite", widths(4096, 12800, 32, 8)),
    "phi-3-mini": ("phi3", widths(3072, 8192, 32, 32) | {"partial_rotary_factor": 1.0}),
    "phi-4-mini": ("phi3", widths(3072, 8192, 24, 8)),
    "ministral-3-3b": ("ministral3", widths(3072, 9216, 32, 8) | {"head_dim": 128}),
    "llama-3.1-8b": ("llama", widths(4096, 14336, 32, 8)),
}


def random_model(family, sizes, device="cuda"):
    """In bfloat16. Each matrix keeps activations near 1, so the layers matter as much as the embedding."""
    untied = {"tie_word_embeddings": False}  # or a random Granite repeats its input, with every logprob at 0
    keys = copy.deepcopy(COMMON | FAMILIES[family] | sizes | untied)
    with torch.device(device):
        model = model_class(family).from_config(config_of(family, keys), dtype=torch.bfloat16)
    torch.manual_seed(0)
    for name, parameter in model.requires_grad_(False).named_parameters():
        mean, spread = (1, 0.15) if parameter.dim() == 1 else (0, parameter.shape[-1] ** -0.5)
        if name.endswith(("q_norm.weight", "k_norm.weight")) and family.startswith("gemma4"):  # It scales no scores.
            mean, spread = 0.25, 0.03
        if name.endswith("e_score_correction_bias"):
            mean, spread = 0, 0.05
        if parameter.dim() > 3:  # A tower's convolution sums over all the other dimensions.
            spread = parameter[0].numel() ** -0.5
        if counts_from_zero(family, name):
            mean = 0
        parameter.normal_(*((-3, 2) if name.endswith("A_log") else (mean, spread)))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.05)
        if name.endswith(("std_scale", "std_bias", "put_max", "put_min")):  # These are in Gemma 4's tower.
            buffer.uniform_(2, 4).mul_(-1 if name.endswith("min") else 1)
    return model.eval()


def logprobs_by(model, replies):
    each = [
        expected_logprobs(before, update, model)[range(len(update.tokens)), update.tokens] for before, update in replies
    ]
    return torch.cat(each)


@pytest.mark.parametrize("name", PUBLISHED)
def test_bfloat16_is_as_near_to_float32_as_transformers_own(load, tmp_path, name):
    """Quantiles, since rounding makes a few rows choose another expert on either side."""
    model = random_model(*PUBLISHED[name])
    model.save_pretrained(tmp_path)
    engine = load(tmp_path, dtype="bfloat16", block_size=64, num_blocks=256, enable_prefix_caching=False)
    for weights in tmp_path.glob("*.safetensors"):
        weights.unlink()

    def replies(count, length, **sampling):
        prompts = [prompt(length, seed) for seed in range(count)]
        updates = run(engine, prompts, temperature=1.0, seed=0, logprobs=0, **sampling)
        return [(tokens[: sampling.get("score_from")], update) for tokens, update in zip(prompts, updates, strict=True)]

    paths = {
        "one row": replies(1, 50, max_tokens=200),
        "a batch": replies(12, 50, max_tokens=40),
        "prompts": replies(6, 500, max_tokens=0, score_from=1),
    }
    rounded = {path: logprobs_by(model, each) for path, each in paths.items()}
    model.float()
    quantiles = torch.tensor([0.5, 0.8])
    for path, each in paths.items():
        exact, ours = logprobs_by(model, each), torch.cat([values(update) for _, update in each])
        our_error, their_error = ((some - exact).abs().quantile(quantiles) for some in (ours, rounded[path]))
        print(name, path, our_error.tolist(), their_error.tolist())
        assert (our_error < 1.5 * their_error).all(), path
        assert (their_error < exact.std() / 10).all(), "the bound is too loose to catch anything"
