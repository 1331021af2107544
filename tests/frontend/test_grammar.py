"""The grammars that the frontend writes, as the worker enforces them, for each family's special tokens."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest
from llguidance import LLMatcher

from paged_common.tokenizer import Tokenizer
from paged_frontend.chat.dialects import HERMES, LLAMA, MISTRAL, MISTRAL_ARGS, PLAIN
from paged_frontend.chat.form import Chat, OutputFormat, Tool
from paged_frontend.chat.grammar import chat_grammar, output_grammar
from paged_frontend.chat.schemas import MAX_REF_NESTING, MAX_WIDTH
from paged_inference_engine import RequestError
from paged_worker import grammar as worker
from paged_worker.grammar import Grammars
from tests.frontend.folders import tokenizer_folder

EOS = 1
POINT = {"type": "object", "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 9}}, "required": ["x"]}
TOOLS = [Tool.of("ping", None, None, True), Tool.of("move", None, POINT, True)]
ANSWER = OutputFormat("json", POINT | {"additionalProperties": False}, "response_format")
FAMILIES = [("qwen", HERMES), ("llama3", HERMES), ("llama3", LLAMA), ("mistral", MISTRAL), ("mistral", MISTRAL_ARGS)]


class Family:
    def __init__(self, folder, style, dialect):
        self.tokenizer, self.dialect = Tokenizer(tokenizer_folder(folder, style)), dialect
        self.grammars = Grammars(folder, self.tokenizer.vocab_size + 7, [EOS])

    def allows(self, chat, text, in_thought=False):
        constraint = self.grammars.compile(
            chat_grammar(chat, TOOLS, self.dialect, self.tokenizer.added_ids, in_thought)
        ).result()
        for token in [*self.tokenizer.encode("\n" + text)[len(self.tokenizer.encode("\n")) :], EOS]:
            if token not in allowed(constraint):
                return False
            done = constraint.advance(token)
        return done


def allowed(constraint):
    bits = int.from_bytes(constraint.mask(), "little")
    return [token for token in range(bits.bit_length()) if bits >> token & 1]


@pytest.fixture(scope="module", params=[*FAMILIES, ("llama3", PLAIN)])
def family(request, tmp_path_factory):
    return Family(tmp_path_factory.mktemp("family"), *request.param)


def test_required_allows_only_valid_calls(family):
    chat, write = Chat([], tool_choice="required"), family.dialect.write
    both = write([("ping", "{}"), ("move", '{"x": 3}')])
    assert family.allows(chat, both)
    assert not family.allows(replace(chat, parallel=False), both)
    assert family.allows(chat, write([("ping", "{}")] * 5)) == (family.dialect is not PLAIN)
    for wrong in "Hello.", "", write([("move", "{}")]), write([("ping", '{"x": 3}')]), write([("other", "{}")]):
        assert not family.allows(chat, wrong)


def test_strict_auto_allows_prose_or_valid_calls(family):
    chat, write = Chat([]), family.dialect.write
    assert family.allows(chat, 'Hello <b> [1] {"x": 1}\n')
    assert family.allows(chat, write([("move", '{"x": 3}'), ("ping", "{}")]))
    assert not family.allows(chat, write([("move", '{"x": "three"}')]))
    if not family.dialect.bare:
        assert family.allows(chat, "One moment.\n" + write([("ping", "{}")]))
        assert not family.allows(chat, "One moment.\n" + write([("move", "{}")]))


def test_a_format_leaves_the_tools_usable(family):
    chat = Chat([], output=ANSWER)
    assert family.allows(chat, '{"x": 3}')
    assert family.allows(chat, family.dialect.write([("ping", "{}")]))
    assert not family.allows(chat, "Hello.")
    any_json = Chat([], output=OutputFormat("json", {}, "response_format"))
    assert family.allows(any_json, '{"name": "Bob"}') and family.allows(any_json, '[{"name": "pin"}]')


def test_a_model_may_think_first(tmp_path):
    family = Family(tmp_path, "qwen", HERMES)
    assert family.allows(Chat([], output=ANSWER), '<think>\nHm.\n</think>\n\n{"x": 3}')
    assert family.allows(Chat([], output=ANSWER), 'Hm.</think>\n\n{"x": 3}', in_thought=True)
    assert family.allows(Chat([]), "<think>\nHm.\n</think>\n\nHello.")
    assert not family.allows(Chat([], output=ANSWER), "<think>\nHm.\n</think>\n\nHello.")


def test_a_format_may_spell_a_special_token(tmp_path):
    family = Family(tmp_path, "qwen", HERMES)
    added, output = family.tokenizer.added_ids, OutputFormat("regex", r"a<\|im_end\|>b", "structured_outputs")
    for grammar in output_grammar(output, added), chat_grammar(Chat([], output=output), [], HERMES, added, False):
        constraint, tokens = family.grammars.compile(grammar).result(), []
        while not constraint.advance(token := allowed(constraint)[0]):
            tokens.append(token)
        assert family.tokenizer.decode(tokens, skip_special_tokens=True) == "a<|im_end|>b"


def test_a_choice_may_hold_any_character(tmp_path):
    family, text = Family(tmp_path, "qwen", HERMES), "".join(map(chr, [*range(256), 0x2028, 0xFEFF, 0x1F600]))
    chat = Chat([], tool_choice="none", output=OutputFormat("choice", [f"a{text}", "b"], "structured_outputs"))
    assert family.allows(chat, f"a{text}") and not family.allows(chat, f"a{text[:-1]}")


def test_bounds_beyond_doubles_are_kept(tmp_path):
    family, low, high = Family(tmp_path, "qwen", HERMES), 2**53 + 1, 2**63 - 1
    bounded = {"type": "integer", "minimum": low, "maximum": high}
    chat = Chat([], output=OutputFormat("json", {"properties": {"const": bounded}}, "response_format"))
    for number, fits in (low - 1, False), (low + 1, True), (high - 1023, True), (high + 1, False):
        assert family.allows(chat, f'{{"const": {number}}}') == fits


def test_the_bounds_of_an_int64_compile():
    assert output_grammar(OutputFormat("json", {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "p"))


def test_the_widest_object_is_compiled_once_for_all_choices_and_never_for_a_client_that_left(tmp_path, monkeypatch):
    family, compiled = Family(tmp_path, "qwen", HERMES), []
    schema = {"type": "object", "properties": {f"p{i}": {} for i in range(MAX_WIDTH)}, "additionalProperties": False}
    grammar, start = output_grammar(OutputFormat("json", schema, "p")), family.tokenizer.encode('{"p0": 1, "p9')
    monkeypatch.setattr(worker, "LLMatcher", lambda *args, **options: compiled.append(1) or LLMatcher(*args, **options))
    with family.grammars._lock:  # holds the first compile back until all have asked
        futures = [family.grammars.compile(grammar, start[:length]) for length in range(len(start) + 1)]
        others = [family.grammars.compile(f'start: "{n}"') for n in range(worker.COMPILE_THREADS)]
        assert others[-1].cancel()  # it found no thread free
    first, *_, last = [allowed(future.result()) for future in futures]
    family.grammars._threads.shutdown()
    assert first != last and last and len(compiled) == len(others)


def test_random_output_validates_though_resumed_at_every_token(tmp_path):
    family, rng = Family(tmp_path, "mistral", MISTRAL), random.Random(0)
    schema = {"type": "array", "items": {"anyOf": [ANSWER.value, {"type": "string", "maxLength": 3}]}, "maxItems": 3}
    grammar = output_grammar(OutputFormat("json", schema, "response_format"))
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
def test_a_chain_of_refs_cannot_overflow_the_stack(link, objects):
    def chain(length):
        definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)} | {f"d{length}": {}}
        return OutputFormat("json", {"$ref": "#/$defs/d0", "$defs": definitions}, "response_format")

    assert output_grammar(chain((MAX_REF_NESTING - 2) // objects))
    with pytest.raises(RequestError, match=r"\$ref"):
        output_grammar(chain(3000))


def test_long_forced_text_does_not_hold_up_the_step_loop(tmp_path):
    family = Family(tmp_path, "llama3", PLAIN)
    huge = output_grammar(OutputFormat("regex", "((a{1000}){1000}){1000}", "structured_outputs"))
    assert family.tokenizer.encode("a", False)[0] in allowed(family.grammars.compile(huge).result())

    constraint = family.grammars.compile(f'start: "{"ab" * 200_000}"').result()  # as no frontend would write it
    with pytest.raises(RequestError, match="too slow"):
        for _ in range(1000):
            constraint.advance(allowed(constraint)[0])
