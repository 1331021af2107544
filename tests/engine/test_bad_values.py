"""A token that the model's files forbid is never sampled, and a NaN ends its own request with an error."""

import json
from dataclasses import replace

import pytest
import torch

from paged_inference_engine import Engine, Request, Sampling, SetupError
from tests.checkpoints import tiny_checkpoint
from tests.engine.driving import assert_failed, generate, oracle, overflowing, poisoned, prompt, run

POISON = 9


class Allowing:
    def __init__(self, *tokens):
        self.allowed = sum(1 << token for token in tokens).to_bytes(38, "little")

    def mask(self):
        return self.allowed

    def advance(self, token):
        return False


def suppressing(folder, **lists):
    (folder / "generation_config.json").write_text(json.dumps(lists))
    return folder


def test_suppressed_tokens_are_as_in_transformers(load, tiny, edited):
    prompts = [prompt(9), prompt(30, 1)]
    plain = generate(load(tiny()), prompts)
    always, at_start = [plain[0][3], plain[1][1], 10**6], [plain[0][0], plain[1][0], plain[1][2]]
    folder = suppressing(edited(), suppress_tokens=always, begin_suppress_tokens=at_start)
    model = oracle(folder)
    expected = [
        model.generate(torch.tensor([tokens]), max_new_tokens=12, do_sample=False)[0, len(tokens) :].tolist()
        for tokens in prompts
    ]
    engine = load(folder, speculative_tokens=3, max_num_batched_tokens=20)
    assert generate(engine, prompts) == expected != plain
    assert engine.stats().drafted_tokens


def test_only_a_replys_first_token_is_its_start_even_after_a_resume(load, edited):
    engine = load(suppressing(edited(), begin_suppress_tokens=[7]))
    sampling = Sampling(max_tokens=3, logit_bias={7: 100}, temperature=0)
    engine.add(Request("new", [5], sampling))
    engine.add(Request("resumed", [5, 6], sampling, prompt_len=1))
    done = engine.run_until_done()
    assert [token == 7 for token in done["new"].tokens] == [False, True, True]
    assert done["resumed"].tokens == [7, 7]


def test_no_request_can_bring_a_suppressed_token_back_and_logprobs_stay_the_models(load, tiny, edited):
    (plain,) = run(load(tiny()), [[5]], max_tokens=1, logprobs=2)
    (favourite, _), (second, second_logprob) = plain.logprobs[0].top
    engine = load(suppressing(edited(), suppress_tokens=[favourite]))
    (update,) = run(engine, [[5]], max_tokens=1, logprobs=2, logit_bias={favourite: 100})
    assert (update.tokens, update.logprobs[0].value) == ([second], second_logprob)
    engine.add(Request("cornered", [5], constraint=Allowing(favourite)))
    cornered = engine.run_until_done()["cornered"]
    assert (cornered.tokens, cornered.finish, cornered.fault) == ([], "error", "request")


def test_a_bad_list_of_suppressed_tokens_is_refused_before_the_download(edited):
    with pytest.raises(SetupError, match="bad suppress_tokens"):
        Engine.check(suppressing(edited(), suppress_tokens=["<image>"]))


@pytest.mark.parametrize("drafts", [0, 3])
def test_logits_that_are_not_finite_end_their_request_alone(load, tmp_path, drafts):
    engine = poisoned(load(tiny_checkpoint(tmp_path, tie_word_embeddings=False), speculative_tokens=drafts), POISON)
    (healthy,) = generate(engine, [[5, 6]])
    greedy = Sampling(temperature=0, max_tokens=12, ignore_eos=True)
    requests = {
        "greedy": Request("", [5, POISON], greedy),
        "filtered": Request("", [5, POISON], Sampling(top_k=5, top_p=0.9, logprobs=3)),
        "yes or no": Request("", [5, POISON], constraint=Allowing(11, 12)),
        "scored": Request("", [5, POISON, 6], Sampling(max_tokens=0), score_from=1),
        "in mid-reply": Request("", [5], Sampling(logit_bias={POISON: 100})),
        "healthy": Request("", [5, 6], greedy),
    }
    for name, request in requests.items():
        engine.add(replace(request, id=name))
    done = engine.run_until_done()
    assert done.pop("healthy").tokens == healthy
    assert_failed(done.pop("in mid-reply"), [POISON])
    for update in done.values():
        assert_failed(update, [])
    assert engine.stats().free_blocks == engine.stats().total_blocks


@pytest.mark.parametrize("first_is_aborted", [False, True])
def test_an_overflow_early_in_a_prompt_ends_all_who_share_it_and_is_not_cached(load, tmp_path, first_is_aborted):
    """That row's KV is stored as zeros, so the last row's logits are finite, and wrong."""
    engine = poisoned(load(tiny_checkpoint(tmp_path, tie_word_embeddings=False)), POISON)
    spoilt, sound = [5, POISON, *range(20, 60)], [5, *range(20, 60)]
    (expected,) = generate(engine, [sound])
    greedy = Sampling(temperature=0, max_tokens=12, ignore_eos=True)
    for name, tokens in {"first": spoilt, "shares": spoilt, "sound": sound}.items():
        engine.add(Request(name, tokens, greedy))
    engine.step()
    if first_is_aborted:
        engine.abort("first")
    done = engine.run_until_done()
    assert done.pop("sound").tokens == expected
    assert len(done) == (1 if first_is_aborted else 2)
    for update in [*done.values(), *run(engine, [spoilt], may_fail=True)]:
        assert_failed(update, [])


@pytest.mark.parametrize(
    ("layer", "matrix", "dtype", "kv_cache_dtype"),
    [
        (0, "k", "float16", "auto"),
        (0, "v", "float32", "int8"),
        (1, "k", "float32", "auto"),
        (1, "v", "float16", "auto"),
    ],
)
def test_a_k_or_v_out_of_range_ends_its_request_alone(load, edited, layer, matrix, dtype, kv_cache_dtype):
    """Layer 1 is the last, where a prompt's early rows have no result that could show it."""
    folder = overflowing(edited(), token=POISON, layer=layer, matrix=matrix)
    engine = load(folder, dtype=dtype, kv_cache_dtype=kv_cache_dtype)
    sound, early, last = run(engine, [[5, 6], [5, POISON, *range(20, 200)], [5, POISON]], may_fail=True, max_tokens=1)
    assert sound.finish == "length"
    assert_failed(early, [])
    assert_failed(last, [])
    (in_mid_reply,) = run(engine, [[5]], may_fail=True, logit_bias={POISON: 100})
    assert_failed(in_mid_reply, [POISON])


def test_a_bad_logit_that_a_mask_hides_never_becomes_a_logprob(load, tiny, device, monkeypatch):
    engine = load(tiny())
    decoder = type(engine._runner._rank.model)
    logits, column = decoder.logits, torch.tensor([POISON], device=device)
    monkeypatch.setattr(decoder, "logits", lambda *args: logits(*args).index_fill_(1, column, torch.nan))
    engine.add(Request("masked", [5], Sampling(logprobs=1), constraint=Allowing(11)))
    assert_failed(engine.run_until_done()["masked"], [])
