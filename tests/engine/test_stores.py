"""Models whose parts are arranged as in no family that is served, against Transformers."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from paged_inference_engine import Engine, EngineConfig, SetupError
from paged_inference_engine.families import read_spec
from paged_inference_engine.spec.model import AttentionSpec
from tests.checkpoints import tiny_checkpoint
from tests.engine.driving import (
    assert_logprobs_match,
    assert_update_matches,
    generate,
    oracle,
    prompt,
    run,
    typical_error,
)

WINDOW = 20


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_one_part_in_each_layer_equals_the_paired_model(load, load_with, tiny, family):
    folder, prompts = tiny(family), [prompt(40), prompt(7, 1)]
    apart = load_with(folder, [(part,) for part in read_spec(folder).parts])
    assert generate(apart, prompts) == generate(load(folder), prompts)
    assert_logprobs_match(apart, oracle(folder))


def test_a_model_without_attention_runs_and_caches(load_with, tmp_path):
    """Transformers needs an attention layer, so the last one is there, adds nothing, and is left out of ours."""
    kinds = ["linear_attention"] * 2 + ["full_attention"]
    folder = tiny_checkpoint(tmp_path, "qwen3_5_text", layer_types=kinds, attention_bias=False)
    model = oracle(folder)
    model.model.layers[2].self_attn.o_proj.weight.zero_()
    spec = read_spec(folder)
    layers = [tuple(part for part in layer if not isinstance(part, AttentionSpec)) for layer in spec.layers]
    ignored = [r"layers\.2\.(self_attn|input_layernorm)"]
    engine = load_with(folder, layers, ignored=ignored, num_blocks=6, speculative_tokens=2)
    assert [store.keeps for store in engine.info.limits.geometry.stores] == ["state"]
    assert engine.info.limits.context == engine.info.limits.max_model_len
    assert_logprobs_match(engine, model)
    updates = run(engine, [prompt(150)] * 2, logprobs=20)
    for update in updates:
        assert_update_matches(prompt(150), update, model)
    assert [update.cached for update in updates] == [0, 128]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    kinds = ["linear_attention", "full_attention"] * 2
    return tiny_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text", num_hidden_layers=4, layer_types=kinds)


def with_windows(folder, windowed):
    """Returns our layers and Transformers' model, in both of which the layers with these indexes have a window."""

    def mask_window(_, args, kwargs):
        positions = torch.arange(kwargs["hidden_states"].shape[1])
        distance = positions[:, None] - positions
        mask = torch.where((distance >= 0) & (distance < WINDOW), 0.0, -torch.inf)
        return args, kwargs | {"attention_mask": mask[None, None]}

    layers, model = list(read_spec(folder).layers), oracle(folder)
    for index in windowed:
        attention, mlp = layers[index]
        layers[index] = replace(attention, window=WINDOW), mlp
        model.model.layers[index].self_attn.register_forward_pre_hook(mask_window, with_kwargs=True)
    return layers, model


@pytest.mark.parametrize(("windowed", "blocks"), [([1], 18), ([1, 3], 16)])
def test_windows_and_states_together(load_with, hybrid, windowed, blocks):
    """The pool is small, so pages pass between the stores."""
    layers, model = with_windows(hybrid, windowed)
    engine = load_with(hybrid, layers, num_blocks=blocks, max_num_batched_tokens=40, speculative_tokens=2)
    assert {"window", "state"} <= {store.keeps for store in engine.info.limits.geometry.stores}
    prompts = [prompt(90), prompt(90), prompt(30, 1), prompt(3, 2)]
    updates = run(engine, prompts, logprobs=20, max_tokens=40)
    for tokens, update in zip(prompts, updates, strict=True):
        assert_update_matches(tokens, update, model)
    assert updates[1].cached == 80


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_a_window_never_reads_what_a_state_left_in_its_pages(load_with, hybrid, half, kv_cache_dtype):
    """A state's bits are often NaN in 16 bits."""
    layers, model = with_windows(hybrid, [1])
    engine = load_with(hybrid, layers, dtype=half, kv_cache_dtype=kv_cache_dtype, num_blocks=24)
    assert typical_error(engine, model, streams=6) < (0.1 if half == "bfloat16" else 0.04)


def test_steps_that_start_at_once_and_deferred_ones_mix_in_any_order(load_with, hybrid, device, monkeypatch):
    """A GPU defers only a few steps, and a CPU all of them. Here a coin decides, and a CPU has a stand-in event."""
    layers, model = with_windows(hybrid, [1])
    engine = load_with(hybrid, layers, num_blocks=18, max_num_batched_tokens=20, speculative_tokens=2)
    coin = random.Random(0)
    monkeypatch.setattr(engine._runner, "_would_hold_back", lambda *_: coin.random() < 0.5)
    if device == "cpu":
        monkeypatch.setattr(engine._runner, "_done", SimpleNamespace(record=tuple, synchronize=tuple))
    prompts = [prompt(70), prompt(70), prompt(30, 1), prompt(3, 2)]
    for tokens, update in zip(prompts, run(engine, prompts, logprobs=20, max_tokens=30), strict=True):
        assert len(update.tokens) == 30
        assert_update_matches(tokens, update, model)


def test_the_pool_keeps_to_a_cap_in_bytes(load, tiny):
    """A position of this model takes 512 bytes."""
    limits = load(tiny(), num_blocks=None, kv_cache_memory_bytes=100_000).info.limits
    assert limits.pool_tokens == 100_000 // (16 * 512) * 16
    with pytest.raises(SetupError, match="--kv-cache-memory-bytes must be at least 8192"):
        Engine.check(tiny(), EngineConfig(dtype="float32", block_size=16, kv_cache_memory_bytes=8191))
