"""Tensor parallelism with real processes. On one GPU, two ranks share it over gloo, and NCCL runs only one rank."""

import subprocess
import sys
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch

from paged_inference_engine import Engine, EngineConfig, SetupError
from paged_inference_engine.families import read_spec
from paged_inference_engine.machine.group import Group
from paged_inference_engine.machine.settle import settle
from paged_inference_engine.model.loader import Setup
from paged_inference_engine.run.runner import Runner
from tests.checkpoints import LATENT_EXPERTS, tiny_checkpoint
from tests.engine.driving import (
    assert_failed,
    assert_logprobs_match,
    expected_logprobs,
    generate,
    oracle,
    overflowing,
    prompt,
    run,
    values,
)
from tests.engine.test_adapters import adapt, run_each
from tests.quantizing import compress

SETTINGS = {"dtype": "float32", "num_blocks": 12, "block_size": 16, "speculative_tokens": 3}


def on_one_device(folder, device, ranks, backend, adapters=None, **settings):
    spec = read_spec(folder)
    config = settle(EngineConfig(device=device, **SETTINGS | settings), spec)
    config = config.model_copy(update={"tensor_parallel_size": ranks})
    groups = [Group(torch.device(device, 0), rank, ranks, backend) for rank in range(ranks)]
    return closing(Engine(Runner(Setup(folder, adapters or {}, spec, config), groups)))


@pytest.mark.parametrize(
    ("family", "ranks", "backend"),
    [
        ("qwen2", 2, "gloo"),
        pytest.param("gpt2", 2, "gloo", marks=pytest.mark.slow),
        pytest.param("phi3", 2, "gloo", marks=pytest.mark.slow),  # one matrix with pieces of unequal size
        pytest.param("qwen3_moe", 2, "gloo", marks=pytest.mark.slow),  # a tensor for each expert
        pytest.param("granitemoe", 2, "gloo", marks=pytest.mark.slow),  # one for all
        pytest.param("qwen3_5_moe", 2, "gloo", marks=pytest.mark.slow),  # states, and their snapshots
        pytest.param("gpt_oss", 2, "gloo", marks=pytest.mark.slow),  # sinks, biases and windows
        pytest.param("gemma4_text", 2, "gloo", marks=pytest.mark.slow),  # norms of summed outputs
        pytest.param("gemma4", 2, "gloo", marks=pytest.mark.slow),
        pytest.param("qwen3_next", 2, "gloo", marks=pytest.mark.slow),  # delta nets that are stored by key head
        pytest.param("laguna", 2, "gloo", marks=pytest.mark.slow),  # sigmoid routing, and a gate for each head
        pytest.param("granitemoehybrid", 2, "gloo", marks=pytest.mark.slow),  # Mamba-2, and a fused shared expert
        ("qwen3_moe", 1, "nccl"),  # Its sums change nothing, but graphs must still capture them.
    ],
)
def test_ranks_equal_one_process(load, tiny, device, family, ranks, backend):
    if (backend, device) == ("nccl", "cpu"):
        pytest.skip("needs a GPU: make test-gpu")
    threads = torch.get_num_threads()
    with on_one_device(tiny(family), device, ranks, backend) as engine:
        with pytest.raises(SetupError, match="close the other engine"):
            on_one_device(tiny(family), device, ranks, backend)
        assert_equals_one_process(engine, load(tiny(family)), oracle(tiny(family)))
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("qwen2", {"num_attention_heads": 8, "hidden_size": 128}),  # K and V have biases.
        ("gemma4_text", {}),  # Only the layers without a window need copies.
        ("mimo_v2_flash", {"layer_types": ["sliding_attention", "full_attention"]}),  # Its values are padded.
        ("minimax_m2", {"num_attention_heads": 8}),  # Its norm of K spans the heads, and must count each once.
        ("nemotron_h", LATENT_EXPERTS | {"num_attention_heads": 8, "n_groups": 4, "ssm_state_size": 16}),
    ],
)
@pytest.mark.slow
def test_four_ranks_equal_one_process_with_copies_of_two_kv_heads(load, tmp_path, device, family, sizes):
    folder = tiny_checkpoint(tmp_path, family, **sizes)
    assert read_spec(folder).attentions[-1].kv_heads == 2
    with on_one_device(folder, device, 4, "gloo") as engine:
        assert_equals_one_process(engine, load(folder), oracle(folder))


@pytest.mark.slow
def test_four_ranks_equal_one_process_with_copies_of_the_latent(load, tiny, device):
    folder = tiny("deepseek_v3")
    with on_one_device(folder, device, 4, "gloo") as engine:
        assert_equals_one_process(engine, load(folder), oracle(folder))


@pytest.mark.slow
def test_four_ranks_equal_one_process_with_whole_quantised_experts(load, tiny, tmp_path, device):
    """An expert is one group wide. The shared one is sliced, and the router chooses among groups of three."""
    packed, twin = compress(tiny("deepseek_v3"), tmp_path, {r".*experts.*_proj": "int4-zeros"})
    assert settle(EngineConfig(device="cpu", tensor_parallel_size=4), read_spec(packed)).enable_expert_parallel
    with on_one_device(packed, device, 4, "gloo", enable_expert_parallel=True) as engine:
        assert_equals_one_process(engine, load(packed), oracle(twin))


@pytest.mark.slow
def test_four_ranks_split_a_quantised_head_for_more_rows_than_have_logits_at_once(load, tmp_path, device):
    """The last rank has 6 tokens and padding. A step scores 299 rows, and later ones sample 320."""
    sizes = {"vocab_size": 390, "num_attention_heads": 8, "hidden_size": 128, "tie_word_embeddings": False}
    plain = tiny_checkpoint(tmp_path / "plain", "llama", **sizes)
    packed, twin = compress(plain, tmp_path, {"lm_head": "int4-zeros"})
    settings = {"num_blocks": 256, "max_num_batched_tokens": 512, "speculative_tokens": 4}
    prompts = [[389 - 6 * index] * 9 for index in range(64)]
    sampling = {"temperature": 1.0, "seed": 1, "max_tokens": 8, "logit_bias": {389: 2.0}}
    with on_one_device(packed, device, 4, "gloo", **settings) as engine:
        assert len(engine._runner._rank.model.embedding) == 128
        assert_logprobs_match(engine, oracle(twin), lengths=(300,))
        replies = generate(engine, prompts, **sampling)
        assert engine.stats().drafted_tokens >= 256
    assert replies == generate(load(packed, **settings), prompts, **sampling)
    assert any(389 in reply for reply in replies)


@pytest.mark.slow
def test_whole_experts_from_a_stack_bring_their_own_biases(tiny, device):
    with on_one_device(tiny("gpt_oss"), device, 2, "gloo", enable_expert_parallel=True) as engine:
        assert_logprobs_match(engine, oracle(tiny("gpt_oss")))


@pytest.mark.slow
def test_copies_of_kv_heads_work_with_int8_kv_an_adapter_quantised_weights_and_a_window(tmp_path, device):
    plain = tiny_checkpoint(tmp_path / "plain", "laguna", num_attention_heads_per_layer=[4, 12])
    packed, twin = compress(plain, tmp_path, {r".*self_attn\.[qkv]_proj": "int4-zeros"})
    targets = ["q_proj", "k_proj", "v_proj", "g_proj"]
    models = {None: oracle(twin), "tuned": adapt(oracle(twin), tmp_path / "tuned", r=4, target_modules=targets)}
    adapters = {"tuned": tmp_path / "tuned"}
    tokens = prompt(60)
    with on_one_device(packed, device, 4, "gloo", adapters, kv_cache_dtype="int8", num_blocks=64) as engine:
        updates = run_each(engine, list(models), tokens)
    for name, update in updates.items():
        expected = expected_logprobs(tokens, update, models[name])[range(len(update.tokens)), update.tokens]
        assert (values(update) - expected).abs().median() < 0.1  # The two models differ by up to 2.


def assert_equals_one_process(engine, alone, model):
    """Many short prompts all start at once, and then outgrow the pool, whichever stores the model has."""
    prompts = [[7] * 30, prompt(5) * 9, prompt(60), *(prompt(3, seed) for seed in range(4))]
    sampling = {"max_tokens": 50, "temperature": 0.2, "seed": 1}
    assert_logprobs_match(engine, model)
    assert generate(engine, prompts, **sampling) == generate(alone, prompts, **sampling)
    assert engine.stats().drafted_tokens > 0
    assert engine.stats().preemptions > 0


def test_nccl_sums_across_two_gpus(gpu_only, load, tiny):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    folder = tiny("qwen3_moe")
    with closing(load(folder, tensor_parallel_size=2, **SETTINGS)) as engine:
        assert_equals_one_process(engine, load(folder), oracle(folder))


def test_a_group_waits_for_a_slow_rank_and_is_left_without_a_collective_call(tiny, device, monkeypatch):
    """Torch's store gives up after five minutes, and NCCL's orderly shutdown waits for ranks that have been killed."""
    monkeypatch.setattr(torch.distributed.ProcessGroup, "shutdown", lambda _: pytest.fail("it would hang"))
    with on_one_device(tiny(), device, 1, "nccl" if device == "cuda" else "gloo"):
        assert torch.distributed.distributed_c10d._get_default_store().timeout >= timedelta(hours=1)
        assert torch.distributed.group.WORLD.bound_device_id == (torch.device("cuda", 0) if device == "cuda" else None)
    assert not torch.distributed.is_initialized()


def test_graphs_are_destroyed_before_the_group_whose_collectives_they_hold(gpu_only, tiny, monkeypatch):
    """The other way round, NCCL waits for ever."""
    graphs_left, leave = [], Group.leave
    with on_one_device(tiny(), "cuda", 1, "nccl") as engine:
        generate(engine, [prompt(9)])
        captured = engine._runner._rank.graphs._captured
        assert captured
        monkeypatch.setattr(Group, "leave", lambda group: (graphs_left.append(len(captured)), leave(group)))
    assert graphs_left == [0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_ranks_sum_int8_products_whose_rows_are_padded(tiny, dtype):
    with on_one_device(tiny("gpt2"), "cpu", 2, "gloo", quantization="int8", dtype=dtype) as engine:
        assert_logprobs_match(engine, oracle(tiny("gpt2")), 0.2)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a folder in shared memory")
def test_ranks_need_no_temp_folder_and_report_an_overflow_in_a_followers_head(edited, tmp_path, monkeypatch):
    folder = overflowing(edited(), token=9, layer=1, matrix="v")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    with on_one_device(folder, "cpu", 2, "gloo") as engine:
        sound, spoilt = run(engine, [[5, 6, 7], [5, 9, 7]], may_fail=True, max_tokens=1)
    assert sound.finish == "length"
    assert_failed(spoilt, [])


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.slow
def test_the_death_of_any_rank_ends_all(tiny, victim):
    program = (
        "import sys; from paged_inference_engine import *;"
        "engine = Engine.load(sys.argv[1], EngineConfig(device='cpu', tensor_parallel_size=2));"
        "print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program, tiny()], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as leader:
        assert leader.stdout.readline() == b"\n"
        ranks = [psutil.Process(leader.pid), *psutil.Process(leader.pid).children()]
        assert len(ranks) == 2
        folder = Path(ranks[1].cmdline()[-1]).parent
        assert folder.exists()
        ranks[victim].kill()
        assert leader.wait(30) != 0
        assert leader.communicate(timeout=30)[0] == b""  # both ranks hold this pipe open while they live
    assert not folder.exists()
