"""Models that embed or score, against sentence-transformers and Transformers on tiny random checkpoints."""

import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

from paged_inference_engine import Engine, Request, RequestError, Sampling, SetupError
from paged_inference_engine.api import PoolingParams
from tests.checkpoints import ENCODERS, add_modules, tiny_checkpoint
from tests.engine.driving import assert_failed, oracle, poisoned, pooled_values, prompt

PROMPTS = [prompt(length, length) for length in (1, 19, 83, 128, 7)]


def hidden_states(folder, tokens):
    return AutoModel.from_pretrained(folder)(torch.tensor([tokens])).last_hidden_state[0].detach()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, torch.stack(expected).detach(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["bert", "qwen3", "qwen3_5_text"])
@pytest.mark.parametrize("mode", ["mean", "cls", "lasttoken"])
def test_pooling_in_batches_and_chunks(load, tmp_path, family, mode):
    folder = add_modules(tiny_checkpoint(tmp_path, family, kind=AutoModel), Pooling={"pooling_mode": mode})
    engine, states = load(folder, max_num_batched_tokens=48), [hidden_states(folder, tokens) for tokens in PROMPTS]
    pool = {"mean": lambda rows: rows.mean(0), "cls": lambda rows: rows[0], "lasttoken": lambda rows: rows[-1]}[mode]
    for _ in "new", "seen":
        assert_close(pooled_values(engine, PROMPTS), [pool(rows) for rows in states])
    assert (engine.stats().prefix_hit_tokens > 0) == (mode == "lasttoken" and family != "bert")
    if mode != "lasttoken":
        assert_close(pooled_values(engine, PROMPTS[2:4], skipped=50), [pool(rows[50:]) for rows in states[2:4]])


def test_a_dense_step_and_the_old_pooling_flags(load, tmp_path):
    from sentence_transformers.base.modules import Dense

    folder, dense = tiny_checkpoint(tmp_path, "xlm-roberta", kind=AutoModel), Dense(64, 10)
    add_modules(folder, Pooling={"pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}, Dense=None)
    dense.save(folder / "Dense")
    expected = [dense({"sentence_embedding": hidden_states(folder, tokens)[0]}) for tokens in PROMPTS]
    assert_close(pooled_values(load(folder, warmup=True), PROMPTS), [each["sentence_embedding"] for each in expected])


@pytest.mark.parametrize("family", ENCODERS)
def test_a_pretrained_encoder_gives_its_mean(load, tmp_path, family):
    folder = tiny_checkpoint(tmp_path, family, kind=AutoModelForMaskedLM)
    assert_close(pooled_values(load(folder), PROMPTS), [hidden_states(folder, tokens).mean(0) for tokens in PROMPTS])


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "qwen3", "gpt2", "qwen3_moe"])
def test_classifiers(load, tmp_path, family):
    kind, padding = AutoModelForSequenceClassification, {} if family in ENCODERS else {"pad_token_id": 0}
    folder = tiny_checkpoint(tmp_path, family, kind=kind, num_labels=3, **padding)
    prompts = [tokens[:100] + [0, 0] * len(padding) for tokens in PROMPTS[1:]]
    model, expected = kind.from_pretrained(folder), []
    for tokens in prompts:
        types = {"token_type_ids": (torch.arange(len(tokens))[None] >= 5).long()} if family == "bert" else {}
        expected.append(model(torch.tensor([tokens]), **types).logits[0])
    assert_close(pooled_values(load(folder), prompts, second_text=5), expected)


@pytest.mark.parametrize("family", ["qwen3", "granite"])
def test_a_language_model_scores_by_two_tokens(load, tmp_path, family):
    folder = add_modules(tiny_checkpoint(tmp_path, family), LogitScore={"true_token_id": 7, "false_token_id": 200})
    logits = [oracle(folder)(torch.tensor([tokens])).logits[0, -1] for tokens in PROMPTS]
    assert_close(pooled_values(load(folder), PROMPTS), [each[7:8] - each[200] for each in logits])


def test_an_overflow_ends_its_own_request_alone(load, tmp_path):
    folder = add_modules(tiny_checkpoint(tmp_path, "bert", kind=AutoModel), Pooling={"pooling_mode": "mean"})
    engine = poisoned(load(folder, max_num_seqs=2), 2)
    for name, tokens in {"spoilt": [5, 2, 6], "beside": [5, 6], "in its slot": [5, 6]}.items():
        engine.add(Request(name, tokens, Sampling(max_tokens=0), pooling=PoolingParams()))
    done = engine.run_until_done()
    assert_failed(done["spoilt"], [])
    others = torch.tensor([done["beside"].pooled, done["in its slot"].pooled])
    assert_close(others, [hidden_states(folder, [5, 6]).mean(0)] * 2)


def test_the_default_precision_and_pool_serve_an_encoder(load, tmp_path):
    folder = tiny_checkpoint(tmp_path, "bert", kind=AutoModel)
    engine = load(folder, dtype="auto", num_blocks=None, block_size=None, warmup=True)
    expected = torch.stack([hidden_states(folder, tokens).mean(0) for tokens in PROMPTS])
    torch.testing.assert_close(pooled_values(engine, PROMPTS * 60), expected.repeat(60, 1), atol=0.01, rtol=0)
    assert engine.stats().total_blocks < 1100


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pooling": None}, "embedding or scoring model"),
        ({"sampling": Sampling(max_tokens=1)}, "embedding or scoring model"),
        ({"pooling": PoolingParams(skipped=3)}, "no token is left"),
        ({"pooling": PoolingParams(second_text=4)}, "inside the prompt"),
        ({"tokens": [5] * 129}, "too long"),
    ],
)
def test_what_cannot_be_pooled_is_refused(load, tmp_path, fields, message):
    good = {"id": "bad", "tokens": [5, 6, 7], "sampling": Sampling(max_tokens=0), "pooling": PoolingParams()}
    with pytest.raises(RequestError, match=message):
        load(tiny_checkpoint(tmp_path, "roberta", kind=AutoModel)).add(Request(**good | fields))


def test_a_model_that_generates_pools_nothing(load, tiny):
    with pytest.raises(RequestError, match="not an embedding or scoring model"):
        pooled_values(load(tiny()), PROMPTS[:1])


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({"Pooling": {"pooling_mode": "max"}}, "pooling mode max, which is not supported"),
        ({"Pooling": {"pooling_mode": ["cls", "mean"]}}, "cls and mean"),
        ({"Pooling": {}, "LayerNorm": {}}, "Pooling, LayerNorm"),
        ({"Pooling": {}, "Dense": {"in_features": 5, "out_features": 5}}, "takes 5 values, but would be given 96"),
        ({"LogitScore": {"true_token_id": 300}}, "below 300"),
    ],
)
def test_steps_that_are_not_built_are_refused_before_the_download(edited, modules, message):
    with pytest.raises(SetupError, match=message):
        Engine.check(add_modules(edited(), **modules))
