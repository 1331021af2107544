"""Which head a start loads, and how many drafts a step makes."""

import itertools
import json
import random
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from paged.bench.shapes import mtp_keys, write_shape
from paged_common.sources.model_files import AS_PUBLISHED, fetch_draft
from paged_inference_engine import Engine, EngineConfig, Request, Sampling, SetupError
from paged_inference_engine.families import read_spec
from paged_inference_engine.machine.gpu import Card
from paged_inference_engine.run.drafts import costs
from paged_inference_engine.schedule.drafting import DraftPolicy, StepCosts
from paged_inference_engine.start import choose
from paged_worker import loading
from tests import heads
from tests.engine.driving import generate, prompt
from tests.engine.fake_device import FakeRunner

GIB = 2**30
# With few sequences, each draft adds a tenth to a step. With 16, a row costs as much as any other.
COSTS = StepCosts(sequences=[1, 4, 16], ratios={count: [1 + count / 10] * 2 + [1 + count] for count in (1, 2, 4)})
LAYERS = heads.LAYERS | {"model_type": "llama", "num_hidden_layers": 1}
EAGLE3 = LAYERS | {"architectures": ["LlamaForCausalLMEagle3"], "eagle_aux_hidden_state_layer_ids": [0, 1]}
DFLASH = LAYERS | {"architectures": ["DFlashDraftModel"], "block_size": 4, "num_target_layers": 2}
DFLASH |= {"dflash_config": {"mask_token_id": 5, "target_layer_ids": [0]}}


class Head(random.Random):
    """Makes the fake device's drafts right with this chance."""

    def __init__(self, chance):
        super().__init__(0)
        self.chance = chance

    def random(self):
        return 0.0 if super().random() < self.chance else 1.0

    def randrange(self, stop):
        return 39


def adaptive_run(chance, *, sequences=1, engine=None):
    """Returns the engine, the count of each step, and their cost as a share of that without drafts."""
    if engine is None:
        runner = FakeRunner(Head(chance), blocks=400, seqs=32, budget=256, speculative_tokens=4)
        runner.drafting = DraftPolicy(counts=(1, 2, 4), costs=COSTS)
        engine = Engine(runner)
    length = 240 if sequences == 1 else 20
    for name in range(sequences):
        engine.add(Request(str(name), [1], Sampling(max_tokens=length, ignore_eos=True)))
    counts = []
    while engine.busy:
        engine.step()
        if engine._in_flight.decodes:
            counts.append(engine._in_flight.drafts)
    return engine, counts, sum(COSTS.ratio(sequences, count) if count else 1 for count in counts) / length


def test_a_better_head_makes_more_drafts_and_one_that_is_always_wrong_costs_little():
    (_, wrong, wrong_cost), (_, fair, fair_cost), (_, good, good_cost) = map(adaptive_run, (0, 0.4, 0.9))
    assert 0 < sum(wrong) / len(wrong) < 0.5 < sum(fair) / len(fair) < 3 < sum(good) / len(good)
    assert good_cost < 0.5 < fair_cost < 1 and wrong_cost < 1.05
    assert any(wrong[-50:])  # It goes on trying, since the text may change.


@pytest.mark.parametrize("sequences", [16, 20], ids=["rows are dear", "larger than was timed"])
def test_a_large_batch_makes_no_drafts(sequences):
    _, counts, _ = adaptive_run(0.9, sequences=sequences)
    assert not any(counts)


def test_a_requests_steps_do_not_depend_on_those_before_it():
    engine, first, _ = adaptive_run(0)
    _, second, _ = adaptive_run(0, engine=engine)
    assert first == second


@pytest.mark.parametrize(("step_seconds", "timed"), [(0.01, [1, 4]), (1.0, [1])])
def test_slow_steps_end_the_timing_but_compiling_does_not(monkeypatch, step_seconds, timed):
    """Each look at the clock finds it later by a step's time. The first step also compiles for a minute."""
    engine = Engine(FakeRunner(Head(0.5), blocks=400, seqs=4, budget=256, speculative_tokens=2))
    looks = itertools.count()
    compiling = [0.0]
    step = engine.step

    def compile_and_step():
        compiling[0] = 60.0
        return step()

    monkeypatch.setattr(engine, "step", compile_and_step)
    monkeypatch.setattr(costs, "time", SimpleNamespace(perf_counter=lambda: compiling[0] + step_seconds * next(looks)))
    assert costs._measure(engine, engine._fix_draft_count, [1, 4], (1, 2)).sequences == timed


@pytest.mark.slow
def test_costs_are_timed_once_and_a_damaged_file_only_costs_that_time(load, tiny, tmp_path, monkeypatch, device):
    path = tmp_path / "costs.json"
    monkeypatch.setattr(costs, "_cache_path", lambda _: path)
    folder = heads.with_mtp(tiny("qwen3_5_text"), tmp_path / "model")
    first = load(folder, max_num_seqs=2)
    timed = first._runner.drafting.costs
    assert (first.info.drafter, timed.sequences, list(timed.ratios)) == ("mtp", [1, 2], [1, 2, 3, 4])
    assert generate(first, [prompt(40)]) == generate(load(folder, speculative_tokens=0), [prompt(40)])
    assert load(folder, max_num_seqs=2)._runner.drafting.costs == timed

    path.write_text(json.dumps(dict.fromkeys(json.loads(path.read_text()), ([1, 2], {"1": [1.0]}))))
    assert list(load(folder, max_num_seqs=2)._runner.drafting.costs.ratios) == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dropped", "reason"),
    [("mtp.", "config.json promises an MTP head, but the checkpoint lacks"), ("mtp.norm", "lacks the weight mtp.norm")],
)
def test_a_model_whose_mtp_tensors_are_gone_is_served_without_them(load, tiny, tmp_path, caplog, dropped, reason):
    path = heads.with_mtp(tiny("qwen3_5_text"), tmp_path) / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(path).items() if not name.startswith(dropped)}, path)
    engine = load(tmp_path)
    assert reason in caplog.text and engine.info.drafter == ""
    assert engine.info.computation == load(tiny("qwen3_5_text")).info.computation
    assert load(tmp_path, speculative_tokens=2).info.drafter == "ngram"


def head_with(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (EAGLE3 | {"hidden_size": 64}, {}, "another model: it needs a hidden size of 64, but the model's is 96"),
        (EAGLE3 | {"vocab_size": 301}, {}, "another model: it needs a vocab_size of 301"),
        (EAGLE3 | {"eagle_aux_hidden_state_layer_ids": [3]}, {}, r"hidden states \[3\], but the model has 2 layers"),
        (DFLASH | {"num_target_layers": 36}, {}, "it needs a number of layers of 36"),
        (DFLASH | {"block_size": "four"}, {}, "config.json has a bad block_size"),
        (DFLASH | {"num_attention_heads": 1, "num_key_value_heads": 1}, {"tensor_parallel_size": 2}, "--tp 2 does not"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_before_any_weights(tiny, tmp_path, config, settings, message):
    with pytest.raises(SetupError, match=message):
        Engine.check(tiny(), EngineConfig(device="cpu", **settings), draft=head_with(tmp_path, config))


@pytest.mark.parametrize(
    ("config", "settings", "notice"),
    [
        (LAYERS | {"architectures": ["MedusaModel"]}, {}, "is MedusaModel, and only EAGLE-3"),
        (EAGLE3 | {"speculators_model_type": "peagle"}, {}, "is peagle"),
        (DFLASH | {"projector_type": "domino"}, {}, "projector_type is domino"),
        (DFLASH | {"attention_mode": "mla"}, {}, "attention_mode is mla"),
        (DFLASH, {"dtype": "float16"}, "overflows float16"),
        (EAGLE3, {}, "has no weights in safetensors"),
    ],
)
def test_a_head_that_cannot_be_run_gets_only_a_notice(load, tiny, tmp_path, caplog, config, settings, notice):
    assert load(tiny(), draft=head_with(tmp_path, config), **settings).info.drafter == ""
    assert notice in caplog.text


def chosen(target, folder, config, **settings):
    return choose(read_spec(target), EngineConfig(device="cpu", **settings), head_with(folder, config))


@pytest.mark.parametrize("is_causal", [False, True])
def test_a_block_heads_is_causal_says_whether_its_rows_see_each_other(tiny, tmp_path, is_causal):
    """DFlash2's published heads have this key, and only layers with a window."""
    windowed = {"architectures": ["DFlash2DraftModel"], "layer_types": ["sliding_attention"], "sliding_window": 8}
    head = chosen(tiny(), tmp_path, DFLASH | windowed | {"is_causal": is_causal}).spec.draft
    assert (head.method, head.rule.looks_ahead) == ("dflash2", (not is_causal,))


def test_an_eagle3_head_that_calls_itself_a_llama_is_known_by_its_vocabulary(tiny, tmp_path):
    llama = EAGLE3 | {"architectures": ["LlamaForCausalLM"]}
    assert chosen(tiny(), tmp_path, llama).spec.draft is None
    assert chosen(tiny(), tmp_path, llama | {"draft_vocab_size": 100}).spec.draft.method == "eagle3"


def test_a_count_beyond_a_heads_block_is_lowered(tiny, tmp_path):
    choice = chosen(tiny(), tmp_path, DFLASH, speculative_tokens=4)
    assert (choice.spec.draft.counts, choice.config.speculative_tokens) == ((3,), 3)
    assert choice.notices == ["Lowering --speculative-tokens, since this dflash head makes at most 3"]


def test_a_built_in_head_stands_in_for_one_of_an_unknown_method(tmp_path):
    target = write_shape("qwen3.5-9b", tmp_path / "model", num_hidden_layers=4, **mtp_keys("qwen3.5-9b"))
    head = head_with(tmp_path, {"architectures": ["MedusaModel"]})
    choice = choose(read_spec(target), EngineConfig(), head, Card(memory=80 * GIB, capability=(9, 0)))
    [notice] = choice.notices
    assert choice.spec.draft.method == "mtp" and notice.startswith("Drafting with the model's own MTP head instead")


@pytest.mark.parametrize(("config", "is_fetched"), [(EAGLE3, True), ({"architectures": ["Qwen3ForCausalLM"]}, False)])
def test_only_a_head_that_will_be_used_has_its_weights_fetched(tiny, tmp_path, monkeypatch, config, is_fetched):
    fetches = []

    def fetch_and_note(name, *, weights):
        fetches.append(weights)
        return fetch_draft(name, weights=weights)

    monkeypatch.setattr(loading, "fetch_draft", fetch_and_note)
    head = str(head_with(tmp_path, config))
    settings = EngineConfig(device="cpu")
    loading.ModelLoader(str(tiny()), variant=AS_PUBLISHED, adapters=[], config=settings, draft=head).fetch_weights()
    assert any(fetches) == is_fetched


@pytest.mark.slow
def test_a_head_with_a_tensor_too_many_is_refused(load, tiny, tmp_path):
    heads.speculators_head("eagle3", heads.load_target(tiny()), tmp_path, norm_before_fc=True)
    head_with(tmp_path, json.loads((tmp_path / "config.json").read_text()) | {"norm_before_fc": False})
    with pytest.raises(SetupError, match=r"the draft head in .* holds input_norm\.weight"):
        load(tiny(), draft=tmp_path)


@pytest.mark.parametrize(
    ("gib", "context", "has_head"), [(80, None, True), (32, None, False), (40, None, True), (40, 262144, False)]
)
def test_a_card_that_is_short_of_memory_leaves_the_head_out(tmp_path, gib, context, has_head):
    spec = read_spec(write_shape("qwen3.5-9b", tmp_path, **mtp_keys("qwen3.5-9b"), max_position_embeddings=262144))
    card = Card(memory=gib * GIB, capability=(9, 0))
    choice = choose(spec, EngineConfig(max_model_len=context), card=card)
    assert (bool(choice.spec.draft), choice.config.speculative_tokens) == (has_head, 4 * has_head)
    assert ["tokens of context" in notice for notice in choice.notices] == [True] * (not has_head)
    if not has_head:
        advised = int(choice.notices[0].rpartition("give --max-model-len ")[2])
        assert choose(spec, EngineConfig(max_model_len=advised), card=card).spec.draft
        asked = choose(spec, EngineConfig(max_model_len=context, speculative_tokens=4), card=card)
        assert bool(asked.spec.draft) == (context is None)


@pytest.mark.slow
def test_acceptance_can_be_forced_only_on_random_weights(load, tiny, tmp_path):
    folder = heads.with_mtp(tiny("qwen3_5_text"), tmp_path)
    with pytest.raises(SetupError, match="needs random weights"):
        load(folder, speculative_tokens=3).force_acceptance(2)
    for length in 1, 2.5, 4:
        engine = load(folder, speculative_tokens=3, load_format="dummy")
        engine.force_acceptance(length)
        generate(engine, [prompt(5)], max_tokens=100)
        stats = engine.stats()
        assert 1 + stats.accepted_tokens / stats.drafted_spans == pytest.approx(length, rel=0.05)
