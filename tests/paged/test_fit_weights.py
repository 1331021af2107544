"""The bytes that `paged fit` counts, against those of real checkpoints once the GPU's operations have packed them."""

import gc
import json
from functools import cache
from types import FunctionType, ModuleType

import pytest
import torch
from safetensors.torch import load_file, save_file

from paged.fit.forecast import BOUNDLESS
from paged_inference_engine import EngineConfig
from paged_inference_engine.families import read_spec
from paged_inference_engine.machine.group import Group
from paged_inference_engine.machine.settle import settle
from paged_inference_engine.model.loader import Setup, load_decoder
from paged_inference_engine.run.footprint import weight_bytes
from paged_inference_engine.start import choose
from paged_inference_engine.weights.reader import Reader
from tests import heads
from tests.checkpoints import ENCODERS, FAMILIES, LATENT_EXPERTS, WITH_LATENT_ATTENTION, add_modules, tiny_checkpoint
from tests.clef import tiny_clef
from tests.quantizing import PRODUCTS, WEIGHTS, as_awq, as_fp8, as_gptq, as_modelopt, compress, rewrite
from tests.seers import SEERS

kernels = pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")

QUICK_FAMILIES = "llama", "gemma4", "qwen3_5_moe"
IN_BLOCKS = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 128}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head"]}


def with_half_scales(layout):
    """AWQ and GPTQ store their scales in float16, whatever the model's type."""
    return lambda weight_scale, **tensors: layout(weight_scale=weight_scale.half(), **tensors)


OTHER_TOOLS = {
    "awq": ("int4-zeros", {"quant_method": "awq", "group_size": 32}, with_half_scales(as_awq)),
    "gptq": ("int4-zeros", GPTQ | {"sym": False}, with_half_scales(as_gptq)),
    "gptq-symmetric": ("int4", GPTQ, with_half_scales(as_gptq)),
    "auto-round": ("int4", GPTQ | {"quant_method": "auto-round"}, with_half_scales(as_gptq)),
    "modelopt-nvfp4": ("nvfp4", MODELOPT | {"quant_algo": "NVFP4"}, as_modelopt),
    "modelopt-fp8": ("fp8-tensor", MODELOPT | {"quant_algo": "FP8"}, as_modelopt),
    "fp8": ("fp8-blocks", {"quant_method": "fp8", "weight_block_size": [128, 128]}, as_fp8),
}


@pytest.fixture(autouse=True)
def small_tensors_as_on_a_gpu(monkeypatch):
    """Only on a CPU does the loader widen gains and routers to float32."""
    monkeypatch.setattr(Reader, "as_small", lambda self, values: values.to(self.dtype))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return cache(lambda family, **sizes: tiny_checkpoint(tmp_path_factory.mktemp(family), family, **sizes))


def bytes_held_by(model):
    """Sums the storage of every tensor that the model can reach, so a view counts all that it keeps alive."""
    storages = {}
    seen = set()
    waiting = [model]
    while waiting:
        each = waiting.pop()
        if id(each) in seen or isinstance(each, ModuleType | type):
            continue
        seen.add(id(each))
        if isinstance(each, torch.Tensor):
            storages[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
        elif isinstance(each, FunctionType):
            waiting += each.__closure__ or ()
        else:
            waiting += gc.get_referents(each)
    return sum(storages.values())


def assert_counted(folder, rank_counts=(1, 2), **settings):
    spec = read_spec(folder)
    for ranks in rank_counts:
        config = settle(EngineConfig(tensor_parallel_size=ranks, **settings), spec, BOUNDLESS)
        for rank in range(ranks):
            model = load_decoder(Setup(folder, {}, spec, config), kernels, Group(torch.device("cpu"), rank, ranks))
            assert weight_bytes(spec, config, rank) == bytes_held_by(model), f"rank {rank} of {ranks}"


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mtp", "eagle3", "dspark"])
def test_a_draft_head_is_counted(tiny, tmp_path, method):
    folder = heads.with_mtp(tiny("qwen3_5_moe"), tmp_path) if method == "mtp" else tiny("qwen3")
    if method != "mtp":
        heads.speculators_head(method, heads.load_target(folder), tmp_path, draft_vocab_size=150)
        weights = load_file(tmp_path / "model.safetensors")
        weights.pop("embed_tokens.weight", None)
        save_file(weights, tmp_path / "model.safetensors")
    asked = EngineConfig(tensor_parallel_size=2)
    spec, config, _ = choose(read_spec(folder), asked, None if method == "mtp" else tmp_path, BOUNDLESS)
    assert spec.draft.method == method
    for rank in range(2):
        model = load_decoder(Setup(folder, {}, spec, config), kernels, Group(torch.device("cpu"), rank, 2))
        assert weight_bytes(spec, config, rank) == pytest.approx(bytes_held_by(model), rel=0.002)


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK_FAMILIES else pytest.mark.slow) for name in FAMILIES]
)
def test_each_family(tiny, family):
    assert_counted(tiny(family))
    if read_spec(tiny(family)).has_experts:  # These are so thin that they go whole by default.
        assert_counted(tiny(family), rank_counts=[2], enable_expert_parallel=False)
    kv_cache_dtype = "auto" if family in WITH_LATENT_ATTENTION else "int8"
    assert_counted(tiny(family), rank_counts=[1], dtype="float32", kv_cache_dtype=kv_cache_dtype, max_model_len=16)
    assert_counted(tiny(family), rank_counts=[1], quantization="fp8")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_vl", "gemma3", "gemma4_large", "gemma4_unified", "mistral3"])
def test_a_vision_tower_is_counted_unless_it_is_left_out(tmp_path, name):
    folder = SEERS[name].save(tmp_path)
    assert read_spec(folder).tower
    assert_counted(folder)
    assert_counted(folder, rank_counts=[1], language_model_only=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_with_a_classifier(tmp_path, family):
    from transformers import AutoModelForSequenceClassification

    assert_counted(tiny_checkpoint(tmp_path, family, kind=AutoModelForSequenceClassification))


@pytest.mark.slow
def test_a_decoder_that_embeds_or_scores_keeps_no_head(tmp_path):
    folder = tiny_checkpoint(tmp_path, "qwen3")
    assert_counted(add_modules(folder, Pooling={"pooling_mode": "lasttoken"}))
    assert_counted(add_modules(folder, LogitScore={"true_token_id": 5, "false_token_id": 6}))


@pytest.mark.parametrize("family", ["qwen2", "minimax_m2"])
def test_copies_of_kv_heads(tiny, family):
    assert_counted(tiny(family, hidden_size=128, num_attention_heads=8), rank_counts=[4])


@pytest.mark.slow
def test_a_shared_expert_of_another_width_or_format(tiny, tmp_path):
    assert_counted(tiny("glm4_moe", n_shared_experts=2))
    assert_counted(tiny("qwen3_next", shared_expert_intermediate_size=64), rank_counts=[1], quantization="fp8")
    packed, _ = compress(tiny("glm4_moe"), tmp_path, {r".*\.experts.*proj": "int4"})
    assert_counted(packed)


@pytest.mark.slow
def test_latent_attention_in_blocks_of_fp8(tiny, tmp_path):
    """The queries fill whole blocks, but the matrix that also holds the latent and the shared key does not."""
    sizes = {"hidden_size": 256, "q_lora_rank": 128, "kv_lora_rank": 256, "qk_rope_head_dim": 64}
    plain = tiny("deepseek_v3", num_hidden_layers=1, qk_nope_head_dim=128, v_head_dim=128, **sizes)
    packed, _ = compress(plain, tmp_path, {r".*self_attn.*_proj(_with_mqa)?": "fp8-blocks"})
    assert_counted(packed)


def test_mamba_and_latent_experts(tiny, tmp_path):
    folder = tiny("nemotron_h", **LATENT_EXPERTS)
    assert_counted(folder)
    packed, _ = compress(folder, tmp_path, {r".*(in|out|latent)_proj": "fp8-tensor", r".*(up|down)_proj": "nvfp4"})
    assert_counted(packed)


@pytest.mark.slow
def test_a_decision_head(tmp_path):
    assert_counted(tiny_clef(tmp_path))


@pytest.mark.parametrize("kind", WEIGHTS)
def test_compressed_tensors(tiny, tmp_path, kind):
    """Rows need padding at these widths, and the second rank's inputs start inside a group."""
    packed, _ = compress(tiny("llama"), tmp_path, {PRODUCTS: kind})
    is_below_a_block = kind == "fp8-blocks"  # The loader takes a lone block's scale for a row's, and splits no groups.
    assert_counted(packed, rank_counts=[1] if is_below_a_block else [1, 2])


@pytest.mark.slow
@pytest.mark.parametrize("tool", OTHER_TOOLS)
def test_other_tools_layouts(tiny, tmp_path, tool):
    kind, config, change = OTHER_TOOLS[tool]
    packed, _ = compress(tiny("llama", **IN_BLOCKS), tmp_path, {r".*_proj": kind})
    rewrite(packed, config, change)
    assert_counted(packed)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_moe", "mixtral"])
def test_experts_and_formats_mixed_by_matrix(tiny, tmp_path, family):
    kinds = {r".*(k_proj|shared_expert\..*)": "int4-zeros", r".*(q_proj|proj_qkv)": "fp8-channel", PRODUCTS: "nvfp4"}
    packed, _ = compress(tiny(family), tmp_path, kinds)
    assert_counted(packed)
    assert_counted(packed, rank_counts=[2], enable_expert_parallel=False)


@pytest.mark.slow
def test_gpt_oss_in_mxfp4(tmp_path):
    folder = tiny_checkpoint(tmp_path, "gpt_oss")
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, [experts, outputs, inputs // 32, 16], dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, [experts, outputs, inputs // 32], dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    left_plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    change_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": left_plain})
    assert_counted(folder)
