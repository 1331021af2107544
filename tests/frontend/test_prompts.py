"""Chat prompts against Transformers', and what templates need put right."""

import json
from datetime import datetime

import pytest
from transformers import AutoTokenizer

from paged_common.sources.model_files import fetch_model
from paged_common.text.tokenizer import Tokenizer
from paged_frontend.chat.template import ChatTemplate
from paged_frontend.routes.openai.responses import ResponsesRequest
from paged_inference_engine import RequestError, SetupError
from tests.frontend.families import Model
from tests.frontend.folders import TEMPLATES, tokenizer_folder
from tests.frontend.scripted import REPEAT_LAST

SYSTEM = {"role": "system", "content": "Be brief. "}
USER = {"role": "user", "content": "Größe <5?\n😀"}
ASSISTANT = {"role": "assistant", "content": "No."}
TOOL = {"function": {"parameters": {"type": "object"}, "name": "move", "description": "größe <5"}, "type": "function"}
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "content": "moved"}


def calling(arguments, id="abcdefghi"):
    call = {"id": id, "type": "function", "function": {"name": "move", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.fixture(scope="module", params=["llama3", "qwen", "mistral", "smollm2"])
def model(request, tmp_path_factory):
    if request.param == "smollm2":
        return Model(request.param, fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False))
    return Model(request.param, tokenizer_folder(tmp_path_factory.mktemp("model"), request.param))


def test_prompts_equal_those_of_transformers(model):
    for messages in [USER], [SYSTEM, USER, ASSISTANT, USER]:
        assert model.tokens(*messages) == model.reference(*messages)
    off = {"enable_thinking": False}
    assert model.tokens(USER, chat_template_kwargs=off) == model.reference(USER, **off)
    assert model.tokens(USER, reasoning_effort="none") == model.reference(USER, **off)


def test_tools_and_calls_are_rendered(model):
    arguments = {"z": "größe <5", "a": 1}
    messages = USER, calling(json.dumps(arguments)), RESULT
    text = model.text(*messages, tools=[TOOL])
    assert '{"z": "größe <5", "a": 1}' in text and '"description": "größe <5"' in text and "moved" in text
    assert "None" not in text
    if model.style != "smollm2":  # whose template knows no tools
        expected = model.reference(USER, calling(arguments) | {"content": ""}, RESULT, tools=[TOOL])
        assert model.tokens(*messages, tools=[TOOL]) == expected


def test_history_as_clients_send_it(model):
    assert model.text(USER, ASSISTANT | {"tool_calls": [], "parsed": None}, USER) == model.text(USER, ASSISTANT, USER)
    assert model.text(SYSTEM | {"role": "developer"}, USER) == model.text(SYSTEM, USER)
    assert model.text(USER | {"content": [{"type": "text", "text": USER["content"]}]}) == model.text(USER)
    twice = calling("{}") | {"tool_calls": calling("{}")["tool_calls"] * 2}
    assert model.text(USER, twice, RESULT, RESULT).count('"move"') == 2
    long_id = "call_0123456789abcdef"
    assert "{broken" in model.text(USER, calling("{broken", long_id), RESULT | {"tool_call_id": long_id})
    text = model.text(SYSTEM, SYSTEM | {"content": "Second."}, USER, ASSISTANT, SYSTEM | {"content": "Third."}, USER)
    assert all(word in text for word in ("brief", "Second", "Third"))


def test_the_last_message_can_be_continued(model):
    options = {"continue_final_message": True, "add_generation_prompt": False}
    for messages in [USER, ASSISTANT], [USER, ASSISTANT | {"content": "It is "}], [USER]:
        assert model.tokens(*messages, continue_final_message=True) == model.reference(*messages, **options)


@pytest.fixture
def folder(tmp_path):
    return tokenizer_folder(tmp_path, "llama3")


def test_one_bos_in_a_chat_and_one_in_a_completion(folder):
    model = Model("llama3", folder)
    assert model.tokens(USER).count(0) == model.tokenizer.encode("sky").count(0) == 1
    assert f"Year: {datetime.now().year}\n" in model.text(USER)


def test_the_override_beats_the_file_which_beats_the_config(folder):
    named = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": "config"}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    (folder / "chat_template.jinja").write_text("file")
    tokenizer = Tokenizer(folder)
    assert ChatTemplate.load(folder, tokenizer, "{{ 'text' }}").render([]) == "text"
    assert ChatTemplate.load(folder, tokenizer).render([]) == "file"
    (folder / "chat_template.jinja").unlink()
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tool file")
    template = ChatTemplate.load(folder, tokenizer)
    assert (template.render([]), template.for_tools.render([])) == ("config", "tool file")
    with pytest.raises(SetupError, match=r"missing\.jinja"):
        ChatTemplate.load(folder, tokenizer, "missing.jinja")
    (folder / "empty.jinja").touch()
    with pytest.raises(SetupError, match="is empty"):
        ChatTemplate.load(folder, tokenizer, folder / "empty.jinja")
    with pytest.raises(SetupError, match="line 2"):
        ChatTemplate.load(folder, tokenizer, "\n{% if %}")


def test_tools_select_the_template_named_tool_use(folder):
    named = {"default": "{{ messages[0].content }}", "tool_use": (TEMPLATES / "qwen.jinja").read_text()}
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = [{"name": name, "template": source} for name, source in named.items()]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").unlink()
    model = Model("hermes", folder)
    assert model.tokens(USER, tools=[TOOL]) == model.reference(USER, tools=[TOOL])
    assert model.tokens(USER, tools=[TOOL], tool_choice="none") == model.reference(USER)
    assert model.text(USER, ASSISTANT, continue_final_message=True) == USER["content"] + ASSISTANT["content"]


def test_a_tokenizer_as_transformers_saves_and_reads_it(tmp_path, folder):
    reference = AutoTokenizer.from_pretrained(folder, sep_token="<|python_tag|>")
    plain = REPEAT_LAST + "{{ sep_token }}{{ documents is none }}<|late|>"
    reference.chat_template = {"default": plain, "tool_use": REPEAT_LAST + "{{ tools }}"}
    reference.save_pretrained(saved := tmp_path / "saved")
    config = json.loads((saved / "tokenizer_config.json").read_text())
    config["added_tokens_decoder"] = {len(reference): {"content": "<|late|>", "special": True}}  # not in tokenizer.json
    (saved / "tokenizer_config.json").write_text(json.dumps(config))
    model = Model("hermes", saved)
    assert model.tokens(USER) == model.reference(USER) and model.tokens(USER)[-1] == len(reference)
    assert "'name': 'move'" in model.text(USER, tools=[TOOL])


@pytest.mark.parametrize("settings", [{"legacy": False}, {"legacy": True}, {"add_prefix_space": False}])
def test_an_older_llama_2_tokenizer_finds_its_special_tokens_in_a_second_turn(tmp_path, settings):
    path = tokenizer_folder(tmp_path, "llama2") / "tokenizer.json"
    spec = json.loads(path.read_text())
    spaces = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    spec |= {"normalizer": {"type": "Sequence", "normalizers": spaces}, "pre_tokenizer": None}
    spec["added_tokens"] = [token | {"normalized": True} for token in spec["added_tokens"]]
    path.write_text(json.dumps(spec))
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | settings))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    model = Model("llama2", tmp_path)
    assert model.tokens(USER, ASSISTANT, USER) == model.reference(USER, ASSISTANT, USER)
    assert model.tokens(USER, ASSISTANT, USER).count(0) == 2


def test_the_items_of_one_assistant_turn_are_one_message(folder):
    model = Model("qwen", tokenizer_folder(folder, "qwen"))
    call = {"type": "function_call", "call_id": "abcdefghi", "name": "move", "arguments": "{}"}
    items = [USER, {"type": "reasoning", "summary": "Hm."}, ASSISTANT, call, ASSISTANT | {"content": "Or yes."}]
    text = model.prompter.prompt(ResponsesRequest.model_validate({"input": items}).chat()).text
    assert text == model.text(USER, calling("{}") | {"content": "No.\nOr yes.", "reasoning": "Hm."})
    output = {"type": "function_call_output", "call_id": "abcdefghi", "output": "moved"}
    assert ResponsesRequest.model_validate({"input": [call, output]}).chat().messages[-1] == RESULT


def test_files_saved_on_windows(folder):
    expected = Model("llama3", folder).tokens(SYSTEM, USER)
    for path in folder.iterdir():
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert Model("llama3", folder).tokens(SYSTEM, USER) == expected


def test_a_template_stays_in_its_sandbox():
    for reach in "messages.__class__.__mro__", "namespace().__class__.__mro__", "namespace(a=messages).a.pop()":
        with pytest.raises(RequestError, match="unsafe"):
            ChatTemplate("{{ " + reach + " }}", {}).render([USER])
    template = ChatTemplate((TEMPLATES / "qwen.jinja").read_text(), {})
    with pytest.raises(RequestError, match="cannot set messages"):
        template.render([USER], variables={"messages": []})
