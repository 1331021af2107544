"""However a request is batched, cached, preempted or drafted, its tokens are those of a run on its own."""

import pytest
import torch

from paged_inference_engine import Request, RequestError, Sampling
from tests.engine.driving import generate, prompt, run


@pytest.fixture(scope="module")
def alone(load, tiny):
    engine = load(tiny(), enable_prefix_caching=False)
    return lambda prompts, **sampling: [generate(engine, [tokens], **sampling)[0] for tokens in prompts]


@pytest.mark.parametrize("length", [16, 32])
def test_prompts_of_whole_blocks(load, tiny, alone, length):
    engine, prompts = load(tiny()), [prompt(length)] * 2
    updates = run(engine, prompts) + run(engine, prompts[:1])
    assert [update.tokens for update in updates] == alone(prompts[:1]) * 3
    assert [update.cached for update in updates] == [0, length - 16, length - 16]


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.slow
def test_preemption_around_a_block_edge(load, tiny, alone, drafts):
    engine = load(tiny(), num_blocks=8, speculative_tokens=drafts)
    for lengths in ([14, 15, 16, 17], [17, 16, 15, 14], [15] * 4):
        prompts, before = [prompt(length, n) for n, length in enumerate(lengths)], engine.stats().preemptions
        assert generate(engine, prompts, max_tokens=40) == alone(prompts, max_tokens=40)
        assert engine.stats().preemptions > before


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.3, "top_k": 3, "seed": 5, "logprobs": 1}])
@pytest.mark.slow
def test_drafts_change_nothing(load, tiny, sampling):
    engine, prompts = load(tiny("qwen2"), speculative_tokens=4), [[7] * 30, prompt(5) * 9, prompt(100)]
    assert generate(engine, prompts, max_tokens=150, **sampling) == generate(
        load(tiny("qwen2")), prompts, max_tokens=150, **sampling
    )
    assert 0 < engine.stats().accepted_tokens < engine.stats().drafted_tokens


@pytest.mark.parametrize("steps", [0, 1, 2, 8])
def test_abort_while_queued_in_prefill_or_in_decode(load, tiny, alone, steps):
    engine = load(tiny(), max_num_batched_tokens=16, max_num_seqs=1)
    engine.add(Request("gone", prompt(70), Sampling(ignore_eos=True)))
    for _ in range(steps):
        engine.step()
    engine.abort("gone")
    stats = engine.stats()
    assert (stats.free_blocks, stats.total_blocks, stats.waiting, stats.running) == (128, 128, 0, 0)
    assert generate(engine, [prompt(70)]) == alone([prompt(70)])


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_waits_for_the_end_of_the_step_unless_pressed_twice(load, tiny, ctrl_c, presses):
    engine = load(tiny())
    engine.add(Request("stopped", prompt(70)))
    with ctrl_c(engine, presses):
        engine.run_until_done()
    engine.abort("stopped")
    if presses == 1:  # its blocks were published before they were computed
        assert generate(engine, [prompt(70)]) == generate(load(tiny()), [prompt(70)])
        assert engine.stats().prefix_hit_tokens
    else:
        with pytest.raises(RuntimeError, match="load the model again"):
            engine.step()


def test_tokens_of_the_wrong_type_never_reach_a_step(load, tiny):
    engine = load(tiny())
    for tokens in [5, 6.0], ["a"], torch.tensor([5, 6]), "text":
        with pytest.raises(RequestError, match="list of integers"):
            engine.add(Request("a", tokens))
    assert not engine.busy
