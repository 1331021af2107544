"""A constraint that has tried drafts gives the masks of one that has only been told the reply."""

import random

import pytest

from paged_common.text.tokenizer import Tokenizer
from paged_frontend.chat.formats import THINK
from paged_frontend.jobs.token_filter import thought_budget, token_filter
from paged_inference_engine.api import Lookahead, RequestError
from paged_worker import allowance, mask_thread
from paged_worker.constraints import Constraints
from tests.frontend.folders import tokenizer_folder

EOS = 1
NESTED = 'start: item{3}\nitem: "(" item ")" | /[a-c]{1,3}/ ","'


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = Tokenizer(tokenizer_folder(folder, "qwen"))
    constraints = Constraints(folder, tokenizer.vocab_size, [EOS])

    def start(grammar=None, rules=None, output=()):
        return constraints.prepare(group="", grammar=grammar, token_filter=rules, output=output).result()

    return tokenizer, start


@pytest.fixture(autouse=True)
def never_in_debt(monkeypatch):
    """On a busy machine, any mask may take long enough for a grammar to decline drafts."""
    monkeypatch.setattr(allowance, "STEP_SECONDS_PER_CHOICE", 1.0)
    monkeypatch.setattr(mask_thread, "SLOW_ROUND_SECONDS", 60.0)


def allowed(mask, vocab_size):
    bits = -1 if mask is None else int.from_bytes(mask, "little")
    return [token for token in range(vocab_size) if bits >> token & 1]


@pytest.mark.parametrize("kind", ["grammar", "grammar and bad words", "budget and bad words"])
def test_drafts_leave_no_trace(worker, kind):
    tokenizer, start = worker
    size = tokenizer.vocab_size
    grammar = NESTED if "grammar" in kind else None
    budget = thought_budget(5, thinking=THINK, place="thought_start", may_call=False, room=99) if not grammar else None
    few = [token for letter in "ab(),c" for token in tokenizer.encode(letter, False)]
    rules = token_filter(None, ["ab", "((("], tokenizer, size, budget) if "words" in kind else None
    rng = random.Random(0)

    def choose(mask):
        tokens = allowed(mask, size)
        return rng.choice([token for token in tokens if token in few] or tokens)

    tried = 0
    for _ in range(4):
        constraint = start(grammar, rules)
        assert isinstance(constraint, Lookahead)
        reply = []
        while len(reply) < 14:
            drafts = []
            while len(drafts) < 3 and constraint.try_draft(token := choose(constraint.mask())):
                drafts.append(token)
                assert constraint.mask() == start(grammar, rules, reply + drafts).mask()
            tried += len(drafts)
            constraint.drop_drafts()
            assert constraint.mask() == start(grammar, rules, reply).mask()
            reply.append(choose(constraint.mask()))
            if constraint.advance(reply[-1]):
                break
    assert tried > 50


def test_a_grammar_that_cannot_go_back_declines_drafts(worker):
    tokenizer, start = worker
    [a] = tokenizer.encode("a", False)
    assert start('start: text "."\ntext: /a*/').try_draft(a)
    assert not start('start: text "."\ntext[max_tokens=3]: /a*/').try_draft(a)


def test_no_grammar_takes_a_draft_after_a_slow_round_of_masks(worker, monkeypatch):
    tokenizer, start = worker
    [a] = tokenizer.encode("a", False)
    slow, quick = (start('start: text "."\ntext: /a*/') for _ in range(2))
    for limit, takes_drafts in (-1.0, False), (60.0, True):
        monkeypatch.setattr(mask_thread, "SLOW_ROUND_SECONDS", limit)
        slow.advance(a)
        slow.mask()
        assert quick.try_draft(a) == takes_drafts


def test_a_draft_that_breaks_the_parser_does_not_end_the_reply(worker):
    tokenizer, start = worker
    a, z = (token for letter in "az" for token in tokenizer.encode(letter, False))
    constraint = start(NESTED, output=[a])
    before = constraint.mask()
    assert constraint.try_draft(z)  # This stands for a legal draft that runs into one of llguidance's limits.
    with pytest.raises(RequestError):
        constraint.mask()
    constraint.drop_drafts()
    assert constraint.mask() == before
    assert not constraint.try_draft(a)
