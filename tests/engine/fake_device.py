"""A runner without a model, whose next token depends on all the KV that it can reach.

A wrong block table, a block shared too early or too late, or a stale step landing on a new owner changes the output.
So does a recurrent state that has taken a token twice, missed one, or been copied at the wrong time.
"""

from collections import defaultdict

from paged_inference_engine.api import Info, Limits, Logprob, WindowPages
from paged_inference_engine.machine.settled import Settled
from paged_inference_engine.schedule.plan import StepResult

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
        self,
        rng=None,
        blocks=8,
        context=2048,
        seqs=4,
        budget=64,
        state_pages=0,
        rule=None,
        windows=None,
        state_interval=1,
        **settings,
    ):
        sizes = {"max_model_len": context, "max_num_seqs": seqs, "max_num_batched_tokens": budget}
        self.config = Settled(device="cpu", dtype="float32", block_size=BLOCK, **sizes, **settings)
        limits = Limits(VOCAB, context, BLOCK, blocks * BLOCK, state_pages * BLOCK)
        if windows:
            windows = WindowPages(**windows, block_size=BLOCK, total=blocks)
            limits = Limits(VOCAB, context, BLOCK, windows.longest(context), windows=windows)
        self.windows, self.window_tables = windows, defaultdict(dict)
        self.info = Info(
            "cpu", "float32", limits, seqs, (EOS,), 8192, task="pooling" if rule else "generate", adapters=ADAPTERS
        )
        self.rule, self.adapters, self.sums = rule, {}, {}
        self.reads_shared, self.gains_by_pacing = False, True
        self.rng, self.kv, self.tokens, self.tables = rng, {}, {}, defaultdict(list)
        self.result, self.rows = StepResult([], {}), 0
        self.states, self.state_tables, self.state_lengths = {}, {}, {}
        self.state_interval = state_interval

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
        self.state_lengths[slot] = kept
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
                known = self.state_lengths[span.slot]
                self.advance_state(
                    span.slot, tokens, known, known if start + 1 - known < self.state_interval else start + 1
                )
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
