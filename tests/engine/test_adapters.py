"""LoRA adapters that PEFT made, against the models that it merges them into."""

import json
from contextlib import closing

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForSequenceClassification

from paged_inference_engine import Engine, PoolingParams, Request, RequestError, Sampling, SetupError
from tests.checkpoints import DENSE_GRANITE4, LATENT_EXPERTS, add_modules, tiny_checkpoint
from tests.engine.driving import assert_update_matches, expected_logprobs, oracle, pooled_values, prompt, values
from tests.quantizing import PRODUCTS, compress

SOME = {"gpt2": ["c_attn"], "phi3": ["qkv_proj", "down_proj"], "qwen3_5": ["in_proj_a", "q_proj", "up_proj"]}
SOME |= {"granitemoehybrid": ["in_proj", "q_proj"], "nemotron_h": ["in_proj", "q_proj"]}
# The adapter that changes all it can must leave out experts. PEFT also refuses the out_proj of Nemotron.
WHOLE = {"qwen3_moe": ["q_proj", "o_proj"], "nemotron_h": ["in_proj", "o_proj", "fc1_latent_proj", "fc2_latent_proj"]}


def adapt(model, folder, **options):
    """Saves a random adapter, and returns the merged model."""
    torch.manual_seed(len(str(options)))
    wrapped = get_peft_model(model, LoraConfig(**{"target_modules": "all-linear"} | options))
    for name, parameter in wrapped.named_parameters():
        if "lora_B" in name or "modules_to_save" in name:
            parameter.data.normal_(std=0.1)
    wrapped.save_pretrained(folder)
    return wrapped.merge_and_unload().eval().requires_grad_(False)


def two_adapters(base, folder, family):
    """Their folders, and the model for each name. They differ in rank, scale and targets."""
    some = SOME.get(family, ["k_proj", "v_proj", "o_proj"])
    patterns = {"rank_pattern": {some[0]: 3}, "alpha_pattern": {rf"0\..*{some[0]}": 2}}
    whole = {"target_modules": WHOLE[family]} if family in WHOLE else {}
    models = {
        None: oracle(base),
        "whole": adapt(oracle(base), folder / "whole", r=4, lora_alpha=6, **whole),
        "some": adapt(oracle(base), folder / "some", r=20, use_rslora=True, target_modules=some, **patterns),
    }
    return {name: folder / name for name in models if name}, models


def run_each(engine, names, tokens, read=None, **options):
    """The same prompt under each name, all in one batch. `read` has those that the engine was not loaded with."""
    sampling = Sampling(temperature=0, max_tokens=8, ignore_eos=True, logprobs=20)
    for name in names:
        engine.add(Request(str(name), tokens, sampling, adapter=(read or {}).get(name, name), **options))
    done = engine.run_until_done()
    return {name: done[str(name)] for name in names}


def assert_each_matches(engine, models, tolerance=3e-4, read=None):
    tokens = prompt(45)
    for cached in 0, 32:  # so none used another's blocks
        for name, update in run_each(engine, models, tokens, read).items():
            assert_update_matches(tokens, update, models[name], tolerance)
            assert update.cached == cached
    scored = run_each(engine, models, tokens, read, score_from=1)
    for name, update in scored.items():
        assert_update_matches(tokens[:1], update, models[name], tolerance)
        assert not name or (values(update) - values(scored[None])).abs().max() > 0.3


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3", "granite", "qwen3_5", "qwen3_moe"])
def test_two_adapters_and_the_base_in_one_batch_match_the_merged_models(load, tiny, tmp_path, family):
    folders, models = two_adapters(tiny(family), tmp_path, family)
    engine = load(tiny(family), folders, max_num_batched_tokens=64, speculative_tokens=2 * (family == "llama"))
    assert engine.info.adapters == ("whole", "some")
    assert_each_matches(engine, models)


@pytest.mark.parametrize(("family", "config"), [("granitemoehybrid", DENSE_GRANITE4), ("nemotron_h", LATENT_EXPERTS)])
def test_on_mamba_and_on_the_products_around_latent_experts(load, tmp_path, family, config):
    base = tiny_checkpoint(tmp_path / "base", family, **config, tie_word_embeddings=False, residual_multiplier=0.8)
    folders, models = two_adapters(base, tmp_path, family)
    assert_each_matches(load(base, folders, max_num_batched_tokens=64), models)
    later = load(base, max_lora_rank=20, max_loras=1)
    assert_each_matches(later, models, read=read_all(later, folders))


def read_all(engine, folders):
    return {name: engine.read_adapter(name, folder) for name, folder in folders.items()}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(("family", "places"), [("qwen3_5", 1), ("gpt2", 1), ("granite", 2)])
def test_adapters_that_are_read_later_match_and_take_turns_in_one_place(load, tiny, tmp_path, family, places):
    """Qwen3.5's loader reorders outputs. The adapter of lower rank must leave nothing of the other in its place."""
    folders, models = two_adapters(tiny(family), tmp_path, family)
    engine = load(tiny(family), max_lora_rank=20, max_loras=places)
    assert_each_matches(engine, models, read=read_all(engine, folders))


def test_an_adapter_that_is_read_again_shares_no_block_and_disturbs_no_open_request(load, tiny, tmp_path):
    engine = load(tiny(), max_lora_rank=8)
    tokens = prompt(45)
    models = {}
    for name, rank in ("old", 8), ("new", 4):
        models[name] = adapt(oracle(tiny()), tmp_path, r=rank)
        sampling = Sampling(temperature=0, max_tokens=12, ignore_eos=True, logprobs=20)
        engine.add(Request(name, tokens, sampling, adapter=engine.read_adapter("tuned", tmp_path)))
    for name, update in engine.run_until_done().items():
        assert_update_matches(tokens, update, models[name], 3e-4)
        assert update.cached == 0


def test_a_later_adapter_needs_room_of_its_rank_on_its_own_engine(load, tiny, tmp_path):
    adapt(oracle(tiny()), tmp_path, r=12)
    with pytest.raises(SetupError, match="start with --max-lora-rank"):
        load(tiny()).read_adapter("tuned", tmp_path)
    engine = load(tiny(), {"given": tmp_path}, max_lora_rank=8)  # The limit is only for later ones.
    with pytest.raises(SetupError, match="has rank 12, but --max-lora-rank is 8"):
        engine.read_adapter("tuned", tmp_path)
    adapt(oracle(tiny()), tmp_path / "vast", r=4)
    config = tmp_path / "vast" / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 1e300}))
    with pytest.raises(SetupError, match="overflows"):
        engine.read_adapter("vast", tmp_path / "vast")
    foreign = load(tiny(), max_lora_rank=12).read_adapter("tuned", tmp_path)
    with pytest.raises(RequestError, match="was read by another engine"):
        engine.add(Request("1", [5], adapter=foreign))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_across_ranks(load, tiny, tmp_path, family):
    folders, models = two_adapters(tiny(family), tmp_path, family)
    given = {"some": folders.pop("some")}
    with closing(load(tiny(family), given, device="cpu", tensor_parallel_size=2, max_lora_rank=4)) as engine:
        assert_each_matches(engine, models, read=read_all(engine, folders))


@pytest.mark.parametrize("lossy", ["weights", "kv"])
def test_on_quantised_weights_or_kv(load, device, tmp_path, lossy):
    """The error is that of 8 bits, and far below what an adapter changes. Qwen2's K is rescaled for an int8 cache."""
    base = tiny_checkpoint(tmp_path / "base", "qwen2")
    weights = load_file(base / "model.safetensors")
    weights["model.layers.0.self_attn.k_proj.bias"][[7, 23]] = 40 if lossy == "kv" else 0
    weights["model.layers.0.self_attn.q_proj.weight"][7::8] /= 40
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    folders, models = two_adapters(base, tmp_path, "qwen2")
    settings = {"kv_cache_dtype": "int8"}
    if lossy == "weights":
        settings = {"quantization": "fp8", "dtype": "bfloat16"} if device == "cuda" else {"quantization": "int8"}
    tokens = prompt(100)
    for name, update in run_each(load(base, folders, **settings), folders, tokens, score_from=1).items():
        own, plain = (expected_logprobs(tokens[:1], update, models[each]) for each in (name, None))
        errors = [(values(update) - each[range(len(each)), update.tokens]).abs().mean() for each in (own, plain)]
        assert 1e-4 < errors[0] < errors[1] / (3 if device == "cuda" and lossy == "weights" else 10)


def test_in_graphs_in_bfloat16_and_nothing_compiles_after_warm_up(gpu_only, load, tiny, tmp_path, monkeypatch):
    import triton

    folders, models = two_adapters(tiny("qwen3"), tmp_path, "qwen3")
    engine, compiled = load(tiny("qwen3"), folders, dtype="bfloat16", warmup=True, max_num_seqs=16), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **made: compiled.append(made["repr"]))
    for names, tokens in (["some"], prompt(9)), (models, prompt(200, 1)):
        for name, update in run_each(engine, names, tokens, score_from=1).items():
            own, plain = (expected_logprobs(tokens[:1], update, models[each]) for each in (name, None))
            errors = [(values(update) - each[range(len(each)), update.tokens]).abs().mean() for each in (own, plain)]
            assert errors[0] < (errors[1] / 8 if name else 0.05)
    assert compiled == []


def test_on_a_checkpoint_that_is_quantised(load, tiny, tmp_path):
    packed, twin = compress(tiny(), tmp_path, {r".*k_proj": "fp8-blocks", PRODUCTS: "int4"})
    folders, models = two_adapters(twin, tmp_path, "llama")
    assert_each_matches(load(packed, folders), models)


def test_on_an_encoder(load, tmp_path):
    base, tokens = tiny_checkpoint(tmp_path / "base", "bert", kind=AutoModel), prompt(30)
    merged = adapt(AutoModel.from_pretrained(base), tmp_path / "tuned")
    (vector,) = pooled_values(load(base, {"tuned": tmp_path / "tuned"}), [tokens], adapter="tuned")
    torch.testing.assert_close(vector, merged(torch.tensor([tokens])).last_hidden_state[0].mean(0), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"lora_bias": True},
        {"trainable_token_indices": [0]},
        {"layer_replication": [[0, 1]]},
        {"alora_invocation_tokens": [3]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
        {"use_something_new": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_is_not_built_is_refused_by_name(tiny, tmp_path, option):
    LoraConfig(target_modules=["q_proj"]).save_pretrained(tmp_path)
    Engine.check(tiny(), adapters={"tuned": tmp_path})
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | option))
    with pytest.raises(SetupError, match=rf"adapter_config\.json (sets|has) {next(iter(option))}"):
        Engine.check(tiny(), adapters={"tuned": tmp_path})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "targets", "message"),
    [
        ("qwen3", ["q_proj"], r"is for another model: it has \[8, 96\] and \[192, 8\] for layers.0.self_attn.q_proj"),
        ("gpt2", ["c_attn"], "holds base_model.model.transformer.h.0.attn.c_attn.lora_A.weight: it is for another"),
        ("llama", ["q_proj", "embed_tokens"], "holds base_model.model.model.embed_tokens"),
        ("llama", ["q_proj", "lm_head"], "holds base_model.model.lm_head"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(load, tiny, tmp_path, family, targets, message):
    adapt(oracle(tiny(family)), tmp_path, target_modules=targets)
    with pytest.raises(SetupError, match=f"the adapter 'tuned' {message}"):
        load(tiny(), {"tuned": tmp_path})


@pytest.mark.filterwarnings("ignore")
def test_a_change_to_a_head_that_scores_is_refused(load, tmp_path):
    """Though the same tensors are harmless to a model that embeds."""
    classifier = tiny_checkpoint(tmp_path / "bert", "bert", kind=AutoModelForSequenceClassification)
    adapt(AutoModelForSequenceClassification.from_pretrained(classifier), tmp_path / "a", target_modules=["dense"])
    with pytest.raises(SetupError, match=r"holds .*pooler\.dense"):
        load(classifier, {"tuned": tmp_path / "a"})
    scorer = add_modules(tiny_checkpoint(tmp_path / "llama"), LogitScore={"true_token_id": 7})
    adapt(oracle(scorer), tmp_path / "b", target_modules=["q_proj", "lm_head"])
    with pytest.raises(SetupError, match=r"holds .*lm_head"):
        load(scorer, {"tuned": tmp_path / "b"})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("family", "has_head"), [("bert", True), ("llama", True), ("llama", False)])
def test_each_reranker_scores_with_the_head_that_it_carries(load, tmp_path, family, has_head):
    kind = AutoModelForSequenceClassification
    base = tiny_checkpoint(tmp_path / "base", family, kind=kind)
    models = {None: kind.from_pretrained(base).eval()} if has_head else {}
    for rank in 4, 8:
        targets = ["query"] if family == "bert" else ["q_proj"]
        options = {"r": rank, "target_modules": targets, "task_type": "SEQ_CLS", "lora_alpha": rank**2}
        models[str(rank)] = adapt(kind.from_pretrained(base), tmp_path / str(rank), **options)
    if not has_head:
        weights = load_file(base / "model.safetensors")
        del weights["score.weight"]
        save_file(weights, base / "model.safetensors", {"format": "pt"})
        with pytest.raises(SetupError, match=r"lacks the weight score\.weight"):
            load(base)

    engine = load(base, {"4": tmp_path / "4"}, max_lora_rank=8, warmup=True)
    adapters = {None: None, "4": "4", "8": engine.read_adapter("8", tmp_path / "8")}
    tokens = prompt(30)
    for name in models:
        engine.add(Request(str(name), tokens, Sampling(max_tokens=0), pooling=PoolingParams(), adapter=adapters[name]))
    done = engine.run_until_done()
    for name, model in models.items():
        assert done[str(name)].pooled == pytest.approx(model(torch.tensor([tokens])).logits[0].tolist(), abs=1e-4)
    if not has_head:
        with pytest.raises(RequestError, match="name an adapter that carries one"):
            pooled_values(engine, [tokens])


def test_an_unknown_adapter_is_refused(load, tiny):
    with pytest.raises(RequestError, match="no adapter 'tuned'"):
        run_each(load(tiny()), ["tuned"], [5])
