"""Awkward conversations on templates that are as strict as each family's own: all of it must reach the prompt."""

import random
import re

import pytest

from paged_frontend.chat import formats, sandbox
from paged_frontend.chat.form import Chat, Tool
from paged_frontend.chat.prompting.prompt import Prompter
from paged_frontend.chat.template import ChatTemplate
from paged_inference_engine import RequestError
from tests.frontend.families import Model
from tests.frontend.folders import STYLES, tokenizer_folder

PORT = {"type": "object", "properties": {"port": {"type": "string"}}}
TIDE = {"type": "function", "function": {"name": "tide", "description": "Word0", "parameters": PORT}}


def said(role):
    return lambda text: {"role": role, "content": text}


system, developer, user, assistant = map(said, ["system", "developer", "user", "assistant"])


def calls(*ports, text=""):
    made = [
        {"id": f"call_000{index}", "type": "function", "function": {"name": "tide", "arguments": {"port": port}}}
        for index, port in enumerate(ports)
    ]
    return assistant(text) | {"tool_calls": made}


def result(text, index=0):
    return {"role": "tool", "tool_call_id": f"call_000{index}", "content": text}


CONVERSATIONS = {
    "system and developer": [system("Word1"), developer("Word2"), user("Word3")],
    "late system": [system("Word1"), user("Word2"), assistant("Word3"), system("Word4"), user("Word5")],
    "two user turns": [user("Word1"), user("Word2")],
    "greeting first": [system("Word1"), assistant("Word2"), user("Word3")],
    "tool loop": [system("Word1"), user("Word2"), calls("Word3"), result("Word4")],
    "parallel calls": [user("Word1"), calls("Word2", "Word3"), result("Word4"), result("Word5", 1)],
    "text after a result": [user("Word1"), calls("Word2"), result("Word3"), user("Word4")],
    "two assistant turns": [user("Word1"), assistant("Word2"), assistant("Word3"), user("Word4")],
    "prefill": [system("Word1"), user("Word2"), assistant("Word3")],
    "null content": [user("Word1"), calls("Word2", text=None), result("Word3"), assistant(None), user("Word4")],
    "text beside a call": [user("Word1"), calls("Word3", text="Word2"), result("Word4")],
    "stray result": [user("Word1"), result("Word2")],
    "no user": [system("Word1")],
}
ECHO_ANY_ROLE = "llama3", "granite", "phi", "kimi"  # their models have never seen a developer, so that becomes system
FORMATS = {
    "llama2": (formats.PLAIN, formats.THINK),
    "llama3": (formats.LLAMA, formats.THINK),
    "qwen": (formats.HERMES, formats.THINK),
    "qwen_xml": (formats.QWEN_XML, formats.THINK),
    "distill": (formats.PLAIN, formats.THINK),
    "mistral": (formats.MISTRAL, formats.THINK),
    "ministral": (formats.MISTRAL_ARGS, formats.MISTRAL_THINK),
    "granite": (formats.GRANITE, formats.GRANITE_THINK),
    "phi": (formats.PHI, formats.THINK),
    "gemma": (formats.GEMMA, formats.GEMMA_THINK),
    "glm": (formats.GLM, formats.THINK),
    "hy3": (formats.HY3, formats.HY3_THINK),
    "minimax": (formats.MINIMAX, formats.THINK),
    "deepseek": (formats.DEEPSEEK, formats.THINK),
    "deepseek_fenced": (formats.DEEPSEEK_FENCED, formats.THINK),
    "kimi": (formats.KIMI, formats.THINK),
    "muse": (formats.MUSE, formats.ADDRESSED),
    "harmony": (formats.HARMONY, formats.CHANNELS),
}


def words(value):
    return set(re.findall(r"Word\d+", str(value)))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {style: Model(style, tokenizer_folder(tmp_path_factory.mktemp(style), style)) for style in STYLES}


@pytest.fixture(params=STYLES)
def model(request, models):
    return models[request.param]


def test_the_formats_are_learnt(model):
    prompt = model.prompt(user("Hi"), tools=[TIDE])
    assert (prompt.dialect, prompt.thinking) == FORMATS[model.style]


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_all_reaches_the_prompt_which_is_that_of_transformers_where_that_is_whole(model, name):
    messages, prefill = CONVERSATIONS[name], name == "prefill"
    options = {"continue_final_message": prefill, "add_generation_prompt": not prefill}
    for tools in [], [TIDE]:
        text = model.text(*messages, tools=tools, **options)
        assert words(text) == words([messages, tools]) and "None" not in text
        assert not prefill or text.endswith("Word3")
        try:
            reference = model.reference(*messages, tools=tools or None, **options)
        except Exception:  # the template refuses it as it is
            continue
        theirs = model.tokenizer.decode(reference)
        unknown_role = name == "system and developer" and model.style in ECHO_ANY_ROLE
        no_opening = (model.style, name) in [("distill", "stray result"), ("gemma", "text beside a call")]
        has_foreign_ids = model.style == "kimi" and "<|tool_call_begin|>call_" in theirs
        if words(theirs) == words(text) and not ("None" in theirs or unknown_role or no_opening or has_foreign_ids):
            assert model.tokenizer.encode(text, add_special_tokens=False) == reference


def test_any_order_of_messages_reaches_the_prompt(model):
    rng = random.Random(0)
    makers = [system, developer, user, user, assistant, calls, result, lambda word: calls(f"{word}0", f"{word}00")]
    for _ in range(60):
        messages = [rng.choice(makers)(f"Word{index}") for index in range(1, rng.randint(2, 8))]
        assert words(model.text(*messages, tools=[TIDE])) == words([messages, TIDE]), messages


def test_a_turn_opens_after_a_result(models):
    loop, with_text = CONVERSATIONS["tool loop"], CONVERSATIONS["text beside a call"]
    for tools in [], [TIDE]:
        assert models["distill"].text(*loop, tools=tools).endswith("<|Assistant|><think>\n")
    assert models["gemma"].text(*with_text, tools=[TIDE]).endswith('Word4<|"|>}<tool_response|>')


def test_calls_are_spelt_as_the_template_wants(models):
    text = models["distill"].text(*CONVERSATIONS["text after a result"])
    assert '<|run|>tide\n{"port": "Word2"}<|output|>Word3' in text


def test_only_what_the_template_needs_is_changed(models):
    text = models["qwen_xml"].text(system("A"), user("B"), user("C"), system("D"), calls("E"), result("F"))
    assert " ".join(re.findall(r"<\|im_start\|>(\w+)", text)) == "system user user user assistant user assistant"
    text = models["mistral"].text(system("A"), user("B"), assistant("C"), user("D"), user("E"))
    assert text == "<s>[INST] B[/INST] C</s>[INST] A\n\nD\n\nE[/INST]"


def test_each_result_follows_its_own_call_where_a_message_has_only_one(models):
    text = models["harmony"].text(user("Hi"), calls("Word1", "Word3"), result("Word4", 1), result("Word2"))
    assert re.findall(r"Word\d", text) == ["Word1", "Word2", "Word3", "Word4"]


@pytest.mark.parametrize(
    "style", ["qwen", "qwen_xml", "ministral", "gemma", "harmony", "glm", "hy3", "minimax", "muse"]
)
def test_the_thought_behind_a_call_goes_back_in_the_model_s_own_marks(models, style):
    text = models[style].text(user("Hi"), calls("Oban", text="Word2") | {"reasoning": "Word1"}, result("Noon"))
    assert re.search(re.escape(FORMATS[style][1].begin) + r"\s*Word1", text) and "Word2" in text


def test_earlier_thoughts_may_be_dropped(models):
    harmony, finished = models["harmony"], [calls("Oban", text="Word1"), result("Noon"), assistant("At noon.")]
    assert harmony.tokens(user("Hi"), *finished, user("Thanks")) == harmony.reference(
        user("Hi"), *finished, user("Thanks")
    )
    for style in "distill", "harmony":
        reply = assistant(FORMATS[style][1].write("Word1", "Word2"))
        assert words(models[style].text(user("Hi"), reply, user("Thanks"))) == {"Word2"}


def test_tools_that_a_template_stumbles_over_are_still_shown(models):
    bare = models["harmony"].text(user("Hi"), tools=[{"function": {"name": "tide"}}])
    assert "<|message|>tide: <|end|>" in bare
    odd = TIDE["function"] | {"parameters": {"properties": {"days": {"default": 2}}}}
    assert '"default": 2' in models["harmony"].text(user("Hi"), tools=[{"function": odd}])
    assert '<|tool|>[{"name": "tide"' in models["phi"].text(user("Hi"), tools=[TIDE])


@pytest.mark.parametrize(
    ("style", "last", "fields", "place"),
    [
        ("qwen", user("Say <think>"), {}, "start"),
        ("qwen_xml", user("Hi"), {}, "thought_start"),
        ("qwen_xml", user("Hi"), {"reasoning_effort": "none"}, "start"),
        ("ministral", user("[THINK]"), {}, "start"),
        ("qwen", assistant("<think>\nSo"), {}, "thought"),
        ("qwen", assistant("<think>So</think>It"), {}, "answer"),
        ("distill", assistant("<think>"), {}, "thought_start"),
        ("ministral", assistant("[THINK]So"), {}, "thought"),
        ("gemma", assistant("<|channel>thought\nSo"), {}, "thought"),
        ("harmony", user("Hi"), {}, "start"),
        ("harmony", assistant(""), {}, "answer"),
    ],
)
def test_the_prompt_says_whether_a_thought_is_open(models, style, last, fields, place):
    prefill = last["role"] == "assistant"
    prompt = models[style].prompt(*[user("Hi")] * prefill, last, continue_final_message=prefill, **fields)
    assert prompt.place == place and (not prefill or prompt.text.endswith(last["content"]))


@pytest.mark.parametrize(("written", "place"), [("", "thought_start"), ("Word1", "thought"), (None, "answer")])
def test_a_prefill_keeps_its_own_thought_which_opens_once(model, written, place):
    thinking = FORMATS[model.style][1]
    prefill = thinking.begin + written if written is not None else thinking.write("Word1", "Word2")
    prompt = model.prompt(user("Word3"), assistant(prefill), continue_final_message=True)
    assert words(prompt.text) == words(prefill) | {"Word3"} and prompt.place == place
    if model.style in ("distill", "gemma", "harmony"):  # which would drop it. The others are as in Transformers
        assert prompt.text.endswith(prefill) and prompt.text.count(thinking.begin) == 1


def test_a_prefill_may_close_the_thought_that_the_template_opens(models):
    prompt = models["distill"].prompt(user("Hi"), assistant("So.</think>It"), continue_final_message=True)
    assert prompt.text.endswith("<|Assistant|><think>\nSo.</think>It") and prompt.place == "answer"


def test_an_effort_switches_thinking_on_whatever_the_template_calls_it(models):
    for effort, asked in ("high", True), ("none", False):
        assert ("<think>" in models["granite"].text(user("Hi"), reasoning_effort=effort)) == asked


def with_each_effort(source, tokenizer, efforts):
    prompter = Prompter(ChatTemplate("{{ messages[0].content }}" + source, {}), tokenizer)
    return [prompter.prompt(Chat([user("Hi ")], effort=effort)).text.removeprefix("Hi ") for effort in efforts]


def test_an_effort_reaches_a_template_that_calls_it_a_strength(models):
    source = "{{ reasoning_strength or 'high' }}"
    assert with_each_effort(source, models["muse"].tokenizer, ["none", "medium", None]) == ["low", "medium", "high"]


def test_efforts_suit_a_template_that_takes_any_other_word_for_no_think(models):
    source = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'no_think' }}"
    assert with_each_effort(source, models["hy3"].tokenizer, ["none", "low", "medium"]) == ["no_think", "low", "high"]


def test_a_template_that_takes_tools_for_granted_serves_requests_without(models):
    source = "{% for tool in tools %}{{ tool.function.parameters.type + ' ' + tool.function.name }}{% endfor %}"
    source += "{% for m in messages %}{{ m.content }}{% endfor %}"
    prompter = Prompter(ChatTemplate(source, {}), models["qwen"].tokenizer)
    assert prompter.prompt(Chat([user("Hi")])).text == "Hi"
    nullable = Tool.of("tide", "Word1", {"type": ["object", "null"]}, strict=False)
    assert "Word1" in prompter.prompt(Chat([user("Hi")], [nullable])).text


def test_a_template_that_is_quadratic_is_stopped_and_not_tried_again(models, monkeypatch):
    source = "{{ started() if started }}{% for m in messages %}{{ m.content }}"
    source += "{% for other in messages if other['role'] == 'tool' %}!{% endfor %}{% endfor %}"
    prompter, renderings = Prompter(ChatTemplate(source, {}), models["qwen"].tokenizer), []
    monkeypatch.setattr(sandbox, "MAX_LOOKUPS", 1000)
    with pytest.raises(RequestError, match="too long over these messages"):
        prompter.prompt(Chat([user("a"), assistant("b")] * 20, variables={"started": lambda: renderings.append(1)}))
    assert len(renderings) == 1 and prompter.prompt(Chat([user("a")] * 20)).text == "a" * 20


@pytest.mark.parametrize(
    ("source", "lost"),
    [
        ("{{ messages[-1].content }}", "the user message 'a'"),
        ("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}", "the assistant message 'b'"),
        ("{% for m in messages %}{{ m.content[:50] }}{% endfor %}", "the user message 'aaaa"),
    ],
)
def test_what_cannot_reach_the_prompt_is_named(models, source, lost):
    prompter = Prompter(ChatTemplate(source, {}), models["qwen"].tokenizer)
    with pytest.raises(RequestError, match=f"leaves out {lost}"):
        prompter.prompt(Chat([user("a"), assistant("b"), user("a" * 60)]))


def test_a_template_that_repeats_a_text_for_each_message_is_stopped(models, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_RENDERED", 10_000)
    source = "{% for m in messages %}{{ messages[0].content }}{{ m.content }}{% endfor %}"
    prompter = Prompter(ChatTemplate(source, {}), models["qwen"].tokenizer)
    with pytest.raises(RequestError, match="writes more than 10000 characters"):
        prompter.prompt(Chat([user("a" * 1000), *[assistant("b"), user("a")] * 10]))


def test_a_template_that_copies_a_long_text_for_each_message_is_stopped(models, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_LOOKUPS", 5000)
    source = "{% set s = namespace(all='') %}{% for m in messages %}{% set s.all = s.all ~ m.content %}{% endfor %}"
    prompter = Prompter(ChatTemplate(source + "{{ s.all }}", {}), models["qwen"].tokenizer)
    turns = [assistant("b"), user("a")] * 100
    assert prompter.prompt(Chat([user("a"), *turns])).text == "a" + "ba" * 100
    with pytest.raises(RequestError, match="takes too long"):
        prompter.prompt(Chat([user("a" * 200_000), *turns]))
