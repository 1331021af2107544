"""What a grammar may cost a worker. The parser is llguidance's own, and the tests count or hold up its calls."""

import threading
import time
from concurrent.futures import wait

import pytest
from llguidance import LLMatcher

from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import RequestError
from paged_worker import allowance, mask_thread, matcher
from paged_worker.constraints import Constraints
from paged_worker.grammar import COMPILE_THREADS
from tests.frontend.folders import tokenizer_folder

EOS = 1
PLAIN = "start: /z+/"
SLOW = "start: /z+/ // slow"


class Worker:
    def __init__(self, folder):
        tokenizer = Tokenizer(tokenizer_folder(folder, "qwen"))
        [self.z] = tokenizer.encode("z")
        self._constraints = Constraints(folder, tokenizer.vocab_size, [EOS])
        self.compiles = []
        self.masks = []
        self.refusals = set()
        self.before_compile = self.before_slow_mask = lambda: None

    def prepare(self, grammar, group, output=()):
        return self._constraints.prepare(group=group, grammar=grammar, token_filter=None, output=output)

    def choices(self, grammar, group, count):
        return [future.result() for future in [self.prepare(grammar, group) for _ in range(count)]]

    def step(self, choices):
        """Does what the scheduler does in one step, and returns the choices that were not ended."""
        for call in (lambda choice: choice.advance(self.z), lambda choice: choice.mask()):
            left = []
            for choice in choices:
                try:
                    call(choice)
                    left.append(choice)
                except RequestError as error:
                    assert error.param == "grammar"
                    self.refusals.add(str(error))
            choices = left
        return choices


@pytest.fixture
def worker(tmp_path, monkeypatch):
    worker = Worker(tmp_path)

    class Watched:
        def __init__(self, parser, grammar):
            self._parser = parser
            self._grammar = grammar

        def __getattr__(self, name):
            return getattr(self._parser, name)

        def deep_copy(self):
            return Watched(self._parser.deep_copy(), self._grammar)

        def compute_bitmask(self):
            worker.masks.append(self._grammar)
            if self._grammar == SLOW:
                worker.before_slow_mask()
            return self._parser.compute_bitmask()

    def compile(tokenizer, grammar, **options):
        worker.compiles.append(grammar)
        worker.before_compile()
        return Watched(LLMatcher(tokenizer, grammar, **options), grammar)

    monkeypatch.setattr(matcher, "LLMatcher", compile)
    return worker


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def test_a_grammar_that_is_slow_from_the_start_is_refused_after_one_mask_for_all_choices(worker):
    grammar = "start: " + '"z"? ' * 13_000
    futures = [worker.prepare(grammar, "request") for _ in range(64)]
    assert all(isinstance(future.exception(), RequestError) for future in futures)
    assert worker.compiles == worker.masks == [grammar]


def test_choices_that_come_late_share_the_compile_and_the_first_mask(worker):
    choices = [worker.prepare(PLAIN, "request").result() for _ in range(3)]
    assert len({choice.mask() for choice in choices}) == 1
    assert worker.compiles == worker.masks == [PLAIN]
    choices[0].advance(worker.z)
    assert choices[0].mask() != choices[1].mask()


def test_nothing_is_compiled_for_a_client_that_has_left(worker):
    gate = threading.Event()
    worker.before_compile = lambda: gate.wait(30)
    futures = [worker.prepare(f'start: "{number}"', str(number)) for number in range(COMPILE_THREADS + 1)]
    assert futures.pop().cancel()
    gate.set()
    wait([*futures, worker.prepare(PLAIN, "later")])
    assert len(worker.compiles) == COMPILE_THREADS + 1 and f'start: "{COMPILE_THREADS}"' not in worker.compiles


def test_all_choices_of_a_request_share_one_allowance(worker):
    """Each of these masks would be within the allowance of a request with one choice."""
    slow = worker.choices(SLOW, "many", 64)
    others = worker.choices(PLAIN, "other", 2) + worker.choices(SLOW, "single", 1)
    worker.before_slow_mask = lambda: burn(0.02)
    worker.masks.clear()
    assert worker.step(slow + others) == others
    affordable = (allowance.DEBT_SECONDS + 64 * allowance.DEBT_SECONDS_PER_CHOICE) / 0.02
    assert worker.masks.count(SLOW) <= affordable + 2
    assert worker.refusals == {allowance.TOO_SLOW}
    assert worker.step(others) == others


def test_requests_that_would_each_be_within_their_allowance_do_not_add_up(worker, monkeypatch):
    monkeypatch.setattr(allowance, "SHARED_STEP_SECONDS", allowance.STEP_SECONDS)
    monkeypatch.setattr(allowance, "DEBT_SECONDS", 0.05)
    alone = worker.choices(SLOW, "alone", 1)
    crowd = [worker.choices(SLOW, f"crowd {number}", 1)[0] for number in range(8)]
    others = worker.choices(PLAIN, "other", 2)
    worker.before_slow_mask = lambda: burn(0.02)
    for _ in range(6):
        assert worker.step(alone) == alone
    for _ in range(6):
        crowd = [choice for choice in worker.step(crowd + others) if choice not in others]
    assert len(crowd) <= 1
    assert worker.step(others) == others
    assert worker.refusals == {allowance.TOO_SLOW}


def test_a_step_in_which_many_requests_turn_slow_at_once_ends_the_youngest(worker, monkeypatch):
    monkeypatch.setattr(mask_thread, "LONGEST_STEP_SECONDS", 0.1)
    older = worker.choices(PLAIN, "older", 2)
    crowd = [worker.choices(SLOW, f"crowd {number}", 1)[0] for number in range(64)]
    worker.before_slow_mask = lambda: burn(0.05)
    left = worker.step(older + crowd)
    assert 2 < len(left) < 34 and left == (older + crowd)[: len(left)]
    assert worker.refusals == {allowance.TOO_MANY}


def test_many_choices_with_ordinary_masks_are_never_ended(worker):
    choices = worker.choices(PLAIN, "request", 128)
    for _ in range(50):
        assert worker.step(choices) == choices


def test_a_step_does_not_wait_for_the_end_of_a_slow_mask(worker):
    slow = worker.choices(SLOW, "slow", 2)
    others = worker.choices(PLAIN, "other", 8)
    released = threading.Event()
    ended = threading.Event()

    def spin():
        deadline = time.monotonic() + 30
        while not released.is_set() and time.monotonic() < deadline:
            pass
        ended.set()

    worker.before_slow_mask = spin
    try:
        assert worker.step(slow + others) == others
        assert worker.step(others) == others
        assert not ended.is_set()
    finally:
        released.set()


def test_long_forced_text_is_ended(worker):
    """No frontend writes this grammar, whose every mask looks through all of the text."""
    with pytest.raises(RequestError, match="too slow"):
        choice = worker.prepare(f'start: "{"z" * 400_000}"', "request").result()
        for _ in range(1000):
            choice.advance(worker.z)
            choice.mask()


def test_a_long_reply_resumes_with_one_mask(worker):
    choice = worker.prepare('start: /z{3000}/ "~"', "request", [worker.z] * 3000).result()
    assert int.from_bytes(choice.mask(), "little").bit_count() == 1
    assert len(worker.masks) == 2
