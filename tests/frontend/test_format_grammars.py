"""The grammars for response formats, as the worker enforces them."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest

from paged_frontend.chat.form import Chat, OutputFormat
from paged_frontend.chat.grammars.reply import output_grammar
from paged_frontend.chat.grammars.schemas import MAX_REF_NESTING, MAX_WIDTH
from paged_inference_engine import RequestError
from paged_worker.grammar import Grammars
from tests.frontend.grammar_families import ANSWER, EOS, FREE, REQUIRED, allowed


@pytest.mark.parametrize("name", ["qwen", "ministral", "gemma", "harmony"])
def test_a_model_may_think_first(families, name):
    family, chat = families[name], replace(FREE, output=ANSWER)
    text = family.thinking.write("\nHm.\n", '{"x": 3}')
    assert family.allows(chat, text) and family.allows(chat, text.partition("Hm")[2], "thought")
    assert family.read(chat, family.written(text)) == [("reasoning", "Hm."), ("text", '{"x": 3}')]
    assert family.allows(FREE, family.thinking.write("Hm.", "Hello."))
    assert not family.allows(chat, family.thinking.write("Hm.", "Hello."))


def test_a_thought_that_the_prompt_opened_can_be_closed_without_a_token_for_it(families):
    assert families["llama3"].allows(Chat([], output=ANSWER), 'Hm.</think>\n\n{"x": 3}', "thought_start")


@pytest.mark.parametrize(
    ("chat", "text", "read"),
    [
        (Chat([], output=ANSWER), ' {"x": 3}', ("text", '{"x": 3}')),
        (Chat([], output=OutputFormat("choice", ["very", " red"], "p")), " very", ("text", "very")),
        (Chat([], output=OutputFormat("choice", ["very", " red"], "p")), "  red", ("text", " red")),
        (REQUIRED, ' [{"name": "ping", "arguments": {}}]', ("ping", {})),
        (FREE, ' [{"name": "ping", "arguments": {}}]', ("ping", {})),
    ],
)
def test_a_sentencepiece_model_may_start_with_its_space(families, chat, text, read):
    family = families["llama2"]
    assert family.allows(chat, text) and family.read(chat, family.written(text)) == [read]
    assert chat is FREE or not family.allows(chat, " red")


def test_a_pad_token_beyond_the_embedding_does_not_rule_grammars_out(families):
    family = families["qwen"]
    grammars = Grammars(family.folder, family.tokenizer.vocab_size - 1, [EOS])
    assert allowed(grammars.compile('start: "~"').result()) == family.written("~")


def test_a_string_under_a_schema_may_write_any_character_by_its_number(families):
    chat = Chat([], output=replace(ANSWER, value={"type": "string", "maxLength": 2}))
    assert families["qwen"].allows(chat, r'"\u00f6\ud83d\ude00"')
    assert not families["qwen"].allows(chat, r'"\u00f6\u00f6\u00f6"')
    assert not families["qwen"].allows(chat, r'"\ud83d"')


def test_a_long_list_of_choices(families):
    chat = Chat([], output=OutputFormat("choice", [f"item {n * 7919}" for n in range(12_000)], "p"))
    assert families["qwen"].allows(chat, "item 7919") and not families["qwen"].allows(chat, "item 7918")


def test_a_format_may_spell_a_special_token(families):
    family, output = families["qwen"], OutputFormat("regex", r"a<\|im_end\|>b", "structured_outputs")
    for grammar in output_grammar(output, family.tokenizer), family.grammar(Chat([], output=output)):
        constraint, tokens = family.grammars.compile(grammar).result(), []
        while not constraint.advance(token := allowed(constraint)[0]):
            tokens.append(token)
        assert family.tokenizer.decode(tokens, skip_special_tokens=True) == "a<|im_end|>b"


def test_a_choice_may_hold_any_character(families):
    family, text = families["qwen"], "".join(map(chr, [*range(256), 0x2028, 0xFEFF, 0x1F600]))
    chat = Chat([], tool_choice="none", output=OutputFormat("choice", [f"a{text}", "b"], "structured_outputs"))
    assert family.allows(chat, f"a{text}") and not family.allows(chat, f"a{text[:-1]}")


def test_bounds_beyond_doubles_are_kept(families):
    family, low, high = families["qwen"], 2**53 + 1, 2**63 - 1
    bounded = {"type": "integer", "minimum": low, "maximum": high}
    chat = Chat([], output=OutputFormat("json", {"properties": {"const": bounded}}, "response_format"))
    for number, fits in (low - 1, False), (low + 1, True), (high - 1023, True), (high + 1, False):
        assert family.allows(chat, f'{{"const": {number}}}') == fits


def test_the_bounds_of_an_int64_compile(families):
    int64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    assert families["qwen"].allows(Chat([], output=OutputFormat("json", int64, "p")), "-5")


def test_the_widest_object_is_enforced(families):
    schema = {"type": "object", "properties": {f"p{i}": {} for i in range(MAX_WIDTH)}, "additionalProperties": False}
    assert families["qwen"].allows(Chat([], output=OutputFormat("json", schema, "p")), '{"p0": 1, "p999": 2}')


def test_random_output_validates_though_resumed_at_every_token(families):
    family, rng = families["mistral"], random.Random(0)
    schema = {"type": "array", "items": {"anyOf": [ANSWER.value, {"type": "string", "maxLength": 3}]}, "maxItems": 3}
    grammar = output_grammar(OutputFormat("json", schema, "response_format"), family.tokenizer)
    for _ in range(20):
        output = []
        while EOS not in output:
            output.append(rng.choice(allowed(family.grammars.compile(grammar, output).result())))
        jsonschema.validate(json.loads(family.tokenizer.decode(output[:-1])), schema)
    with pytest.raises(RequestError):
        family.grammars.compile(grammar, family.tokenizer.encode("sky", False)).result()


@pytest.mark.parametrize(
    ("link", "objects"),
    [(lambda ref: ref, 1), (lambda ref: {"allOf": [ref, {}]}, 2), (lambda ref: {"items": ref}, 2)],
)
def test_a_chain_of_refs_cannot_overflow_the_stack(families, link, objects):
    def chain(length):
        definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)} | {f"d{length}": {}}
        return OutputFormat("json", {"$ref": "#/$defs/d0", "$defs": definitions}, "response_format")

    assert output_grammar(chain((MAX_REF_NESTING - 2) // objects), families["qwen"].tokenizer)
    with pytest.raises(RequestError, match=r"\$ref"):
        output_grammar(chain(3000), families["qwen"].tokenizer)


def test_long_forced_text_does_not_hold_up_the_step_loop(families):
    family = families["llama3"]
    huge = output_grammar(OutputFormat("regex", "((a{1000}){1000}){1000}", "structured_outputs"), family.tokenizer)
    assert family.tokenizer.encode("a", False)[0] in allowed(family.grammars.compile(huge).result())
