"""Quantised checkpoints, against Transformers on the values that compressed-tensors decodes from them."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from functools import partial
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from paged.bench.shapes import write_shape
from paged_common.sources.model_files import fetch_model
from paged_inference_engine import Engine, SetupError
from paged_inference_engine.ops.interface import ops_for
from tests.checkpoints import SMOL, download, tiny_checkpoint
from tests.engine.driving import assert_logprobs_match, generate, oracle, typical_error
from tests.quantizing import PRODUCTS, WEIGHTS, as_awq, as_fp8, as_gptq, as_modelopt, compress, rewrite

TOLERANCE = 3e-4
MIXED = {
    r".*layers\.0.*(proj|proj_qkv|proj_z)$": "fp8-channel",
    r".*(k_proj|shared_expert\..*)": "int4",
    r".*mlp\.gate": "fp8-channel",
    PRODUCTS: "nvfp4",
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "data_type": "int", "sym": False}
OTHER_TOOLS = {
    "auto-round-gptq": ("int4", AUTO_ROUND | {"sym": True, "extra_config": {"lm_head": {"bits": 16}}}, as_gptq),
    "auto-round-gptq-zeros": ("int4-zeros", AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}, as_gptq),
    "auto-round-awq": ("int4-zeros", AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, as_awq),
    "auto-round-own": ("int4-zeros", AUTO_ROUND | {"packing_format": "auto_round"}, partial(as_gptq, offset=0)),
    "awq": ("int4-zeros", {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}, as_awq),
    "gptq": ("int4-zeros", GPTQ | {"sym": False}, as_gptq),
    "gptq-v2": ("int4-zeros", GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}, partial(as_gptq, offset=0)),
    "gptq-v2-as-format": ("int4-zeros", GPTQ | {"sym": False, "format": "gptq_v2"}, partial(as_gptq, offset=0)),
    "gptq-symmetric": (
        "int4",
        GPTQ | {"sym": True, "dynamic": {"lm_head": {}, "-:.*visual.*": {}}},
        partial(as_gptq, offset=0),
    ),
    "modelopt-nvfp4": ("nvfp4", {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}, as_modelopt),
    "modelopt-fp8": ("fp8-tensor", {"quant_library": "modelopt", "quant_algo": "FP8"}, as_modelopt),
    "fp8": ("fp8-blocks", {"quant_method": "fp8", "weight_block_size": [128, 128]}, as_fp8),
}


@pytest.fixture
def prepared(device, monkeypatch):
    """Each matrix that the engine was given to multiply by."""
    ops, weights = ops_for(device), []
    prepare = ops.prepare
    monkeypatch.setattr(ops, "prepare", lambda weight, code: (weights.append(weight), prepare(weight, code))[1])
    return weights


def formats_of(weights):
    return {weight.format for weight in weights}


@pytest.mark.parametrize("kind", WEIGHTS)
def test_compressed_tensors(load, tiny, tmp_path, prepared, kind):
    packed, twin = compress(tiny(), tmp_path, {PRODUCTS: kind})
    assert_logprobs_match(load(packed), oracle(twin), TOLERANCE)
    assert formats_of(prepared) == {kind.partition("-")[0]}
    assert {weight.codes.itemsize for weight in prepared} == {1}


@pytest.mark.parametrize("tool", OTHER_TOOLS)
def test_other_tools_layouts(load, tiny, tmp_path, tool):
    kind, config, change = OTHER_TOOLS[tool]
    packed, twin = compress(tiny(), tmp_path, {r".*_proj": kind})
    rewrite(packed, config, change)
    assert_logprobs_match(load(packed, quantization="fp8"), oracle(twin), TOLERANCE)  # the flag gives way


FOLDED = {"apply": [{"location": "weight_output"}, {"location": "weight_input"}]}
ON_KEYS = {"apply": [{"location": "q_attn"}, {"location": "k_cache"}]}
ROTATIONS = {"config_groups": {"R1": FOLDED}}


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("glm4_moe", {r".*layers.*proj": "fp8-channel"}),
        ("glm4_moe", {r".*\.experts.*proj": "int4"}),  # The shared expert stays plain, and so runs apart.
        pytest.param("hy_v3", {PRODUCTS: "nvfp4"}, marks=pytest.mark.slow),
        pytest.param("laguna", {r".*mlp.*proj": "fp8-blocks"}, marks=pytest.mark.slow),
        pytest.param("minimax_m2", {r".*(proj|\.w\d)": "fp8-blocks"}, marks=pytest.mark.slow),
        pytest.param("muse_glimmer", {r".*language_model.*proj": "nvfp4"}, marks=pytest.mark.slow),
        ("nemotron_h", {r".*(in|out)_proj": "fp8-tensor", r".*(up|down)_proj": "nvfp4"}),
        pytest.param("granitemoehybrid", {r".*(proj|shared_mlp.*)": "fp8-channel"}, marks=pytest.mark.slow),
        pytest.param("qwen3_next", {PRODUCTS: "fp8-blocks"}, marks=pytest.mark.slow),
    ],
)
def test_families_in_the_forms_that_they_are_published_in(load, tiny, tmp_path, family, kinds):
    packed, twin = compress(tiny(family), tmp_path, kinds)
    if family == "minimax_m2":
        rewrite(packed, {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]}, as_fp8)
    if family == "nemotron_h":
        by_layer = {
            "backbone.layers.0.mixer.in_proj": {"quant_algo": "FP8"},
            "backbone.layers.4.mixer.experts.0.up_proj": {"quant_algo": "NVFP4", "group_size": 16},
        }
        mixed = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": by_layer}
        rewrite(packed, mixed, as_modelopt)
    if family == "laguna":  # Rotations that were multiplied into the weights leave nothing to do.
        config = json.loads((packed / "config.json").read_text())
        config["quantization_config"]["transform_config"] = ROTATIONS
        (packed / "config.json").write_text(json.dumps(config))
    assert_logprobs_match(load(packed), oracle(twin), TOLERANCE)


def test_a_gptq_zero_point_of_0_borrows_from_its_neighbour(load, edited, tmp_path):
    plain = edited()
    tensors = load_file(plain / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"][2::4].abs_()  # A group with no negative value gets the zero point 0.
    save_file(tensors, plain / "model.safetensors")
    packed, twin = compress(plain, tmp_path, {r".*_proj": "int4-zeros"})
    rewrite(packed, GPTQ | {"sym": False}, as_gptq)
    stored = load_file(packed / "model.safetensors")["model.layers.0.mlp.up_proj.qzeros"]
    assert (stored >> 8 & 15 == 15).all()
    assert_logprobs_match(load(packed), oracle(twin), TOLERANCE)


@pytest.mark.parametrize(
    ("file", "config", "change"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 32, "sym": False, "desc_act": False}, as_gptq),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}, as_awq),
    ],
)
def test_int4_described_only_in_a_file_of_its_own(load, tiny, tmp_path, file, config, change):
    packed, twin = compress(tiny(), tmp_path, {r".*_proj": "int4-zeros"})
    rewrite(packed, None, change)
    (packed / file).write_text(json.dumps(config))
    assert_logprobs_match(load(fetch_model(str(packed), weights=True)), oracle(twin), TOLERANCE)


FP8_KV = {"num_bits": 8, "type": "float", "strategy": "tensor"}
QUARK_KV = {"*k_proj": {"weight": None, "output_tensors": {"dtype": "fp8_e4m3"}}}


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"}, "k_proj.k_scale"),
        ({"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": FP8_KV}, "k_zero_point"),
        ({"quant_method": "quark", "global_quant_config": {}, "layer_quant_config": QUARK_KV}, "k_proj.output_scale"),
        ({"quant_method": "fp8", "kv_cache_scheme": "static"}, "v_proj.output_scale"),
        ({"quant_method": "fp8", "kv_cache_scheme": "static"}, "k_cache.scale"),
        (None, "v_proj.v_scale"),
    ],
)
def test_a_checkpoint_that_quantises_only_its_kv_cache_is_plain(load, tiny, edited, config, scale):
    folder = edited(quantization_config=config)
    if config is None:
        own_file = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
        (folder / "hf_quant_config.json").write_text(json.dumps(own_file))
    path = folder / "model.safetensors"
    save_file(load_file(path) | {f"model.layers.0.self_attn.{scale}": torch.tensor(0.02)}, path)
    assert generate(load(folder), [[5, 6]]) == generate(load(tiny()), [[5, 6]])


def test_the_awq_layout_here_is_the_one_that_compressed_tensors_reads(tiny, tmp_path):
    from compressed_tensors.entrypoints.convert import AutoAWQConverter

    packed, _ = compress(tiny(), tmp_path, {r".*_proj": "int4-zeros"})
    before = load_file(packed / "model.safetensors")
    rewrite(packed, {}, as_awq)
    after = AutoAWQConverter(group_size=32).process(load_file(packed / "model.safetensors"))
    assert after.keys() == before.keys()
    assert [name for name in before if not torch.equal(before[name], after[name])] == []


def test_int4_with_and_without_zeros_under_the_older_config_key(load, tiny, tmp_path):
    packed, twin = compress(tiny(), tmp_path, {r".*mlp.*_proj": "int4", r".*_proj": "int4-zeros"})
    config = packed / "config.json"
    config.write_text(config.read_text().replace('"quantization_config"', '"compression_config"'))
    assert_logprobs_match(load(packed), oracle(twin), TOLERANCE)


def test_a_pruned_checkpoint_under_the_older_config_key_is_plain(load, tiny, edited):
    pruned = edited(compression_config={"sparsity_config": {"format": "dense", "global_sparsity": 0.5}})
    assert_logprobs_match(load(pruned), oracle(tiny()), TOLERANCE)


def test_modelopt_described_in_a_file_of_its_own(load, tiny, tmp_path):
    packed, twin = compress(tiny(), tmp_path, {r".*_proj": "nvfp4"})
    rewrite(packed, None, as_modelopt)
    with pytest.raises(SetupError, match="no quantization_config"):
        load(packed)
    (packed / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}')
    assert_logprobs_match(load(packed), oracle(twin), TOLERANCE)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_formats_mixed_by_matrix_in_a_hybrid_with_experts(load, tmp_path, prepared, ranks):
    """The ranks' shares of a delta net's and an expert's inputs end inside groups."""
    packed, twin = compress(tiny_checkpoint(tmp_path / "plain", "qwen3_5_moe_text"), tmp_path, MIXED)
    sliced = {"device": "cpu", "tensor_parallel_size": 2, "enable_expert_parallel": False}
    with closing(load(packed, **sliced if ranks > 1 else {})) as engine:
        assert_logprobs_match(engine, oracle(twin), TOLERANCE * 3)
    if ranks == 1:
        assert formats_of(weight for weight in prepared if weight.codes.dim() == 3) == {"fp8", "nvfp4"}
        assert formats_of(prepared) == {"float", "fp8", "int4", "nvfp4"}


def test_experts_in_int4_that_are_stored_stacked(load, tiny, tmp_path):
    packed, twin = compress(tiny("qwen3_moe"), tmp_path, {r".*experts.*": "int4-zeros"})
    tensors = load_file(packed / "model.safetensors")
    for at, ending in product([f"model.layers.{n}.mlp.experts" for n in range(2)], ["packed", "scale", "zero_point"]):
        for name, parts in {"gate_up": ["gate", "up"], "down": ["down"]}.items():
            each = [[tensors.pop(f"{at}.{n}.{part}_proj.weight_{ending}") for part in parts] for n in range(10)]
            tensors[f"{at}.{name}_proj_{ending}"] = torch.stack(list(map(torch.cat, each)))
    save_file({name: each for name, each in tensors.items() if "_shape" not in name}, packed / "model.safetensors")
    assert_logprobs_match(load(packed), oracle(twin), TOLERANCE)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_gpt_oss_in_mxfp4_as_transformers_decodes_it(load, tiny, edited, tmp_path, prepared, ranks):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    twin = shutil.copytree(tiny("gpt_oss"), tmp_path / "twin")
    packed = edited("gpt_oss", quantization_config={"quant_method": "mxfp4"})
    plain, stored = (load_file(twin / "model.safetensors") for _ in range(2))
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, [experts, outputs, inputs // 32, 16], dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales).float().cpu().contiguous()
    save_file(plain, twin / "model.safetensors", {"format": "pt"})
    save_file(stored, packed / "model.safetensors")
    with closing(load(packed, **{"device": "cpu", "tensor_parallel_size": 2} if ranks > 1 else {})) as engine:
        assert_logprobs_match(engine, oracle(twin), TOLERANCE)
    assert ranks > 1 or formats_of(weight for weight in prepared if weight.codes.dim() == 3) == {"mxfp4"}


@pytest.mark.parametrize("kind", ["fp8-channel", "fp8-blocks", "int4", "mxfp4"])
def test_in_16_bits_with_an_int8_cache(load, tiny, tmp_path, kind):
    """Qwen2's K is rescaled for that cache. On a GPU, fp8 rounds a batch's activations too."""
    packed, twin = compress(tiny("qwen2"), tmp_path, {r".*_proj": kind})
    engine = load(packed, dtype="bfloat16", kv_cache_dtype="int8")
    assert typical_error(engine, oracle(twin)) < (0.25 if kind.startswith("fp8") else 0.06)


@pytest.fixture(scope="module")
def real_layers(tmp_path_factory):
    """SmolLM2 with only its first four layers. The others have the same shapes."""
    folder = tmp_path_factory.mktemp("real")
    AutoModelForCausalLM.from_pretrained(download(SMOL), num_hidden_layers=4).save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int4-zeros", "fp8-blocks", "nvfp4", "mxfp4"])
def test_real_weights(load, real_layers, tmp_path, kind):
    """Its width of 576 leaves the last block of fp8 short."""
    packed, twin = compress(real_layers, tmp_path, {r".*_proj": kind})
    assert_logprobs_match(load(packed), oracle(twin), 2e-3, lengths=(1, 19))


@pytest.mark.parametrize(
    ("shape", "formats"), [("llama-3.1-8b-int4", {"int4", "float"}), ("qwen3.5-35b-a3b-fp8", {"fp8", "float"})]
)
def test_random_weights_have_the_formats_of_their_config(load, tmp_path, prepared, shape, formats):
    small = {"num_hidden_layers": 2, "full_attention_interval": 2, "hidden_size": 128, "vocab_size": 300}
    folder = write_shape(shape, tmp_path, **small, intermediate_size=256, num_experts=8, linear_num_value_heads=16)
    engine = load(folder, load_format="dummy", dtype="bfloat16", max_model_len=256)
    assert len(generate(engine, [[5, 6, 7]], max_tokens=3)[0]) == 3
    assert formats_of(prepared) == formats
    assert {weight.outputs for weight in prepared if weight.format == "float"} <= {300, 32}  # the head, and the gates
    assert all(0.5 < weight.dequantize().float().std() * weight.inputs**0.5 < 2 for weight in prepared)


PEAK_WHILE_LOADING = """
import sys
import paged_inference_engine.model.loader, paged_inference_engine.ops.cpu
from paged_common.sources.model_files import fetch_model
from paged_inference_engine import Engine, EngineConfig

def status(key):
    return 1024 * next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(key))

before = status("VmRSS")
Engine.load(sys.argv[1], EngineConfig(device="cpu", num_blocks=1, max_model_len=16, warmup=False))
print(status("VmHWM") - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["int4-zeros", "fp8-blocks", "nvfp4"])
def test_loading_takes_little_more_memory_than_the_file(tmp_path, kind):
    """Decoded weights would take two to four times as much, and so would a file that stayed mapped beside its copy."""
    layers, widths = 64, {"hidden_size": 768, "intermediate_size": 2048}
    plain = tiny_checkpoint(tmp_path / "plain", num_hidden_layers=1, **widths)
    packed, _ = compress(plain, tmp_path, {r".*_proj": kind})
    file, config = packed / "model.safetensors", packed / "config.json"
    tensors = load_file(file).items()
    save_file({name.replace(".0.", f".{n}."): each.clone() for name, each in tensors for n in range(layers)}, file)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": layers}))
    peak = int(subprocess.check_output([sys.executable, "-c", PEAK_WHILE_LOADING, packed]))
    assert peak < 1.5 * file.stat().st_size


def scheme(**weights):
    groups = {"group_0": {"weights": {"num_bits": 4, "group_size": 128} | weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (GPTQ | {"desc_act": True}, "has desc_act with groups"),
        (GPTQ | {"bits": 8}, "has bits 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "has checkpoint_format 'marlin'"),
        (GPTQ | {"format": "marlin"}, "has format 'marlin'"),
        (GPTQ | {"dynamic": {"-:*visual": {}}}, r"has the pattern '\*visual"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "other settings for some modules"),
        ({"quant_method": "awq", "version": "gemv"}, "has version 'gemv'"),
        ({"quant_method": "awq", "format": "gemv"}, "has format 'gemv'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "has the layout of llm-awq"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, "has packing_format 'auto_round:llm_comp"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 8}}}, r"has extra_config\.lm_head\.bits 8"),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}, "quant_method 'quark'"),
        ({"load_in_4bit": True}, "names no quant_method"),
        ({"quant_method": "fp8", "weight_block_size": [0, 0]}, "has a bad weight_block_size"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "has fmt 'e5m2'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "has quant_algo 'NVFP4_AWQ'"),
        (scheme(num_bits=8), "has int8 weights in groups of 128"),
        (scheme(actorder="group"), "actorder 'group'"),
        (scheme() | {"format": "marlin-24"}, "has format 'marlin-24'"),
        (scheme() | {"ignore": ["re:*visual"]}, r"has the pattern '\*visual"),
        (scheme() | {"format": "naive-quantized"}, "not packed"),
        (scheme() | {"transform_config": {"config_groups": {"u": {}}}}, "has a transform_config"),
        (scheme() | {"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}}, "rotates act"),
        (scheme() | {"transform_config": {"config_groups": {"u": FOLDED | {"requires_grad": True}}}}, "requires_grad"),
        (scheme() | {"transform_config": {"config_groups": {"u": FOLDED, "v": ON_KEYS}}}, "rotates act"),
        (scheme() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_a_variant_is_refused_by_name_before_the_download(edited, config, message):
    folder = edited(quantization_config=config)
    (folder / "model.safetensors").unlink()
    with pytest.raises(SetupError, match=message):
        Engine.check(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("g_idx", lambda groups: groups.flip(0), "reorders the groups"),
        ("bias", lambda zeros: zeros + 1, r"holds .*up_proj\.bias"),
        ("scales", lambda scales: scales[:2].clone(), "does not explain"),
        ("scales", lambda scales: scales.flatten(), r"only \[groups, outputs\]"),
        ("qzeros", lambda zeros: zeros + 1, "is not symmetric"),
        ("qweight", lambda words: words.float(), "is of type torch.float32"),
    ],
)
def test_tensors_that_belie_the_config_are_refused(load, tiny, tmp_path, name, change, message):
    packed, _ = compress(tiny(), tmp_path, {r".*_proj": "int4"})
    rewrite(packed, GPTQ, as_gptq)
    tensors, key = load_file(packed / "model.safetensors"), f"model.layers.1.mlp.up_proj.{name}"
    save_file(tensors | {key: change(tensors[key])}, packed / "model.safetensors")
    with pytest.raises(SetupError, match=message):
        load(packed)


@pytest.mark.parametrize(("kind", "ending"), [("int4-zeros", "zero_point"), ("nvfp4", "global_scale")])
def test_a_tensor_whose_absence_would_mean_another_format_is_missed(load, tiny, tmp_path, kind, ending):
    packed, _ = compress(tiny(), tmp_path, {r".*_proj": kind})
    tensors, key = load_file(packed / "model.safetensors"), f"model.layers.1.mlp.up_proj.weight_{ending}"
    del tensors[key]
    save_file(tensors, packed / "model.safetensors")
    with pytest.raises(SetupError, match=rf"lacks the weight .*up_proj\.weight_{ending}"):
        load(packed)


def test_a_quantised_embedding_is_refused(load, tiny, tmp_path):
    packed, _ = compress(tiny(), tmp_path, {r".*embed_tokens": "fp8-channel"})
    assert json.loads((packed / "config.json").read_text())["quantization_config"]["config_groups"]
    with pytest.raises(SetupError, match=r"embed_tokens\.weight is quantised"):
        load(packed)
