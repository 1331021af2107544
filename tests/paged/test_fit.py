"""`paged fit` as a user calls it, and against what a start works out on a pretended card."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from paged.bench.shapes import SHAPES, write_shape
from paged.fit.cards import GPUS, gpus_named
from paged.fit.cli import fit
from paged_inference_engine import EngineConfig, SetupError
from paged_inference_engine.families import read_spec
from paged_inference_engine.machine import gpu as machine
from paged_inference_engine.machine.settle import settle
from paged_inference_engine.run.budget import count_pages, paging_of
from paged_inference_engine.start import choose
from tests.common.stores import mock_hub, mock_s3

GIB = 2**30
LLAMA_PARAMETERS = 8_030_261_248  # of Llama-3.1-8B, as Transformers counts them
LLAMA_KV_BYTES = 32 * 2 * 8 * 128 * 2  # for each token: layers, K and V, heads, channels, and two bytes each


@pytest.fixture
def shape(tmp_path):
    return lambda name, **changes: write_shape(name, tmp_path / name, **changes)


@pytest.fixture
def llama(shape):
    return shape("llama-3.1-8b")


@pytest.fixture
def printed(capsys):
    def run(*arguments):
        fit(*map(str, arguments))
        return capsys.readouterr().out

    return run


@pytest.fixture
def rows(printed):
    return lambda *arguments: json.loads(printed(*arguments, "--json"))["forecasts"]


@pytest.fixture
def on_h100(rows):
    def one_row(*arguments):
        [row] = rows(*arguments, "--gpu", "H100", "--tp", 1)
        return row

    return one_row


def test_the_figures_of_a_known_model(on_h100, llama):
    row = on_h100(llama)
    rope_table = 131072 * 128 * 4
    assert row["weight_bytes"] == 2 * LLAMA_PARAMETERS + rope_table
    assert row["page_bytes"] == 64 * LLAMA_KV_BYTES
    assert row["pool_tokens"] == 64 * row["pages"]
    assert row["context"] == 131072
    assert row["streams"] == row["pool_tokens"] // 4096

    read_in_a_step = 2 * (LLAMA_PARAMETERS - 128256 * 4096)  # The embedding is only looked up.
    stream_bytes = 4096 * LLAMA_KV_BYTES
    assert row["one_stream_limit"] == pytest.approx(3.35e12 / (read_in_a_step + stream_bytes), rel=0.005)
    steps_a_second = 3.35e12 / (read_in_a_step + row["streams"] * stream_bytes)
    assert row["all_streams_limit"] == pytest.approx(row["streams"] * steps_a_second, rel=0.005)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama-3.1-8b", {}),
        ("llama-3.1-8b", {"quantization": "fp8", "kv_cache_dtype": "int8", "gpu_memory_utilization": 0.5}),
        ("llama-3.1-8b", {"kv_cache_memory_bytes": 8 * GIB, "block_size": 16}),
        ("llama-3.1-8b", {"num_blocks": 1000}),
        ("qwen3.5-35b-a3b-fp8", {"max_model_len": 32768, "speculative_tokens": 3}),
        ("gemma-4-26b-a4b", {"max_num_seqs": 512, "max_num_batched_tokens": 2048}),
    ],
)
def test_the_pool_is_the_one_that_a_start_sizes(on_h100, shape, monkeypatch, name, settings):
    folder = shape(name)
    row = on_h100(folder, *(f"--{setting}={value}" for setting, value in settings.items()), "--no-standby")

    total = row["memory_bytes"]
    free = total - row["weight_bytes"] - GIB // 2  # CUDA's context takes about that.
    monkeypatch.setattr(machine, "_check_build_tools", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(total_memory=total))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, total))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: row["weight_bytes"])
    spec = read_spec(folder)
    config = settle(EngineConfig(**settings), spec)
    assert row["pages"] == count_pages(spec, config, paging_of(spec, config).geometry, torch.device("cuda"))


def test_settings_come_from_variables_and_config_files_as_for_serve(on_h100, llama, tmp_path, monkeypatch):
    by_flags = on_h100(llama, "--kv-cache-dtype", "int8", "--max-model-len", 8192)
    assert by_flags["context"] == 8192
    assert by_flags["pool_tokens"] > 1.9 * on_h100(llama)["pool_tokens"]
    (tmp_path / "serve.yaml").write_text(f"model: {llama}\nport: 9000\nmax-model-len: 8192\n")
    monkeypatch.setenv("PAGED_KV_CACHE_DTYPE", "int8")
    assert on_h100("--config", tmp_path / "serve.yaml") == by_flags


def test_a_list_of_models_is_never_answered_for_the_default_model(on_h100, llama, shape, tmp_path):
    config = tmp_path / "models.yaml"
    config.write_text(json.dumps({"models": [{"model": str(llama), "quantization": "fp8"}]}))
    assert on_h100("--config", config) == on_h100(llama, "--quantization", "fp8")
    with pytest.raises(SetupError, match="one model at a time"):
        on_h100(llama, shape("qwen3-8b"))


def test_a_standby_takes_its_room_from_the_pool(on_h100, llama):
    without = on_h100(llama, "--no-standby")
    with_one = on_h100(llama, "--standby")
    lost = (without["pages"] - with_one["pages"]) * without["page_bytes"]
    assert without["standby_bytes"] == 0 < with_one["standby_bytes"] < 2 * GIB
    assert abs(lost - with_one["standby_bytes"]) <= without["page_bytes"]


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("llama-3.1-8b", {}, None),
        ("llama-3.1-8b", {"kv_cache_memory_bytes": GIB}, None),
        ("llama-3.1-8b", {"gpu_memory_utilization": 0.4}, "tokens of context, and not"),
        ("qwen3-30b-a3b", {}, "% of the KV cache"),
    ],
)
def test_a_standby_that_nobody_asked_for_is_left_out_where_it_would_cost_much(shape, name, settings, reason):
    (h100,) = gpus_named("H100")
    arguments = read_spec(shape(name)), EngineConfig(**settings), None, h100.card
    choice = choose(*arguments, standby=None)
    assert choice.config.has_standby == (reason is None)
    assert [reason in notice for notice in choice.notices] == ([True] if reason else [])
    assert choose(*arguments, standby=True).config.has_standby


def test_streams_follow_their_length_up_to_the_slots(on_h100, llama):
    long = on_h100(llama, "--stream-len", 65536)
    assert long["streams"] == long["pool_tokens"] // 65536
    assert on_h100(llama, "--stream-len", 100, "--max-num-seqs", 40)["streams"] == 40


def test_each_card_shows_the_ranks_from_the_fewest_that_start_to_those_that_hold_the_context(rows, llama):
    overview = rows(llama)
    assert {row["gpu"] for row in overview} == {gpu.name for gpu in GPUS}
    on_l4 = rows(llama, "--gpu", "l4")
    assert [row["tensor_parallel_size"] for row in on_l4] == [1, 2, 4, 8]
    one, two, four, _ = on_l4
    assert not one["fits"] and one["refusal"].startswith("too little memory")
    assert two["context"] == two["pool_tokens"] < four["context"] == 131072
    assert [row for row in overview if row["gpu"] == "L4"] == [two, four]


def test_only_ranks_that_divide_the_model_are_tried(rows, shape):
    folder = shape("llama-3.2-1b", num_attention_heads=9, num_key_value_heads=3, intermediate_size=1536)
    assert [row["tensor_parallel_size"] for row in rows(folder, "--gpu", "H200")] == [1, 3]


@pytest.mark.parametrize(
    ("flags", "refusal"),
    [
        (["--gpu", "A100-80GB", "--quantization", "fp8"], "needs sm_89 or later, and this GPU is sm_80"),
        (["--gpu", "H100", "--num-blocks", 100_000], "lower --num-blocks"),
        (["--gpu", "H100", "--gpu-memory-utilization", 0.2], "raise --gpu-memory-utilization"),
    ],
)
def test_a_card_that_cannot_start_says_why(rows, printed, llama, flags, refusal):
    [row] = rows(llama, "--tp", 1, *flags)
    assert not row["fits"] and refusal in row["refusal"]
    assert f"with --tp 1: {row['refusal']}" in printed(llama, "--tp", 1, *flags)


@pytest.mark.parametrize("name", ["llama-3.1-8b", "qwen3-embedding-0.6b"])
def test_the_table_has_the_figures_of_the_json_even_in_a_narrow_terminal(on_h100, printed, shape, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "40")
    row = on_h100(shape(name))
    assert (row["one_stream_limit"] is None) == ("embedding" in name)
    sizes = [f"{size / GIB:.1f}" for size in (row["weight_bytes"], row["pages"] * row["page_bytes"])]
    counts = [row[key] for key in ("context", "streams", "one_stream_limit", "all_streams_limit", "prompt_limit")]
    cells = ["H100", "1", "yes", *sizes, *(f"{count:,}" for count in counts if count is not None)]
    assert cells in [line.split() for line in printed(shape(name), "--gpu", "H100").splitlines()]


def test_the_limit_on_speed_follows_a_config_that_names_its_quantised_matrices(on_h100, shape):
    every_matrix = SHAPES["llama-3.1-8b-int4"]["quantization_config"]
    group = every_matrix["config_groups"]["group_0"] | {"targets": ["re:.*self_attn.*_proj", "re:.*mlp.*_proj"]}
    by_name = shape("llama-3.1-8b", quantization_config=every_matrix | {"config_groups": {"group_0": group}})
    assert on_h100(by_name) == on_h100(shape("llama-3.1-8b-int4"))


def test_a_tower_is_left_out_only_if_it_would_take_the_context_asked_for_or_all_of_it(rows, printed, shape):
    folder = shape("qwen3.5-9b", max_position_embeddings=262144)
    config = {"model_type": "qwen3_5", "text_config": json.loads((folder / "config.json").read_text())}
    (folder / "config.json").write_text(json.dumps(config | {"vision_config": {}, "image_token_id": 5}))
    (folder / "preprocessor_config.json").write_text('{"patch_size": 16}')
    for_24_gb = folder, "--tp", 1, "--max-num-batched-tokens", 2048, "--gpu-memory-utilization", 1

    def start(gpu, *flags):
        [row] = rows(*for_24_gb, "--gpu", gpu, *flags)
        return row["context"], row["reads_images"]

    assert start("4090", "--max-model-len", 32768) == (32768, False)  # This is the quick start's line.
    assert start("4090", "--max-model-len", 8192) == (8192, True)
    assert start("5090", "--max-model-len", 32768) == (32768, True)
    context, reads_images = start("L4", "--max-model-len", 100_000)  # With the tower, it would not start at all.
    assert 0 < context < 100_000
    assert not reads_images
    assert "includes the vision tower on: RTX-5090" in printed(*for_24_gb, "--gpu", "5090")


def test_the_flags_that_the_quick_start_gives_for_24_gb_are_enough(rows, shape):
    flags = "--max-model-len", 32768, "--max-num-batched-tokens", 2048, "--gpu-memory-utilization", 1
    assert {row["context"] for row in rows(shape("qwen3.5-9b"), "--tp", 1, *flags)} == {32768}


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("l4", ["L4"]),
        ("a100", ["A100-40GB", "A100-80GB"]),
        ("A100 80gb", ["A100-80GB"]),
        ("4090", ["RTX-4090"]),
        ("NVIDIA GeForce RTX 5090", ["RTX-5090"]),
    ],
)
def test_a_card_may_be_named_loosely(name, found):
    assert [gpu.name for gpu in gpus_named(name)] == found


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu", "T4"], "--gpu cannot be 'T4': choose one of L4, "),
        (["--gpu", "A10"], "--gpu cannot be 'A10'"),
        (["--gpu", "80"], "--gpu cannot be '80'"),
        (["--gpu", ""], "--gpu cannot be ''"),
        (["--tp", 3], "--tp 3 does not divide the model's 32 attention heads"),
        (["--max-model-len", 200_000], "above the model's limit of 131072"),
        (["--stream-len", 0], "--stream-len cannot be 0"),
        (["--stream-len", 9000, "--max-model-len", 8192], "--stream-len 9000 is above the context of 8192"),
        (["--device", "cpu"], "only for GPUs"),
        (["--quantization", "int8"], "a GPU takes fp8"),
        (["--max-modle-len", 5], "did you mean --max-model-len"),
    ],
)
def test_a_line_that_no_card_could_serve_is_an_error(printed, llama, flags, message):
    with pytest.raises(SetupError, match=message):
        printed(llama, *flags)


def test_a_config_file_of_any_name_stands_for_its_model(on_h100, llama, tmp_path):
    saved = tmp_path / "my model.json"
    saved.write_text((llama / "config.json").read_text(), "utf-8-sig")
    assert on_h100(saved) == on_h100(llama / "config.json") == on_h100(llama)


def test_a_config_file_that_is_missing_or_broken_is_named(printed, tmp_path):
    file = tmp_path / "mine.json"
    with pytest.raises(SetupError, match=r"mine\.json"):
        printed(file)
    file.write_text("{broken")
    with pytest.raises(SetupError, match=r"cannot read .*mine\.json"):
        printed(file)


@pytest.mark.parametrize("model", ["some/model", pytest.param("s3://models/llama", marks=pytest.mark.slow)])
def test_the_command_fetches_a_config_and_no_weights(on_h100, llama, tmp_path, model):
    files = {"config.json": (llama / "config.json").read_text(), "model.safetensors": "weights"}
    cache = tmp_path / "cache"
    env = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "HF_"))}
    env |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_EC2_METADATA_DISABLED": "true"}
    env |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    env |= {"HF_HOME": str(cache), "XDG_CACHE_HOME": str(cache)}
    with mock_hub(files) as hub, mock_s3({f"llama/{name}": text for name, text in files.items()}) as s3:
        command = [sys.executable, "-m", "paged", "fit", model, "--gpu", "H100", "--tp", "1", "--json"]
        output = subprocess.check_output(command, env=env | {"HF_ENDPOINT": hub, "AWS_ENDPOINT_URL": s3})
    assert json.loads(output)["forecasts"] == [on_h100(llama)]
    assert list(cache.rglob("config.json")) and not list(cache.rglob("*.safetensors"))
