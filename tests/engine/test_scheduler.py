"""The real scheduler and step loop over a fake device, whose next token depends on all the KV that it can reach.

A wrong block table, a block shared too early or too late, or a stale step landing on a new owner changes the output.
So does a recurrent state that has taken a token twice, missed one, or been copied at the wrong time.
"""

import random
from collections import Counter, defaultdict
from itertools import accumulate

import pytest

from paged_inference_engine import Engine, Request, RequestError, Sampling
from paged_inference_engine.api import Info, Limits, Logprob, Summary, WindowPages
from paged_inference_engine.pooling_rule import PoolingRule
from paged_inference_engine.schedule import scheduler
from paged_inference_engine.schedule.plan import StepResult
from paged_inference_engine.settled import Settled

BLOCK, VOCAB, EOS = 16, 40, 0
ADAPTERS = "a", "b"


def next_token(history):
    return hash(tuple(history)) % VOCAB


def plain_loop(prompt, sampling, context):
    tokens = list(prompt)
    while len(tokens) < min(context, len(prompt) + sampling.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] == EOS and not sampling.ignore_eos:
            return tokens, "stop"
    return tokens, "length"


class FakeRunner:
    """A position's KV is its token and a digest of its adapter and the KV before it. A step stores, and then reads.

    With `state_pages`, each page of a state holds its own number and a digest of every token that was applied. A page
    is poison to its other use: KV destroys a state, and a state left under KV fails the read.
    """

    def __init__(
        self, rng=None, blocks=8, context=2048, seqs=4, budget=64, state_pages=0, rule=None, windows=None, **settings
    ):
        sizes = {"max_model_len": context, "max_num_seqs": seqs, "max_num_batched_tokens": budget}
        self.config = Settled(device="cpu", dtype="float32", block_size=BLOCK, **sizes, **settings)
        limits = Limits(VOCAB, context, blocks * BLOCK, state_pages * BLOCK)
        if windows:
            windows = WindowPages(**windows, block_size=BLOCK, total=blocks)
            limits = Limits(VOCAB, context, windows.longest(context), windows=windows)
        self.windows, self.window_tables = windows, defaultdict(dict)
        self.info = Info("cpu", "float32", limits, seqs, (EOS,), summarizes=bool(rule), adapters=ADAPTERS)
        self.rule, self.adapters, self.sums = rule, {}, {}
        self.reads_shared = False
        self.rng, self.kv, self.tokens, self.tables = rng, {}, {}, defaultdict(list)
        self.result, self.rows = StepResult([], {}), 0
        self.states, self.state_tables, self.previous_lengths = {}, {}, {}

    def place(self, slot, position):
        return self.tables[slot][position // BLOCK], position % BLOCK

    def window_places(self, slot, position):
        first, table = position // BLOCK * self.windows.pages, self.window_tables[slot]
        return [(table[first + index], position % BLOCK) for index in range(self.windows.pages)]

    def store(self, span, tokens, position):
        entry = tokens[position], hash((span.adapter, *tokens[:position]))
        if not self.windows or self.windows.full_pages:
            self.kv[self.place(span.slot, position)] = entry
        for index, place in enumerate(self.window_places(span.slot, position) if self.windows else ()):
            self.kv[place] = index, entry

    def read_window(self, span, last, tokens):
        """All that the span's first row sees, and its own."""
        for position in range(max(0, last + 2 - span.rows - self.windows.positions), last + 1):
            entry = tokens[position], hash((span.adapter, *tokens[:position]))
            assert [self.kv[place] for place in self.window_places(span.slot, position)] == [
                (index, entry) for index in range(self.windows.pages)
            ]
        return self.read(span.slot, last) if self.windows.full_pages else tokens[: last + 1]

    def read(self, slot, last):
        assert not self.states.keys() & self.tables[slot][: last // BLOCK + 1]
        entries = [self.kv[self.place(slot, position)] for position in range(last + 1)]
        tokens = [token for token, _ in entries]
        assert [digest for _, digest in entries] == [hash((self.adapters[slot], *tokens[:n])) for n in range(last + 1)]
        return tokens

    def write_page(self, page, state):
        for offset in range(BLOCK):
            self.kv.pop((page, offset), None)
        self.states.pop(page, None)
        if state:
            self.states[page] = state

    def advance_state(self, slot, tokens, known, kept):
        for index, page in enumerate(self.state_tables[slot]):
            assert known == 0 or self.states[page] == (index, hash((self.adapters[slot], *tokens[:known])))
            self.write_page(page, (index, hash((self.adapters[slot], *tokens[:kept]))))

    def forward(self, plan):
        for move in plan.moves:
            contents = [self.states[page] for page in move.source] if move.source else [None] * len(move.target)
            for page, state in zip(move.target, contents, strict=True):
                self.write_page(page, state)
        self.state_tables |= {seq.slot: seq.state for seq in plan.loads}
        self.rows += sum(span.rows for span in plan.spans)
        assert sum(span.rows for span in plan.spans) <= self.config.max_num_batched_tokens
        self.tokens |= {seq.slot: list(seq.tokens) for seq in plan.loads}
        for write in plan.table_writes:
            if write.windowed:
                self.window_tables[write.slot] |= enumerate(write.blocks, write.index)
            else:
                self.tables[write.slot][write.index :] = write.blocks
        self.inputs = []
        for span in plan.spans:
            tokens, start = list(self.tokens[span.slot]), span.start
            self.adapters[span.slot] = span.adapter
            assert [*ADAPTERS, None][span.adapter] == span.seq.request.adapter
            if span in plan.decodes:
                start = len(tokens) - 1
                for _ in range(span.rows - 1):
                    tokens.append(next_token(tokens) if self.rng.random() < 0.7 else self.rng.randrange(VOCAB))
                self.advance_state(span.slot, tokens, self.previous_lengths[span.slot], start + 1)
            else:
                self.advance_state(span.slot, tokens, start, start + span.rows)
            for position in range(start, start + span.rows):
                self.store(span, tokens, position)
            self.inputs.append((start + span.rows - 1, tokens))

    def sample(self, plan, masks):
        sampled, scores, pooled = [], [], {}
        for span, (last, given) in zip(plan.spans, self.inputs, strict=True):
            seen = self.read_window(span, last, given) if self.windows else self.read(span.slot, last)
            tokens = self.tokens[span.slot]
            self.previous_lengths[span.slot] = len(tokens)
            scores += [next_token(seen[:position]) for position in span.scored]
            if span.pooled:
                earlier = self.sums[span.slot] if span.pooled.start > span.seq.pooled.start else []
                self.sums[span.slot] = earlier + [next_token(seen[: position + 1]) for position in span.pooled]
                assert span.start <= span.pooled.start and span.pooled.stop <= span.start + span.rows
            if self.rule:
                assert span.rows == len(tokens) or not self.rule.at_once
                pooled[span.slot] = self.sums.get(span.slot)
            for end in range(last + 2 - span.samples, last + 2):
                sampled.append(next_token(seen[:end]) if seen[:end] == tokens else -1)
                tokens += sampled[-1:] if sampled[-1] >= 0 else []
        self.result = StepResult(
            sampled, {row: Logprob(value, []) for row, value in enumerate(sampled + scores)}, pooled
        )

    def wait(self):
        return self.result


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
        self.expected = plain_loop(self.prompt, self.sampling, context)
        self.position = rng.randint(1, len(self.prompt)) if rng.random() < 0.3 else len(self.prompt)

    def request(self):
        return Request(
            self.name, list(self.tokens), self.sampling, len(self.prompt), self.position, adapter=self.adapter
        )

    def take(self, update):
        assert update.index == self.position
        self.tokens[self.position : self.position + len(update.tokens)] = update.tokens
        assert self.tokens == self.expected[0][: len(self.tokens)]
        if update.tokens and (self.position < len(self.prompt) or self.sampling.logprobs is not None):
            positions = range(self.position, self.position + len(update.tokens))
            assert [value for value, _ in update.logprobs] == [next_token(self.tokens[:n]) for n in positions]
        self.position += len(update.tokens)
        if update.finish:
            assert (self.tokens[: self.position], update.finish) == self.expected


def simulate(seed, state_pages, windowed):
    rng = random.Random(seed)
    settings = {
        "blocks": rng.choice([2, 4, 5, 9, 30]) + state_pages * rng.choice([0, 1, 2, 2, 3]),
        "context": rng.choice([48, 70, 2048]),
        "seqs": rng.choice([1, 3, 8]),
        "budget": rng.choice([1, 5, 16, 17, 200]),
        "speculative_tokens": rng.choice([0, 0, 1, 4, 15]),
        "enable_prefix_caching": rng.random() < 0.8,
        "state_pages": state_pages,
    }
    if windowed:
        shape = {
            "positions": rng.choice([1, 7, 16, 17, 40]),
            "pages": rng.choice([1, 3]),
            "full_pages": rng.randrange(2),
        }
        settings |= {"windows": shape, "blocks": settings["blocks"] * (shape["pages"] + shape["full_pages"])}
    engine = Engine(FakeRunner(rng, **settings))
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
        if rng.random() < 0.003:  # the worker dies
            engine, unsent, clients = Engine(FakeRunner(rng, **settings)), unsent + list(clients.values()), {}
        for update in engine.step():
            clients[update.id].take(update)
            if update.finish:
                del clients[update.id]
    stats = engine.stats()
    assert not (clients or unsent or engine.busy)
    assert (stats.free_blocks, stats.waiting, stats.running) == (stats.total_blocks, 0, 0)
    return stats


@pytest.mark.parametrize(("most_state_pages", "windowed", "seeds"), [(0, False, 300), (3, False, 500), (0, True, 600)])
def test_random_schedules_equal_a_plain_loop(monkeypatch, most_state_pages, windowed, seeds):
    monkeypatch.setattr(scheduler, "CHUNK_MULTIPLE", 3)
    totals = Counter()
    for seed in range(seeds):
        try:
            totals.update(simulate(seed, min(most_state_pages, 1 + seed % 3), windowed)._asdict())
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(totals["preemptions"], totals["prefix_hit_tokens"], totals["accepted_tokens"]) > 100
    assert totals["drafted_tokens"] > totals["accepted_tokens"]


@pytest.mark.parametrize("positions", ["first", "all", "last"])
def test_random_schedules_pool_each_position_of_a_summary_once(positions):
    hits = 0
    for seed in range(60):
        rng, at_once = random.Random(seed), seed % 3 == 0
        settings = {"budget": 64, "enable_prefix_caching": False} if at_once else {"budget": rng.choice([5, 17, 200])}
        rule, stem = PoolingRule(positions=positions, at_once=at_once), rng.choices(range(VOCAB), k=64)
        engine = Engine(FakeRunner(rng, blocks=rng.choice([4, 30]), state_pages=seed % 3 // 2, rule=rule, **settings))
        expected, pooled = {}, {}
        for name in map(str, range(12)):
            tokens = stem[: rng.randint(1, 64)]
            skipped = rng.randrange(len(tokens))
            engine.add(Request(name, tokens, Sampling(max_tokens=0), pooling=Summary(skipped=skipped)))
            rows = [next_token(tokens[:end]) for end in range(skipped + 1, len(tokens) + 1)]
            expected[name] = {"first": rows[:1], "all": rows, "last": rows[-1:]}[positions]
            while rng.random() < 0.5:
                engine.step()
            pooled |= dict(engine.take_pooled())
            if name not in pooled and rng.random() < 0.2:
                engine.abort(name)
                del expected[name]
        engine.run_until_done()
        assert pooled | dict(engine.take_pooled()) == expected, seed
        hits += engine.stats().prefix_hit_tokens
    assert hits > 1000


def finish(engine, prompts, **sampling):
    for name, prompt in enumerate(prompts):
        engine.add(Request(str(name), prompt, Sampling(**{"max_tokens": 1, "ignore_eos": True} | sampling)))
    return list(engine.run_until_done().values())


@pytest.mark.parametrize(("length", "chunks"), [(300, [64, 64, 64, 64, 44]), (100, [70, 30]), (102, [64, 38])])
def test_a_long_chunk_ends_where_the_next_long_one_starts_best(monkeypatch, length, chunks):
    monkeypatch.setattr(scheduler, "CHUNK_MULTIPLE", 8)
    runner = FakeRunner(blocks=20, budget=70)
    engine, totals = Engine(runner), [0]
    engine.add(Request("long", [1] * length, Sampling(max_tokens=1)))
    while totals[-1] < length:
        engine.step()
        totals.append(runner.rows)
    assert totals[1:] == list(accumulate(chunks))


def test_choices_share_a_prompt_of_many_steps(monkeypatch):
    monkeypatch.setattr(scheduler, "CHUNK_MULTIPLE", 8)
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
    engine = Engine(FakeRunner(blocks=18, state_pages=2))
    engine.add(Request("long", [1] * 30, Sampling(max_tokens=90, ignore_eos=True)))
    finish(engine, [[2] * 30])
    finish(engine, [[3] * 200])
    assert [finish(engine, [[token] * 30], max_tokens=0)[0].cached for token in (1, 2)] == [16, 0]


@pytest.mark.parametrize("full_pages", [0, 1])
def test_a_long_sequence_holds_one_window_and_a_chats_next_turn_finds_it(full_pages):
    """All of its 40 blocks would take 200 pages or more."""
    windows = {"positions": 32, "pages": 5, "full_pages": full_pages}
    engine, history, held = Engine(FakeRunner(blocks=75, windows=windows)), list(range(40)) * 15, []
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


def test_drafting_backs_off_while_it_misses_and_in_a_large_batch():
    always_wrong = random.Random(0)
    always_wrong.random = lambda: 1.0
    engine = Engine(FakeRunner(always_wrong, blocks=40, speculative_tokens=4))
    finish(engine, [[1]], max_tokens=300)
    assert 0 < engine.stats().drafted_tokens < 4 * 300 / 10
    engine = Engine(FakeRunner(random.Random(0), blocks=40, seqs=40, speculative_tokens=4))
    finish(engine, [[1]] * 40, max_tokens=10)
    assert engine.stats().drafted_tokens == 0


def test_waiting_requests_start_in_the_order_given_after_those_not_named():
    engine = Engine(FakeRunner(seqs=1))
    for name in "abcd":
        engine.add(Request(name, [1, 2], Sampling(max_tokens=2)))
    engine.reorder(["d", "unknown", "a", "c"])
    assert list(engine.run_until_done()) == ["b", "d", "a", "c"]
