"""Thinking budgets, against a model that would think for ever."""

import pytest

from paged_common.text.tokenizer import Tokenizer
from paged_frontend.chat.form import Chat, OutputFormat
from paged_frontend.chat.formats import ADDRESSED, CHANNELS, GEMMA_THINK, HARMONY, HERMES, MISTRAL_THINK, THINK
from paged_frontend.chat.grammars.reply import chat_grammar
from paged_frontend.chat.prompting.prompt import Prompt
from paged_frontend.jobs.token_filter import thought_budget, token_filter
from paged_inference_engine import Engine, EngineConfig, Request, Sampling
from paged_worker.constraints import Constraints
from tests.checkpoints import tiny_checkpoint
from tests.frontend.folders import tokenizer_folder

EOS = 1
DIALECTS = {
    "qwen": THINK,
    "ministral": MISTRAL_THINK,
    "gemma": GEMMA_THINK,
    "harmony": CHANNELS,
    "muse": ADDRESSED,
    "llama3": THINK,  # Here each tag takes several tokens,
    "llama2": THINK,  # and here they are SentencePiece's.
}


class Model:
    def __init__(self, folder, style):
        self.thinking = DIALECTS[style]
        self.tokenizer = Tokenizer(tokenizer_folder(folder, style))
        self.constraints = Constraints(folder, self.tokenizer.vocab_size, [EOS])
        self.closing = self.thinking.end
        if self.thinking.has_headers:
            self.closing += self.thinking.gap + self.thinking.answer_begin

    def tokens(self, text):
        """Encodes a text as it would be written in the middle of a reply."""
        anchor = self.tokenizer.encode("\n", False)
        return self.tokenizer.encode(f"\n{text}", False)[len(anchor) :]

    def text(self, tokens):
        return b"".join(map(self.tokenizer.token_bytes, tokens)).decode()

    def starter(self, budget, place="thought_start", grammar=None, bad_words=(), may_call=False):
        """Returns a function that makes the constraint for a reply so far, as a worker does to start or resume one."""
        described = thought_budget(budget, thinking=self.thinking, place=place, may_call=may_call, room=1000)
        rules = token_filter(None, bad_words, self.tokenizer, self.tokenizer.vocab_size, described)

        def start(output=()):
            return self.constraints.prepare(group="", grammar=grammar, token_filter=rules, output=output).result()

        return start

    def allowed(self, constraint):
        mask = constraint.mask()
        bits = -1 if mask is None else int.from_bytes(mask, "little")
        return [token for token in range(self.tokenizer.vocab_size) if bits >> token & 1]

    def write(self, start, wanted, forced=40):
        """Writes `wanted` while it may, and then up to `forced` tokens that are forced. Every step is also resumed."""
        constraint = start()
        output = []
        for token in [*wanted, *[None] * forced]:
            allowed = self.allowed(constraint)
            assert allowed == self.allowed(start(output))
            if token not in allowed:
                if len(allowed) > 1:
                    break
                [token] = allowed
            constraint.advance(token)
            output.append(token)
            if self.text(output).endswith(self.closing):
                break
        return output

    def grammar(self, place):
        chat = Chat([], tool_choice="none", output=OutputFormat("choice", ["yes", "no"], "format"))
        dialect = HARMONY if self.thinking.channels else HERMES
        prompt = Prompt(text="", dialect=dialect, thinking=self.thinking, place=place, continues=False)
        return chat_grammar(chat, prompt, self.tokenizer)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {style: Model(tmp_path_factory.mktemp(style), style) for style in DIALECTS}


@pytest.fixture(params=DIALECTS)
def model(request, models):
    return models[request.param]


@pytest.mark.parametrize("budget", [0, 1, 7])
@pytest.mark.parametrize("place", ["start", "thought_start", "thought"])
def test_a_thought_is_closed_after_exactly_its_budget(model, place, budget):
    opening = model.tokens(model.thinking.begin) if place == "start" else []
    thought = model.tokens("z") * 20
    output = model.write(model.starter(budget, place), opening + thought)
    kept = opening + thought[:budget]
    assert output[: len(kept)] == kept and model.text(output[len(kept) :]) == model.closing
    assert model.starter(budget, place)(output).mask() is None


def test_the_answer_after_a_forced_closing_follows_its_grammar(model):
    start = model.starter(5, grammar=model.grammar("thought_start"), bad_words=["yes", model.thinking.end])
    output = model.write(start, model.tokens("z") * 20)
    assert model.text(output) == "z" * 5 + model.closing
    constraint = start(output)
    answer = model.tokens("no" if model.thinking.has_headers else model.thinking.gap + "no")
    for token in answer:
        assert token in model.allowed(constraint) and model.tokens("z")[0] not in model.allowed(constraint)
        constraint.advance(token)
    assert model.allowed(constraint) == [EOS] and constraint.advance(EOS)


def test_bad_words_hold_inside_the_thought(model):
    constraint = model.starter(2, bad_words=["z"])()
    assert model.tokens("z")[0] not in model.allowed(constraint)


def test_a_thought_that_ends_in_time_and_a_reply_with_none_are_left_alone(model):
    long_answer = model.tokens("z") * 40
    thought = model.tokens(model.thinking.begin + "zz" + model.closing)
    for wanted in thought + long_answer, model.tokens(model.thinking.answer_begin) + long_answer:
        constraint = model.starter(30, "start")()
        for token in wanted:
            assert constraint.mask() is None
            constraint.advance(token)


@pytest.mark.parametrize("style", ["llama3", "llama2"])
def test_a_closing_that_the_model_has_begun_is_completed(models, style):
    model = models[style]
    wanted = model.tokens("zz</thi")
    output = model.write(model.starter(len(wanted), grammar=model.grammar("thought_start")), wanted)
    assert model.text(output) == "zz</think>"


@pytest.mark.parametrize("budget", range(1, 10))
def test_a_thought_is_never_cut_inside_a_character(model, budget):
    """The model writes wide characters, one byte to a token, for as long as it may begin one."""
    constraint = model.starter(budget, grammar=model.grammar("thought_start"))()
    characters = [model.tokens(character) for character in "😀語éz"]
    output = []
    while len(output) < budget:
        allowed = model.allowed(constraint)
        for token in next(tokens for tokens in characters if tokens[0] in allowed):
            assert token in model.allowed(constraint)
            constraint.advance(token)
            output.append(token)
    assert len(output) == budget and model.allowed(constraint) == model.tokens(model.closing)[:1]


def test_the_analysis_messages_of_gpt_oss_share_one_budget(models):
    model = models["harmony"]
    first = CHANNELS.begin + "zzz" + CHANNELS.end + CHANNELS.gap + CHANNELS.begin
    output = model.write(model.starter(5, "start"), model.tokens(first + "z" * 9))
    assert model.text(output) == first + "zz" + model.closing


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>analysis ",
        "<|channel|> analysis<|message|>",
        "<|channel|>analysis code<|message|>",
        "<|start|>assistant<|channel|><|channel|>analysis<|message|>",
        "analysis<|message|>",
        "<|channel|>analysis<|message|>to=<|end|><|channel|>analysis<|message|>",
    ],
)
def test_a_malformed_header_does_not_escape_the_budget(models, header):
    model = models["harmony"]
    output = model.write(model.starter(5, "start"), model.tokens(header) + model.tokens("z") * 30)
    assert model.text(output).endswith("z" + model.closing)


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>analysis to=functions.write<|constrain|>json<|message|>",
        " to=functions.write<|channel|>analysis<|message|>",
        "<|channel|>analysis<|channel|>final<|message|>",
        "<|channel|>final<|message|>My analysis is that ",
    ],
)
def test_a_call_or_an_answer_whose_header_says_analysis_is_not_cut(models, header):
    model = models["harmony"]
    constraint = model.starter(5, "start")()
    for token in model.tokens(header) + model.tokens("z") * 300:
        assert constraint.mask() is None
        constraint.advance(token)


def test_gpt_oss_may_call_a_tool_after_the_closing_but_not_think_again(models):
    model = models["harmony"]
    start = model.starter(1, may_call=True)
    header = model.tokens("z<|end|><|start|>assistant<|channel|>")
    assert model.allowed(start(header)) == sorted([model.tokens("final")[0], model.tokens("commentary")[0]])
    assert start(header + model.tokens("commentary")).mask() is None


def test_a_call_that_a_grammar_allows_inside_a_thought_is_not_broken(models):
    model = models["qwen"]
    start = model.starter(2, grammar='start: /z*/ "(" /[a-c]+/ ")"')
    wanted = model.tokens("z(abc)")
    assert model.write(start, wanted, forced=0) == wanted


@pytest.mark.parametrize(
    ("tokens", "place", "binds"),
    [
        (None, "start", False),
        (5, "answer", False),
        (99, "start", False),
        (98, "start", True),
        (100, "thought_start", False),
        (99, "thought_start", True),
    ],
)
def test_a_budget_that_cannot_bind_makes_no_constraint(models, tokens, place, binds):
    tokenizer = models["qwen"].tokenizer
    budget = thought_budget(tokens, thinking=THINK, place=place, may_call=False, room=100)
    assert (token_filter(None, [], tokenizer, tokenizer.vocab_size, budget) is not None) == binds


def test_the_engine_closes_each_thought_of_a_batch_at_its_own_budget(models, tmp_path):
    """The bias makes the model write one letter for ever, which n-gram drafts would run past the budget."""
    model = models["llama3"]
    [z] = model.tokens("z")
    folder = tiny_checkpoint(tmp_path / "model", vocab_size=model.tokenizer.vocab_size)
    engine = Engine.load(folder, EngineConfig(device="cpu", num_blocks=32, warmup=False, speculative_tokens=3))
    constraints = {
        "3": model.starter(3)(),
        "6": model.starter(6, grammar=model.grammar("thought_start"))(),
        "none": None,
    }
    sampling = Sampling(max_tokens=16, temperature=0, logit_bias={z: 100})
    replies = {id: [] for id in constraints}
    for id, constraint in constraints.items():
        engine.add(Request(id=id, tokens=[z] * 4, sampling=sampling, constraint=constraint))
    while engine.busy:
        for update in engine.step():
            replies[update.id] += update.tokens
    engine.close()
    assert engine.stats().accepted_tokens > 12  # The request without a budget has no more than that.
    assert model.text(replies["3"]).startswith("zzz</think>z")
    assert model.text(replies["6"]).startswith("zzzzzz</think>\n\n")
    assert replies["none"] == [z] * 16
