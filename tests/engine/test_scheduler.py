"""The real scheduler and step loop, over the fake device."""

import dataclasses
import random
from collections import Counter
from itertools import accumulate

import pytest

from paged_inference_engine import Engine, Request, RequestError, Sampling
from paged_inference_engine.api import PoolingParams
from paged_inference_engine.schedule import pacing
from paged_inference_engine.schedule.scheduler import Scheduler
from paged_inference_engine.spec.pooling import PoolingRule
from tests.engine.fake_device import ADAPTERS, BLOCK, VOCAB, FakeRunner, Grammar, LookingAhead, next_token, plain_loop


class Client:
    """Keeps a request's tokens as a frontend does, and checks each update as it arrives."""

    def __init__(self, rng, name, stems, context):
        prompt = rng.choice(stems)[: rng.choice([1, 15, 16, 17, 32, 33, 60])] + rng.choices(
            range(VOCAB), k=rng.randrange(3)
        )
        self.name, self.prompt, self.tokens = name, prompt[: context - 1], prompt[: context - 1]
        self.sampling = Sampling(
            max_tokens=rng.choice([0, 1, 2, 15, 40, 999]),
            ignore_eos=rng.random() < 0.5,
            cache_salt=rng.choice(["", "", "salt"]),
            use_prefix_cache=rng.random() < 0.9,
            logprobs=rng.choice([None, 0]),
        )
        self.adapter = rng.choice([None, None, None, *ADAPTERS])
        self.grammar_length = rng.choice([None, None, None, 3, 30])
        self.expected = plain_loop(self.prompt, self.sampling, context, self.grammar())
        self.position = rng.randint(1, len(self.prompt)) if rng.random() < 0.3 else len(self.prompt)

    def grammar(self):
        kind = LookingAhead if len(self.prompt) % 4 else Grammar
        return kind(self.grammar_length, self.tokens[len(self.prompt) :]) if self.grammar_length else None

    def request(self):
        given = {"prompt_len": len(self.prompt), "score_from": self.position, "adapter": self.adapter}
        return Request(self.name, list(self.tokens), self.sampling, constraint=self.grammar(), **given)

    def take(self, update):
        assert update.index == self.position
        self.tokens[self.position : self.position + len(update.tokens)] = update.tokens
        assert self.tokens == self.expected[0][: len(self.tokens)]
        if update.tokens and (self.position < len(self.prompt) or self.sampling.logprobs is not None):
            positions = range(self.position, self.position + len(update.tokens))
            assert [each.value for each in update.logprobs] == [next_token(self.tokens[:n]) for n in positions]
        self.position += len(update.tokens)
        if update.finish:
            assert (self.tokens[: self.position], update.finish) == self.expected


def plain_engine(rng, **settings):
    return Engine(FakeRunner(rng, **settings))


def simulate(seed, stores, new_engine=plain_engine, death_rate=0.003):
    rng = random.Random(seed)
    state_pages = 1 + seed % 3 if "state" in stores else 0
    window = (rng.choice([1, 7, 16, 17, 40]), rng.choice([1, 3])) if "window" in stores else None
    block_pages = ("all" in stores) + (window[1] if window else 0)
    settings = {
        "blocks": block_pages * rng.choice([2, 4, 5, 9, 30]) + state_pages * rng.choice([1, 2, 3, 3, 4]),
        "context": rng.choice([48, 70, 2048]),
        "seqs": rng.choice([1, 3, 8]),
        "budget": rng.choice([1, 5, 16, 17, 200]),
        "speculative_tokens": rng.choice([0, 0, 1, 4, 15]),
        "enable_prefix_caching": rng.random() < 0.8,
        "keeps_all": "all" in stores,
        "window": window,
        "state_pages": state_pages,
        "state_interval": 1 + seed % 4,
        "places": 1 + seed // 4 % 3,
    }
    engine = new_engine(rng, **settings)
    stems = [rng.choices(range(VOCAB), k=60) for _ in range(2)]
    unsent = [Client(rng, str(name), stems, min(100, engine.info.limits.context)) for name in range(12)]
    for client in unsent:
        client.sampling = client.sampling.model_copy(
            update={"max_tokens": min(client.sampling.max_tokens, 100 - len(client.prompt))}
        )
    clients = {}
    for _ in range(20_000):
        if not (unsent or engine.busy):
            break
        while unsent and rng.random() < 0.3:
            client = unsent.pop()
            clients[client.name] = client
            engine.add(client.request())
        if clients and rng.random() < 0.03:  # dropped, and perhaps sent again under the same id
            name = rng.choice(list(clients))
            engine.abort(name)
            unsent += [clients.pop(name)][: rng.randrange(2)]
        if rng.random() < death_rate:  # the worker dies
            engine, unsent, clients = new_engine(rng, **settings), unsent + list(clients.values()), {}
        for update in engine.step():
            clients[update.id].take(update)
            if update.finish:
                del clients[update.id]
    stats = engine.stats()
    assert not (clients or unsent or engine.busy)
    assert (stats.free_blocks, stats.waiting, stats.running) == (stats.total_blocks, 0, 0)
    return stats


@pytest.mark.parametrize(
    "stores", ["all", "window", "state", "all window", "all state", "window state", "all window state"]
)
def test_random_schedules_equal_a_plain_loop(monkeypatch, stores):
    """Each has grammars, drafts, adapters, scoring, aborts and lost workers."""
    for name, small in {
        "CHUNK_MULTIPLE": 3,
        "SHORT_PROMPT": 20,
        "SMOOTH_ROWS": 7,
        "CROWD": 3,
        "CROWDED_ROWS": 25,
    }.items():
        monkeypatch.setattr(pacing, name, small)
    totals = Counter()
    for seed in range(100):
        try:
            stats = dataclasses.asdict(simulate(seed, stores.split()))
            totals.update({name: count for name, count in stats.items() if isinstance(count, int)})
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(totals["prefix_hit_tokens"], totals["accepted_tokens"]) > 100
    assert totals["preemptions"] > 5 or stores == "state"  # A state never grows.
    assert totals["drafted_tokens"] > totals["accepted_tokens"]


@pytest.mark.parametrize("positions", ["first", "all", "last"])
def test_random_schedules_pool_each_position_once(positions):
    hits = 0
    for seed in range(60):
        rng, at_once = random.Random(seed), seed % 3 == 0
        settings = {"budget": 64, "enable_prefix_caching": False} if at_once else {"budget": rng.choice([5, 17, 200])}
        rule, stem = PoolingRule(positions=positions, at_once=at_once), rng.choices(range(VOCAB), k=64)
        engine = Engine(FakeRunner(rng, blocks=rng.choice([5, 30]), state_pages=seed % 3 // 2, rule=rule, **settings))
        expected, pooled = {}, {}
        for name in map(str, range(12)):
            tokens = stem[: rng.randint(1, 64)]
            skipped = rng.randrange(len(tokens))
            engine.add(Request(name, tokens, Sampling(max_tokens=0), pooling=PoolingParams(skipped=skipped)))
            rows = [next_token(tokens[:end]) for end in range(skipped + 1, len(tokens) + 1)]
            expected[name] = {"first": rows[:1], "all": rows, "last": rows[-1:]}[positions]
            while rng.random() < 0.5:
                pooled |= {update.id: update.pooled for update in engine.step() if update.finish}
            if name not in pooled and rng.random() < 0.2:
                engine.abort(name)
                del expected[name]
        pooled |= {name: update.pooled for name, update in engine.run_until_done().items() if update.finish}
        assert pooled == expected, seed
        hits += engine.stats().prefix_hit_tokens
    assert hits > 1000


def finish(engine, prompts, **sampling):
    for name, prompt in enumerate(prompts):
        engine.add(Request(str(name), prompt, Sampling(**{"max_tokens": 1, "ignore_eos": True} | sampling)))
    return list(engine.run_until_done().values())


@pytest.mark.parametrize(("length", "chunks"), [(300, [64, 64, 64, 64, 44]), (100, [70, 30]), (102, [64, 38])])
def test_a_long_chunk_ends_where_the_next_long_one_starts_best(monkeypatch, length, chunks):
    monkeypatch.setattr(pacing, "CHUNK_MULTIPLE", 8)
    runner = FakeRunner(blocks=20, budget=70)
    engine, totals = Engine(runner), [0]
    engine.add(Request("long", [1] * length, Sampling(max_tokens=1)))
    while totals[-1] < length:
        engine.step()
        totals.append(runner.rows)
    assert totals[1:] == list(accumulate(chunks))


def prefill_steps(streams, lengths, *, paces=True):
    """Returns, for each step until these prompts are read, the rows that each takes in it. No stream misses a step."""
    runner = FakeRunner(blocks=1800, context=8192, seqs=200, budget=8192)
    scheduler = Scheduler(runner.config, runner.info, rule=None, finds_shared=False, paces=paces)
    for name in range(streams):
        scheduler.add(Request(f"stream {name}", [1], Sampling(max_tokens=100)))
    scheduler.plan()
    for name, length in enumerate(lengths):
        scheduler.add(Request(str(name), [2 + name] * length, Sampling(max_tokens=1)))
    steps = []
    while sum(sum(step.values()) for step in steps) < sum(lengths):
        plan = scheduler.plan()
        assert len(plan.decodes) == streams and plan.chunks
        steps.append({int(span.seq.request.id): span.rows for span in plan.chunks})
    return steps


@pytest.mark.parametrize(("streams", "length"), [(2, 900), (128, 8000)], ids=["a short prompt", "a crowd"])
def test_pacing_shortens_the_wait_of_streams(streams, length):
    assert prefill_steps(streams, [length], paces=False) == [{0: length}]
    assert len(prefill_steps(streams, [length])) > 1


@pytest.mark.parametrize(
    ("streams", "lengths"),
    [(0, [900]), (0, [900, 6000]), (2, [900, 600]), (128, [6000, *[50] * 30])],
    ids=["no stream", "no stream for two", "another waits", "a backlog"],
)
def test_pacing_slows_no_prompt_where_only_the_rate_counts(streams, lengths):
    assert prefill_steps(streams, lengths) == prefill_steps(streams, lengths, paces=False)


def test_a_long_prompt_does_not_hold_up_the_first_token_of_the_one_before():
    first, *_ = prefill_steps(2, [900, 6000, 50])
    assert first == {0: 900}


def test_a_stream_that_overtook_a_paced_prompt_misses_no_step():
    runner = FakeRunner(blocks=200, context=2048, budget=2048, state_pages=1)
    scheduler = Scheduler(runner.config, runner.info, rule=None, finds_shared=False, paces=True)
    scheduler.add(Request("first", [1] * 40, Sampling(max_tokens=10)))
    for _ in range(3):
        scheduler.plan()
    scheduler.add(Request("cut for a snapshot", [1] * 16 + [2] * 900, Sampling(max_tokens=1)))
    scheduler.add(Request("overtakes", [3], Sampling(max_tokens=10)))
    scheduler.plan()
    plan = scheduler.plan()
    (paced,) = plan.chunks
    assert paced.start + paced.rows < paced.seq.lasting // BLOCK * BLOCK
    assert {span.seq.request.id for span in plan.decodes} == {"first", "overtakes"}


def test_choices_share_a_prompt_of_many_steps(monkeypatch):
    monkeypatch.setattr(pacing, "CHUNK_MULTIPLE", 8)
    runner = FakeRunner(blocks=80, budget=70)
    assert [update.cached for update in finish(Engine(runner), [[1] * 300] * 3)] == [0, 288, 288]


def test_choices_in_one_batch_share_their_prompt():
    runner = FakeRunner(blocks=20, budget=200)
    assert [update.cached for update in finish(Engine(runner), [[1] * 40] * 3)] == [0, 32, 32]
    assert runner.rows == 40 + 8 + 8


def test_choices_wait_one_step_for_a_snapshot_of_their_prompt():
    runner = FakeRunner(blocks=30, budget=200, state_pages=2)
    assert [update.cached for update in finish(Engine(runner), [[1] * 45] * 3)] == [0, 32, 32]
    assert runner.rows == 45 + 13 + 13


def test_each_turn_of_a_chat_goes_on_from_the_state_near_the_end_of_the_last_prompt():
    """Though the history drops what opened each reply."""
    engine, history, cached = Engine(FakeRunner(blocks=60, state_pages=2)), [], []
    for turn in range(1, 4):
        history += [turn] * 47
        (reply,) = finish(engine, [[*history, 30, 31]], max_tokens=17)
        history += reply.tokens
        cached.append(reply.cached)
    assert cached == [0, 32, 96]


def test_prompts_that_part_ways_share_a_state_from_the_third_on():
    """Only the second shows where they part."""
    engine = Engine(FakeRunner(blocks=60, budget=500, state_pages=2))
    prompts = [[1] * 70 + [ending] * 40 for ending in range(2, 6)]
    assert [update.cached for update in finish(engine, prompts)] == [0, 0, 64, 64]


def test_a_snapshot_outlasts_those_made_while_its_reply_was_written():
    engine = Engine(FakeRunner(blocks=20, state_pages=2))
    engine.add(Request("long", [1] * 30, Sampling(max_tokens=90, ignore_eos=True)))
    finish(engine, [[2] * 30])
    finish(engine, [[3] * 200])
    assert [finish(engine, [[token] * 30], max_tokens=0)[0].cached for token in (1, 2)] == [16, 0]


@pytest.mark.parametrize("full_pages", [0, 1])
def test_a_long_sequence_holds_one_window_and_a_chats_next_turn_finds_it(full_pages):
    """All of its 40 blocks would take 200 pages or more."""
    engine, history, held = (
        Engine(FakeRunner(blocks=75, keeps_all=full_pages, window=(32, 5))),
        list(range(40)) * 15,
        [],
    )
    engine.add(Request("first", history, Sampling(max_tokens=40, ignore_eos=True)))
    while engine.busy:
        history = history + [token for update in engine.step() for token in update.tokens]
        held.append(75 - engine.stats().free_blocks)
    assert max(held[-20:]) == 40 * full_pages + 3 * 5
    assert finish(engine, [[*history, 1, 2]])[0].cached == 624
    assert engine.stats().preemptions == 0


def test_the_cache_is_shared_only_within_a_salt_and_by_those_who_use_it():
    engine = Engine(FakeRunner(blocks=20))
    tries = [{"use_prefix_cache": False}, {}, {}, {"use_prefix_cache": False}, {"cache_salt": "a"}, {"cache_salt": "a"}]
    assert [finish(engine, [[1] * 20], **sampling)[0].cached for sampling in tries] == [0, 0, 16, 0, 0, 16]


def test_a_reply_is_cached_for_the_next_turn():
    engine = Engine(FakeRunner())
    (reply,) = finish(engine, [[1] * 5], max_tokens=30)
    assert finish(engine, [[1] * 5 + reply.tokens + [2]])[0].cached == 32


def test_a_prompt_beyond_the_pool_is_refused_and_a_reply_that_outgrows_it_ends():
    engine = Engine(FakeRunner(blocks=8))
    with pytest.raises(RequestError, match=r"prompt is too long.*KV cache"):
        finish(engine, [[1] * 200])
    (update,) = finish(engine, [[1] * 10], max_tokens=500)
    assert (len(update.tokens), update.finish, engine.stats().preemptions) == (118, "length", 0)


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("prompt", {"tokens": []}),
        ("prompt", {"tokens": [5, -2]}),
        ("prompt", {"tokens": [VOCAB]}),
        ("logit_bias", {"sampling": Sampling(logit_bias={VOCAB: 1})}),
        ("stop_token_ids", {"sampling": Sampling(stop_token_ids=(VOCAB,))}),
        ("score_from", {"score_from": 0}),
        ("prompt_len", {"prompt_len": 3}),
        ("id", {"id": "open"}),
    ],
)
def test_a_bad_request_is_refused_by_name(param, fields):
    engine = Engine(FakeRunner())
    engine.add(Request("open", [1], Sampling(max_tokens=1)))
    with pytest.raises(RequestError) as refusal:
        engine.add(Request(**{"id": "bad", "tokens": [1, 2]} | fields))
    assert refusal.value.param == param
    assert list(engine.run_until_done()) == ["open"]


def test_drafting_backs_off_while_it_misses():
    always_wrong = random.Random(0)
    always_wrong.random = lambda: 1.0
    engine = Engine(FakeRunner(always_wrong, blocks=40, speculative_tokens=4))
    finish(engine, [[1]], max_tokens=300)
    assert 0 < engine.stats().drafted_tokens < 4 * 300 / 10


def test_waiting_requests_start_in_the_order_given_after_those_not_named():
    engine = Engine(FakeRunner(seqs=1))
    for name in "abcd":
        engine.add(Request(name, [1, 2], Sampling(max_tokens=2)))
    engine.reorder(["d", "unknown", "a", "c"])
    assert list(engine.run_until_done()) == ["b", "d", "a", "c"]


def test_adapters_take_turns_in_one_place_and_the_base_model_never_waits():
    engine = Engine(FakeRunner(blocks=40, seqs=8, places=1))
    sampling = Sampling(max_tokens=6, ignore_eos=True)

    def start(*names):
        for name in names:
            engine.add(Request(name, [1, 2], sampling, adapter=name[0] if name[0] in ADAPTERS else None))
        return {update.id for update in engine.step()}

    assert start("a1", "b1", "a2", "b2", "plain1") == {"a1", "a2", "plain1"}
    assert engine.stats().lacks_adapter_place
    assert "plain2" in start("a3", "plain2")
    finished = []
    while engine.busy:
        finished.append({update.id for update in engine.step() if update.finish})
    assert [each for each in finished if each] == [{"a1", "a2", "plain1"}, {"plain2"}, {"b1", "b2"}, {"a3"}]
