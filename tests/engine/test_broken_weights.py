"""Weights that must stop start-up, beside good files that look a little like them."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from paged_inference_engine import SetupError
from tests.engine.driving import generate, oracle
from tests.quantizing import compress
from tests.retrievers import lora

UP = "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


def change(path, name, function):
    tensors = load_file(path)
    function(tensors[name])
    save_file(tensors, path)


def zero_the_end(path, share):
    data = path.read_bytes()
    kept = int(len(data) * (1 - share))
    path.write_bytes(data[:kept].ljust(len(data), b"\0"))


def shard_last(folder, *names):
    """Moves these tensors to a shard of their own, and returns its path."""
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    save_file({name: tensors.pop(name) for name in names}, folder / "b.safetensors")
    save_file(tensors, folder / "a.safetensors")
    weight_map = dict.fromkeys(tensors, "a.safetensors") | dict.fromkeys(names, "b.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder / "b.safetensors"


@pytest.mark.parametrize(
    ("name", "value"), [(UP, math.nan), ("model.norm.weight", math.inf), ("model.embed_tokens.weight", -math.inf)]
)
def test_one_value_that_is_not_finite_is_refused(load, edited, name, value):
    folder = edited()
    change(folder / "model.safetensors", name, lambda tensor: tensor.view(-1)[-7].fill_(value))
    with pytest.raises(SetupError, match=f"{name} in .* has values that are not finite"):
        load(folder)


@pytest.mark.parametrize(
    ("kind", "ending", "dtype", "value"),
    [
        ("fp8-channel", "", torch.uint8, 0x7F),
        ("fp8-channel", "", torch.uint8, 0xFF),
        ("fp8-channel", "_scale", torch.float32, math.nan),
        ("nvfp4", "_scale", torch.uint8, 0x7F),
        ("nvfp4", "_global_scale", torch.float32, 0),
        ("mxfp4", "_scale", torch.uint8, 255),
    ],
)
def test_a_code_or_a_scale_that_is_not_finite_is_refused(load, tiny, tmp_path, kind, ending, dtype, value):
    packed, _ = compress(tiny(), tmp_path, {r".*up_proj": kind})
    change(packed / "model.safetensors", UP + ending, lambda tensor: tensor.view(dtype).view(-1)[-1].fill_(value))
    with pytest.raises(SetupError, match=r"layers\.1\.mlp\.up_proj\.weight.* not finite"):
        load(packed)


def test_a_weight_that_overflows_float16_is_refused_only_in_float16(load, edited):
    folder = edited()
    change(folder / "model.safetensors", UP, lambda tensor: tensor[0, 0].fill_(1e5))
    load(folder, dtype="bfloat16")
    with pytest.raises(SetupError, match=r"up_proj\.weight has values that overflow float16: use --dtype bfloat16"):
        load(folder, dtype="float16")


def test_a_nan_in_a_tensor_that_is_not_used_is_harmless(load, tiny, edited):
    path = edited() / "model.safetensors"
    save_file(load_file(path) | {"v_head.summary.weight": torch.full((64, 64), math.nan)}, path)
    assert generate(load(path.parent), [[5]]) == generate(load(tiny()), [[5]])


@pytest.mark.parametrize("share", [0.5, 0.01])  # The second lies within the last matrix.
def test_a_file_that_ends_in_zeros_is_refused(load, edited, share):
    folder = edited()
    zero_the_end(folder / "model.safetensors", share)
    with pytest.raises(SetupError, match=r"model\.safetensors holds only zeros from model\.layers\..* download"):
        load(folder)


def test_a_shard_of_one_matrix_may_end_in_padding_but_not_in_half_its_rows(load, edited):
    path = shard_last(edited(), "lm_head.weight")
    change(path, "lm_head.weight", lambda tensor: tensor[-44:].zero_())
    load(path.parent)
    change(path, "lm_head.weight", lambda tensor: tensor[150:].zero_())
    with pytest.raises(SetupError, match=r"b\.safetensors holds only zeros from lm_head\.weight"):
        load(path.parent)


def test_a_file_may_end_in_a_zero_projection_zero_norms_and_unused_zeros(load, edited):
    zeros = ["model.layers.1.self_attn.o_proj.weight", "model.norm.weight"]
    path = shard_last(edited(), UP, *zeros)
    for name in zeros:
        change(path, name, torch.Tensor.zero_)
    save_file(load_file(path) | {"v_head.summary.weight": torch.zeros(64, 64)}, path)
    assert path.read_bytes().endswith(bytes(4 * 96 * 96))
    load(path.parent)


def test_a_shard_may_end_in_a_pruned_expert_but_not_in_zeros_that_start_inside_one(load, edited):
    folder = edited("qwen3_moe")
    names = sorted(name for name in load_file(folder / "model.safetensors") if ".layers.1.mlp.experts." in name)
    path = shard_last(folder, *names)
    for name in names[-3:]:
        change(path, name, torch.Tensor.zero_)
    load(folder)
    change(path, names[-4], lambda tensor: tensor.view(-1)[-500:].zero_())
    with pytest.raises(SetupError, match=r"b\.safetensors holds only zeros from .*experts"):
        load(folder)


@pytest.mark.slow
def test_the_first_rank_also_checks_the_files_of_other_ranks_whole_experts(load, edited):
    folder = edited("qwen3_moe")
    last_expert = [f"model.layers.1.mlp.experts.9.{name}_proj.weight" for name in ("down", "gate", "up")]
    zero_the_end(shard_last(folder, *last_expert), 0.5)
    with pytest.raises(SetupError, match="holds only zeros"):
        load(folder, device="cpu", tensor_parallel_size=2, enable_expert_parallel=True)


def test_a_part_that_a_parallel_download_left_out_is_refused_but_rows_of_zeros_are_not(load, edited):
    path = edited("qwen2", vocab_size=40_000) / "model.safetensors"
    embedding = torch.randn(40_000, 96)
    embedding[5_000:30_000] = 0  # Tokens that are reserved may lie anywhere in a vocabulary.
    save_file(load_file(path) | {"model.embed_tokens.weight": embedding}, path)
    load(path.parent)
    embedding.normal_().view(-1)[500_000 : 500_000 + 2**21] = 0
    save_file(load_file(path) | {"model.embed_tokens.weight": embedding}, path)
    with pytest.raises(SetupError, match=r"a long run of zeros that starts inside model\.embed_tokens"):
        load(path.parent)


def test_a_fresh_adapter_is_served_and_a_zeroed_one_is_not(load, tiny, tmp_path):
    lora(tmp_path, tiny(), seed=0, r=32, init_lora_weights=True)
    load(tiny(), {"fresh": tmp_path})
    zero_the_end(tmp_path / "adapter_model.safetensors", 0.5)
    with pytest.raises(SetupError, match=r"adapter_model\.safetensors holds only zeros"):
        load(tiny(), {"broken": tmp_path})


def test_a_stale_index_is_refused_unless_it_names_the_same_weights(load, tiny, tmp_path):
    oracle(tiny()).save_pretrained(tmp_path, max_shard_size="400KB")
    shutil.copy(tiny() / "model.safetensors", tmp_path)
    load(tmp_path)
    change(tmp_path / "model.safetensors", UP, lambda tensor: tensor[-1, -1].add_(1))
    with pytest.raises(SetupError, match=f"both model.safetensors and a {INDEX}"):
        load(tmp_path)
