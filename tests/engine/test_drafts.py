"""With a draft head, every feature gives the tokens that it gives without one.

A random head is seldom right about the likeliest token. At a high temperature the noise decides, and the head draws
with the target's own noise, so that many of its drafts are accepted.
"""

import logging
from contextlib import closing

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from paged_inference_engine import Engine, EngineConfig, Request, Sampling
from paged_inference_engine.families import read_spec
from paged_inference_engine.machine.group import Group
from paged_inference_engine.machine.settled import Settled
from paged_inference_engine.model.loader import Setup
from paged_inference_engine.ops import cpu
from paged_inference_engine.run import rank, sampler
from paged_inference_engine.run.drafts import passes
from paged_inference_engine.run.drafts.drawing import Drawing
from paged_inference_engine.run.runner import Runner
from paged_inference_engine.start import choose
from tests import heads
from tests.checkpoints import tiny_checkpoint
from tests.engine.driving import generate, oracle, prompt, run, values
from tests.engine.fake_device import LookingAhead
from tests.engine.test_adapters import adapt
from tests.quantizing import PRODUCTS, compress

pytestmark = pytest.mark.slow
HOT = {"temperature": 4.0, "seed": 3, "max_tokens": 40}
PROMPTS = [prompt(50, 1), prompt(50, 1), prompt(3, 2), prompt(21, 3)]
TARGETS = {"mtp": "qwen3_5_moe", "eagle3": "gpt_oss", "dspark": "qwen3_5", "assistant": "gemma4_text"}


@pytest.fixture(scope="module")
def pairs(tiny, tmp_path_factory):
    """Each method has a target and its head's folder. Between them, the targets have states, windows and experts."""
    made = {"mtp": (heads.with_mtp(tiny(TARGETS["mtp"]), tmp_path_factory.mktemp("mtp")), None)}
    for method in "eagle3", "dspark", "assistant":
        folder = tmp_path_factory.mktemp(method)
        target = heads.load_target(tiny(TARGETS[method]))
        if method == "assistant":
            heads.assistant(target, folder)
        else:
            heads.speculators_head(method, target, folder, **{"markov_rank": 8} if method == "dspark" else {})
        made[method] = tiny(TARGETS[method]), folder
    return made


@pytest.mark.parametrize("method", TARGETS)
def test_chunks_preemption_and_the_prefix_cache_change_no_token(load, pairs, method, monkeypatch):
    monkeypatch.setattr(passes, "PASS_ROWS", 3)  # The sequences then need several passes.
    folder, head = pairs[method]
    plain = load(folder, speculative_tokens=0)
    roomy = load(folder, draft=head, speculative_tokens=3).info.limits.geometry
    blocks = -(-2 * roomy.pages_for(70) // roomy.pages_per_block)
    engine = load(folder, draft=head, speculative_tokens=3, num_blocks=blocks, max_num_batched_tokens=32)
    assert (engine.info.drafter, plain.info.drafter) == ("gemma4_assistant" if method == "assistant" else method, "")
    prompts = [*PROMPTS, *(prompt(2, seed) for seed in range(4))]
    for sampling in HOT, {"max_tokens": 9}:
        assert generate(engine, prompts, **sampling) == generate(plain, prompts, **sampling)
    stats = engine.stats()
    assert stats.preemptions and stats.prefix_hit_tokens
    assert stats.drafted_spans > stats.accepted_by_position[0] > stats.accepted_by_position[2] > 0


@pytest.mark.parametrize(
    "sampling",
    [
        {"presence_penalty": 2.0, "frequency_penalty": 2.0, "repetition_penalty": 1.5, "max_tokens": 100},
        {"min_tokens": 21, "stop_token_ids": tuple(range(0, 300, 5)), "logit_bias": {7: 9.0}},
        {"top_k": 200, "top_p": 0.9, "min_p": 0.2, "logprobs_mode": "processed_logprobs"},
    ],
    ids=["penalties", "min-tokens-and-bias", "filters"],
)
def test_steered_sampling_keeps_its_drafts(load, pairs, sampling, monkeypatch):
    monkeypatch.setattr(sampler, "SCORED_ROWS", 1)  # Spans then straddle the pieces in which rows are sampled.
    folder, _ = pairs["mtp"]
    engine = load(folder, speculative_tokens=4, max_num_seqs=4)
    drafted = run(engine, PROMPTS[1:], logprobs=2, **HOT | sampling)
    plain = run(load(folder, speculative_tokens=0), PROMPTS[1:], logprobs=2, **HOT | sampling)
    for ours, expected in zip(drafted, plain, strict=True):
        assert (ours.tokens, ours.finish) == (expected.tokens, expected.finish)
        torch.testing.assert_close(values(ours), values(expected), atol=1e-3, rtol=0)
    assert engine.stats().accepted_by_position[1] > 2


def test_a_constraint_checks_each_draft(load, tmp_path):
    """The vocabulary is that of the constraint, which allows a third of it, and declines some drafts."""
    folder = heads.with_mtp(tiny_checkpoint(tmp_path / "plain", "qwen3_5_text", vocab_size=40), tmp_path / "mtp")
    replies = []
    for count in 0, 3:
        engine = load(folder, speculative_tokens=count)
        for name in range(4):
            sampling = Sampling(temperature=20, seed=name, ignore_eos=True)
            engine.add(Request(str(name), [3, 4], sampling, constraint=LookingAhead(60) if name else None))
        while engine.stats().running != 1:
            replies += [(count, update.id, token) for update in engine.step() for token in update.tokens]
        engine.abort("0")
    for name in "123":
        plain, drafted = ([token for *key, token in replies if key == [count, name]] for count in (0, 3))
        assert plain == drafted and len(plain) == 60
    assert engine.stats().accepted_tokens > 0


def test_an_adapter_changes_the_target_alone(load, pairs, tmp_path):
    folder, head = pairs["eagle3"]
    adapt(oracle(folder), tmp_path, r=4, target_modules=["q_proj", "v_proj"])
    replies = []
    for count in 0, 3:
        engine = load(folder, {"tuned": tmp_path}, draft=head, speculative_tokens=count)
        for adapter in None, "tuned":
            engine.add(Request(str(adapter), PROMPTS[0], Sampling(ignore_eos=True, **HOT), adapter=adapter))
        replies.append({name: update.tokens for name, update in engine.run_until_done().items()})
    assert replies[0] == replies[1] and replies[0]["None"] != replies[0]["tuned"]
    assert engine.stats().accepted_tokens > 5


@pytest.mark.parametrize("method", ["mtp", "eagle3", "dspark"])
def test_two_ranks_accept_what_one_does(load, pairs, device, method):
    folder, head = pairs[method]
    asked = EngineConfig(device=device, dtype="float32", block_size=16, num_blocks=64, speculative_tokens=3)
    spec, config, _ = choose(read_spec(folder), asked, head)
    setup = Setup(folder, {}, spec, config.model_copy(update={"tensor_parallel_size": 2}))
    alone = load(folder, draft=head, speculative_tokens=3)
    with closing(Engine(Runner(setup, [Group(torch.device(device, 0), n, 2, "gloo") for n in range(2)]))) as engine:
        assert generate(engine, PROMPTS, **HOT) == generate(alone, PROMPTS, **HOT)
        assert engine.stats().accepted_by_position == alone.stats().accepted_by_position


@pytest.mark.parametrize("head_too", [False, True], ids=["plain head", "quantised head"])
def test_mtp_in_a_quantised_checkpoint(load, pairs, tmp_path, caplog, monkeypatch, head_too):
    """Tools often leave the head in 16 bits. Either way, it accepts what the same values do when stored plainly."""
    monkeypatch.setattr(Settled, "draft_code", "float")  # Only the twin's vocabulary would get a smaller copy.
    folder, _ = pairs["mtp"]
    packed, twin = compress(folder, tmp_path, {("" if head_too else "(?!mtp)") + PRODUCTS: "fp8-blocks"})
    with caplog.at_level(logging.WARNING):
        engines = [load(each, speculative_tokens=3) for each in (packed, twin)]
    assert not caplog.text
    assert generate(engines[0], PROMPTS, **HOT) == generate(engines[1], PROMPTS, **HOT)
    assert engines[0].stats().accepted_by_position == engines[1].stats().accepted_by_position


def test_a_slots_earlier_sequence_does_not_reach_the_drafts_after_a_cache_hit(load, tiny, tmp_path):
    heads.speculators_head("eagle3", heads.load_target(tiny()), tmp_path)
    stored = []
    for seed in range(2):
        engine = load(tiny(), draft=tmp_path, speculative_tokens=3, max_num_seqs=1)
        for tokens in prompt(20), prompt(9, seed), prompt(20):
            (update,) = run(engine, [tokens], max_tokens=1)
        assert update.cached == 16
        own = engine._runner._rank
        page = own.slots.table.page_tables["all"][0, 1]
        stored.append(own.model.draft_head.parts[0].kv.data[:, page, :, :4].clone())
    assert stored[0].any() and torch.equal(*stored)


class NoVisitToTheHost(TorchDispatchMode):
    """Fails on an operation that a CUDA graph could not hold, since it needs a tensor's values on the host."""

    WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "unique", "equal", "is_nonzero")

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not any(name in operation.__name__ for name in self.WAITING), operation
        return operation(*args, **kwargs or {})


@pytest.fixture
def kernels(device):
    if device == "cuda":
        pytest.skip("the other tests run the kernels themselves")
    return pytest.importorskip("paged_inference_engine.ops.cuda", reason="Triton exists for Linux only")


@pytest.mark.parametrize("method", TARGETS)
def test_drafting_never_waits_for_the_device(load, pairs, kernels, monkeypatch, method):
    monkeypatch.setattr(rank, "ops_for", lambda _: kernels)
    monkeypatch.setattr(Settled, "draft_code", "int4")
    folder, head = pairs[method]
    own = load(folder, draft=head, speculative_tokens=2)._runner._rank
    widths = {len(rows) for rows in own.drafts.drafter.passes(2)}
    own.drafts.shapes = [passes.decoding_shape(2 * width, drafts=width - 1) for width in widths]
    (blank_pass,) = own.drafts.blank_passes()
    mixed = rank.Shape(rows=8, decodes=4, tiles=1, outputs=4, drafts=2)
    data = torch.from_numpy(mixed.blank().data)
    with torch.inference_mode(), kernels.launch.launching_nothing(), NoVisitToTheHost():
        blank_pass()
        own._forward(own.model, mixed, data)


@pytest.mark.parametrize("method", ["eagle3", "dspark"])
def test_the_interpreted_kernels_draft_what_the_cpu_does(load, kernels, tmp_path, monkeypatch, method):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"head_dim": 16, "vocab_size": 32, "num_hidden_layers": 1}
    folder = tiny_checkpoint(tmp_path / "model", "qwen3", **sizes)
    taps = {"aux_hidden_state_layer_ids": [1], "markov_rank": 16}
    if method == "eagle3":
        taps = {"eagle_aux_hidden_state_layer_ids": [0, 1]}
    heads.speculators_head(method, heads.load_target(folder), tmp_path, layers=sizes, **taps)
    monkeypatch.setattr(Settled, "draft_code", "float")
    logits = []
    pick = Drawing.pick
    monkeypatch.setattr(Drawing, "pick", lambda *call: (logits.append(call[1].clone()), pick(*call))[1])
    for ops in cpu, kernels:
        monkeypatch.setattr(rank, "ops_for", lambda _, ops=ops: ops)
        generate(load(folder, draft=tmp_path, speculative_tokens=2), [[4, 9, 20]], max_tokens=4)
    expected, actual = torch.cat(logits).chunk(2)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
