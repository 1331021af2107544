"""Weights in the forms that people publish."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from paged_inference_engine import Request, Sampling, SetupError
from tests.engine.driving import assert_logprobs_match, generate, oracle
from tests.retrievers import lora


@pytest.mark.parametrize("stored", ["a copy too", "another head", "only the head"])
def test_a_tied_head_may_be_in_the_file(load, edited, stored):
    path = edited("qwen2") / "model.safetensors"
    weights = load_file(path)
    assert "lm_head.weight" not in weights
    embedding = (weights.pop if stored == "only the head" else weights.get)("model.embed_tokens.weight")
    save_file(
        weights | {"lm_head.weight": embedding.roll(int(stored == "another head"), 0).clone()}, path, {"format": "pt"}
    )
    assert_logprobs_match(load(path.parent), oracle(path.parent))


def test_only_the_shards_in_the_index_are_read(load, tiny, tmp_path):
    model = oracle(tiny())
    model.save_pretrained(tmp_path, max_shard_size="400KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    (tmp_path / "consolidated.safetensors").write_text("not weights")
    assert_logprobs_match(load(tmp_path), model)


def test_missing_or_misshapen_weights_are_named(load, edited):
    with pytest.raises(SetupError, match=r"gate_proj\.weight has shape"):
        load(edited(intermediate_size=64))
    path = edited() / "model.safetensors"
    save_file({name: weight for name, weight in load_file(path).items() if "lm_head" not in name}, path)
    with pytest.raises(SetupError, match=r"lacks the weight lm_head\.weight"):
        load(path.parent)
    path.unlink()
    with pytest.raises(SetupError, match="must be safetensors"):
        load(path.parent)


def with_tensors(folder, *names):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {name: torch.zeros(3) for name in names}, path)
    return folder


def test_a_tensor_that_nothing_reads_stops_start_up(load, edited):
    folder = with_tensors(edited("qwen2", architectures=...), "score.weight", "score.bias")
    with pytest.raises(SetupError, match=r"holds score\.bias and 1 more tensors, which the model in config.json"):
        load(folder)
    with pytest.raises(SetupError, match=r"holds model\.layers\.1\."):
        load(edited(num_hidden_layers=1))


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("llama", ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.rotary_emb.inv_freq"]),
        ("gpt2", ["transformer.h.0.attn.bias", "transformer.h.1.attn.masked_bias"]),
        ("llama", ["v_head.summary.weight", "v_head.summary.bias", "model.layers.0.self_attn.k_scale"]),
        ("gpt2", ["multiple_choice_head.summary.weight"]),
    ],
)
def test_what_tools_and_older_versions_of_transformers_leave_is_ignored(load, tiny, edited, family, names):
    assert generate(load(with_tensors(edited(family), *names)), [[5]]) == generate(load(tiny(family)), [[5]])


def adapted_reply(load, model, adapter):
    engine = load(model, {"tuned": adapter})
    engine.add(Request("r", [5, 6], Sampling(max_tokens=4, temperature=0, logprobs=0), adapter="tuned"))
    return engine.run_until_done()["r"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["llama", "qwen2"])  # The second has a tied head.
def test_an_adapter_may_hold_the_models_own_embeddings_but_no_others(load, tiny, tmp_path, family):
    from peft import PeftModel

    lora(tmp_path / "bare", tiny(family), seed=1)
    adapted = PeftModel.from_pretrained(oracle(tiny(family)), tmp_path / "bare")
    adapted.save_pretrained(tmp_path / "full", save_embedding_layers=True)
    assert adapted_reply(load, tiny(family), tmp_path / "full") == adapted_reply(load, tiny(family), tmp_path / "bare")
    path = tmp_path / "full/adapter_model.safetensors"
    tensors = load_file(path)
    tensors["base_model.model.model.embed_tokens.weight"][-1, -1] += 0.01
    save_file(tensors, path)
    with pytest.raises(SetupError, match=r"embed_tokens\.weight, which differs from the model's"):
        load(tiny(family), {"tuned": path.parent})


def test_an_adapters_config_may_hold_a_trainers_notes(load, tiny, tmp_path):
    lora(tmp_path, tiny(), seed=1)
    expected = adapted_reply(load, tiny(), tmp_path)
    notes = dict.fromkeys(["use_gradient_checkpointing", "use_cache", "use_lora", "use_4bit", "use_unsloth"], True)
    notes |= {key: {"seed": 1} for key in ("runtime_config", "training_config", "quantization_config", "lora_config")}
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | notes))
    assert adapted_reply(load, tiny(), tmp_path) == expected
