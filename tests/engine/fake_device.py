"""A runner without a model, whose next token depends on all the KV that it can reach.

A wrong page table, a block shared too early or too late, or a stale step landing on a new owner changes the output.
So does a recurrent state that has taken a token twice, missed one, or been copied at the wrong time, and so does a
grammar's mask that is stale or meant for another slot.
"""

from collections import defaultdict

from paged_inference_engine.api import Adapter, Info, Logprob
from paged_inference_engine.machine.settled import Settled
from paged_inference_engine.schedule.drafting import DraftPolicy
from paged_inference_engine.schedule.plan import StepResult
from paged_inference_engine.spec.tokens import NONE_ALLOWED, REJECTED
from tests.infos import pretended_limits

BLOCK, VOCAB, EOS = 16, 40, 0
ADAPTERS = "a", "b", "c"


def next_token(history, mask=None):
    """The model's favourite token, or the first after it that the mask allows."""
    favourite = hash(tuple(history)) % VOCAB
    if mask is None:
        return favourite
    allowed = int.from_bytes(mask, "little")
    in_order = [*range(favourite, VOCAB), *range(favourite)]
    return next((token for token in in_order if allowed >> token & 1), NONE_ALLOWED)


class Grammar:
    """Allows a third of the tokens, which depends on the whole reply so far, and now and then all of them."""

    def __init__(self, length, reply=()):
        self.length = length
        self.reply = list(reply)

    def mask(self):
        choice = hash((self.length, *self.reply)) % 4
        return None if choice == 3 else sum(1 << token for token in range(choice, VOCAB, 3)).to_bytes(5, "little")

    def advance(self, token):
        self.reply.append(token)
        return len(self.reply) == self.length


class LookingAhead(Grammar):
    """Also checks drafts, though now and then it declines one."""

    tried = 0

    def try_draft(self, token):
        mask = self.mask()
        assert mask is None or int.from_bytes(mask, "little") >> token & 1
        if len(self.reply) + 1 == self.length or hash((token, *self.reply)) % 7 == 0:
            return False
        self.reply.append(token)
        self.tried += 1
        return True

    def drop_drafts(self):
        del self.reply[len(self.reply) - self.tried :]
        self.tried = 0


def plain_loop(prompt, sampling, context, grammar=None):
    tokens = list(prompt)
    while len(tokens) < min(context, len(prompt) + sampling.max_tokens):
        tokens.append(next_token(tokens, grammar.mask() if grammar else None))
        complete = grammar and grammar.advance(tokens[-1])
        if complete or (tokens[-1] == EOS and not sampling.ignore_eos):
            return tokens, "stop"
    return tokens, "length"


class FakeRunner:
    """A position's KV is its token and a digest of its adapter and the KV before it. A step stores, and then reads.

    With `state_pages`, each page of a state holds its own number and a digest of every token that was applied. A page
    is poison to its other use: a state destroys KV, and a state left under KV fails the read.
    """

    def __init__(
        self,
        rng=None,
        blocks=8,
        context=2048,
        seqs=4,
        budget=64,
        rule=None,
        keeps_all=True,
        window=None,
        state_pages=0,
        state_interval=1,
        places=3,
        **settings,
    ):
        sizes = {"max_model_len": context, "max_num_seqs": seqs, "max_num_batched_tokens": budget}
        self.config = Settled(device="cpu", dtype="float32", block_size=BLOCK, **sizes, **settings)
        stores = {"keeps_all": keeps_all, "window": window, "state_pages": state_pages}
        limits = pretended_limits(vocab_size=VOCAB, context=context, block_size=BLOCK, pages=blocks, **stores)
        task = "pooling" if rule else "generate"
        self.info = Info("cpu", "float32", limits, seqs, (EOS,), 8192, task=task, adapters=ADAPTERS, max_loras=places)
        self.adapters = {name: Adapter(name=name, made_for=self.info, weights=None) for name in ADAPTERS}
        self.places = {-1: None}  # The name of the adapter that is in each.
        self.rule, self.reads_shared, self.gains_by_pacing = rule, False, True
        self.tower_cost = None
        self.drafting = DraftPolicy(counts=(self.config.speculative_tokens,), pauses=True)
        self.rng = rng
        self.stores = limits.geometry.stores
        self.state_pages, self.state_interval = state_pages, state_interval
        self.tables = defaultdict(dict)  # By store and slot, and then by column.
        self.tokens, self.adapter_names, self.sums, self.state_lengths = {}, {}, {}, {}  # By slot.
        self.kv = {}  # By page and offset.
        self.states = {}  # By page.
        self.result = StepResult([], {})
        self.rows = 0

    def kv_of(self, span, tokens, position):
        """Yields each store, column and offset that holds this position's KV, and what must be there."""
        entry = tokens[position], hash((self.places[span.adapter], *tokens[:position]))
        block, offset = divmod(position, BLOCK)
        for store in self.stores:
            for index in range(store.pages_per_block):
                yield store, block * store.pages_per_block + index, offset, (store.keeps, index, entry)

    def write_kv(self, span, tokens, position):
        for store, column, offset, content in self.kv_of(span, tokens, position):
            self.kv[self.tables[store.keeps, span.slot][column], offset] = content

    def check_kv(self, span, tokens, last):
        """Reads all that the span's first row sees, and the span's own rows."""
        first_row = last + 1 - span.rows
        for position in range(last + 1):
            for store, column, offset, content in self.kv_of(span, tokens, position):
                if not store.window or position > first_row - store.window:
                    page = self.tables[store.keeps, span.slot][column]
                    assert page not in self.states
                    assert self.kv[page, offset] == content

    def write_page(self, page, state):
        for offset in range(BLOCK):
            self.kv.pop((page, offset), None)
        self.states.pop(page, None)
        if state:
            self.states[page] = state

    def advance_state(self, slot, tokens, known, kept):
        self.state_lengths[slot] = kept
        for index in range(self.state_pages):
            page = self.tables["state", slot][index]
            assert known == 0 or self.states[page] == (index, hash((self.adapter_names[slot], *tokens[:known])))
            self.write_page(page, (index, hash((self.adapter_names[slot], *tokens[:kept]))))

    def forward(self, plan):
        for move in plan.moves:
            contents = [self.states[page] for page in move.source] if move.source else [None] * len(move.target)
            for page, state in zip(move.target, contents, strict=True):
                self.write_page(page, state)
        for place, adapter in plan.uploads:
            assert 0 <= place < self.info.max_loras
            self.places[place] = adapter.name
        self.rows += sum(span.rows for span in plan.spans)
        assert sum(span.rows for span in plan.spans) <= self.config.max_num_batched_tokens
        self.tokens |= {seq.slot: list(seq.tokens) for seq in plan.loads}
        for write in plan.table_writes:
            self.tables[self.stores[write.store].keeps, write.slot] |= enumerate(write.pages, write.index)
        self.inputs = []
        self.drafted = {}
        for span in plan.spans:
            tokens, start = list(self.tokens[span.slot]), span.start
            self.adapter_names[span.slot] = self.places[span.adapter]
            assert self.places[span.adapter] == span.seq.request.adapter
            if span in plan.decodes:
                start = len(tokens) - 1
                if span.rows > 1:
                    self.draft(span, plan.drafts)
                    tokens += self.drafted[span.slot][: span.rows - 1]
                known = self.state_lengths[span.slot]
                is_due = start + 1 - known >= self.state_interval
                self.advance_state(span.slot, tokens, known, start + 1 if is_due else known)
            else:
                self.advance_state(span.slot, tokens, start, start + span.rows)
            for position in range(start, start + span.rows):
                self.write_kv(span, tokens, position)
            self.inputs.append((start + span.rows - 1, tokens))

    def draft(self, span, count):
        """Most drafts are right. As a real head does, it spoils the KV at the positions of all of them."""
        tokens = list(self.tokens[span.slot])
        constraint = span.seq.request.constraint
        for _ in range(count):
            grammar = constraint and Grammar(constraint.length, tokens[span.seq.prompt_len :])
            right = next_token(tokens, grammar.mask() if grammar else None)
            tokens.append(right if self.rng.random() < 0.7 else self.rng.randrange(VOCAB))
        for position in range(len(tokens) - count - 1, len(tokens)):
            self.write_kv(span, [-1] * len(tokens), position)
        self.drafted[span.slot] = tokens[-count:]

    def drafts(self):
        return self.drafted

    def sample(self, plan, masks):
        sampled, likeliest, scores, pooled = [], [], [], {}
        for span, (last, seen) in zip(plan.spans, self.inputs, strict=True):
            self.check_kv(span, seen, last)
            tokens = self.tokens[span.slot]
            scores += [next_token(seen[:position]) for position in span.scored]
            if span.pooled:
                earlier = self.sums[span.slot] if span.pooled.start > span.seq.pooled.start else []
                self.sums[span.slot] = earlier + [next_token(seen[: position + 1]) for position in span.pooled]
                assert span.start <= span.pooled.start and span.pooled.stop <= span.start + span.rows
            if self.rule:
                assert span.rows == len(tokens) or not self.rule.at_once
                pooled[span.slot] = self.sums.get(span.slot)
            own_masks = masks.get(span.slot, [None] * span.samples)
            for ahead, end in enumerate(range(last + 2 - span.samples, last + 2)):
                likeliest.append(next_token(seen[:end]))
                if seen[:end] == tokens and ahead < len(own_masks):
                    sampled.append(next_token(tokens, own_masks[ahead]))
                    tokens.append(max(sampled[-1], 0))
                else:
                    sampled.append(REJECTED)
        logprobs = {row: Logprob(value, [], rank=1) for row, value in enumerate(likeliest + scores)}
        self.result = StepResult(sampled, logprobs, pooled)

    def wait(self):
        return self.result
