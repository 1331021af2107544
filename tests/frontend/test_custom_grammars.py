"""A custom tool's Lark grammar, from a Responses request to the worker's matcher and back, in every dialect."""

import itertools
import random
import re

import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from paged_frontend.chat.formats import ADDRESSED, HERMES, MUSE
from paged_frontend.chat.grammars.custom.lark_reader import COMMON_TERMINALS
from paged_frontend.routes.openai.responses import ResponsesRequest
from paged_inference_engine import RequestError
from tests.frontend.grammar_families import EOS, FAMILIES, Family, allowed

pytestmark = pytest.mark.slow

# These two describe the inputs of Codex's `apply_patch` and `exec`. test_agents.py has Codex send its own.
PATCH_GRAMMAR = r"""
start: opening edit+ closing
opening: "*** Begin Patch" LF
closing: "*** End Patch" LF?
edit: "*** Add File: " path LF added+
    | "*** Delete File: " path LF
    | "*** Update File: " path LF ("*** Move to: " path LF)? changes?
path: /(.+)/
added: "+" /(.*)/ LF -> line
changes: (("@@" | "@@ " /(.+)/) LF | ("+" | "-" | " ") /(.*)/ LF)+ ("*** End of File" LF)?
%import common.LF
"""
SCRIPT_GRAMMAR = r"""
start: PRAGMA BREAK CODE | CODE
PRAGMA: /[ \t]*\/\/ @exec:[^\r\n]*/
BREAK: /\r?\n/
CODE: /[\s\S]+/
"""
LIST_GRAMMAR = r"""
?start: value
value: "[" [value ("," value)*] "]" | ESCAPED_STRING | INT
%import common (ESCAPED_STRING, INT, WS, SH_COMMENT)
%ignore WS
%ignore SH_COMMENT
"""
PATCH = (
    '*** Begin Patch\n*** Add File: a "b".py\n+print("größe\\n")\n+\n+\tx = \'<b>\x1b\'\n'
    "*** Update File: c.py\n*** Move to: d.py\n@@ def f():\n-a\r\n+b\\\n c\n*** End of File\n"
    "*** Delete File: e\n*** End Patch\n"
)
END_OF_BYTES = LLTokenizer("byte").eos_token
NOTATIONS = ["qwen", "qwen_xml", "gemma", "glm", "minimax"]


def custom(grammar, **fields):
    format = {"type": "grammar", "syntax": "lark", "definition": grammar}
    return {"type": "custom", "name": "edit", "format": format, **fields}


def chat_with(*tools, **fields):
    return ResponsesRequest.model_validate({"input": "Go", "tools": tools, **fields}).chat()


def call(family, text, quoted=False):
    """Returns a call as the model writes it. If `quoted`, its input is a JSON string whatever the notation."""
    if not quoted or family.dialect.notation is HERMES.notation:
        return family.dialect.write([("edit", {"input": text})])
    written = family.dialect.write([("edit", {"input": 12345})])
    return written.replace("12345", HERMES.notation.write(text))


def passes(family, chat, text, quoted=False):
    """Says whether the model can write this input. If so, the client must get just that."""
    written = call(family, text, quoted)
    if not family.allows(chat, written):
        return False
    assert family.read(chat, family.written(written)) == [("edit", {"input": text})]
    return True


def test_only_a_sound_patch_can_be_written(family):
    chat = chat_with(custom(PATCH_GRAMMAR))
    assert chat.needs_grammar and family.allows(chat, family.header + "No patch is needed.")
    assert passes(family, chat, PATCH) and passes(family, chat, PATCH.removesuffix("\n"))
    for wrong in "", PATCH.replace("\n-a", "\na"), PATCH.removesuffix("*** End Patch\n"), PATCH + "\n":
        assert not passes(family, chat, wrong)


def test_a_patch_is_enforced_in_an_addressed_message(tmp_path):
    family = Family(tmp_path, "muse", MUSE, ADDRESSED)
    chat = chat_with(custom(PATCH_GRAMMAR))
    text = f" to=edit<|message|>{call(family, PATCH)}"
    assert family.allows(chat, text) and family.read(chat, family.written(text)) == [("edit", {"input": PATCH})]
    assert not family.allows(chat, text.replace("\n-a", "\na"))


def test_a_grammar_that_ends_in_free_text_still_lets_the_call_end(family):
    chat = chat_with(custom(SCRIPT_GRAMMAR), tool_choice="required")
    for script in '// @exec: {"a": 1}\ntext("<b>\\n");\n', "42", '"a"':
        assert passes(family, chat, script)
    assert not passes(family, chat, "")


def test_a_recursive_grammar_is_enforced_in_a_json_string(family):
    chat = chat_with(custom(LIST_GRAMMAR))
    assert passes(family, chat, ' [1, "a\\"", # a "note"\n\t"b", [[], [2]]]\n', quoted=True)
    for wrong in "[1, [2]", "[1 2]", "[1 # ]":
        assert not passes(family, chat, wrong, quoted=True)


def test_free_text_may_have_more_escapes_than_json_needs(families):
    family = families["qwen"]
    written = r"\u00f6\uD83D\ude00\u003c"
    chat = chat_with(custom(PATCH_GRAMMAR), {"type": "function", "name": "find"})
    for name in "edit", "find":
        text = HERMES.write([(name, {"input": PATCH})]).replace("größe", written)
        assert family.allows(chat, text)
        assert family.read(chat, family.written(text)) == [(name, {"input": PATCH.replace("größe", "ö😀<")})]
    assert family.allows(chat, call(family, PATCH).replace("größe", r"\/"))
    for wrong in r"\u000a", r"\ud83d":  # These are a line break, and half of a character.
        assert not family.allows(chat, call(family, PATCH).replace("größe", wrong))
    assert not family.allows(chat_with(custom("start: /[^ö]/")), call(family, "@").replace("@", r"\u00f6"))


def test_a_grammar_as_deep_as_a_programming_language_s_is_enforced(families):
    levels = "".join(f'e{index}: e{index + 1} (("+{index}" | "-{index}") e{index + 1})*\n' for index in range(20))
    atom = 'e20: CNAME | ESCAPED_STRING | "(" e0 ")" | CNAME "(" [e0 ("," e0)*] ")" | "{" start "}"\n'
    lark = f'start: (CNAME "=" e0 ";")+\n{levels}{atom}%import common (CNAME, ESCAPED_STRING, WS)\n%ignore WS'
    chat = chat_with(custom(lark))
    assert passes(families["qwen"], chat, 'a = f(b +3 "c", {\n\td = ("e");\n});\n')
    assert not passes(families["qwen"], chat, "a = f(b;")


@pytest.mark.parametrize("name", ["qwen_xml", "glm_spelt_out", "minimax"])
def test_a_patch_may_mention_the_tag_that_closes_it(families, name):
    patch = PATCH.replace("<b>", "</parameter> or </arg_value>")
    assert passes(families[name], chat_with(custom(PATCH_GRAMMAR)), patch)


@pytest.mark.parametrize("name", [*NOTATIONS, "glm_spelt_out"])
def test_no_tag_inside_the_text_can_end_it_early(families, name):
    family = families[name]
    chat = chat_with(custom('start: /(?s:.*)/ "!"'), tool_choice="required", parallel_tool_calls=False)
    ending = call(family, "@").partition("@")[2]
    for text in f"a{ending}!", "</function>!", "<parameter=input>\n!", "a\n</function>!":
        passes(family, chat, text)  # It fails if the text is allowed, and then read as another.
    assert passes(family, chat, "a\n!")


def test_an_xml_input_may_lack_its_closing_tag_or_the_line_break_before_it(families):
    family = families["qwen_xml"]
    chat = chat_with(custom(SCRIPT_GRAMMAR))
    for slip in "", "</parameter>":
        text = call(family, "a").replace("\n</parameter>", slip)
        assert family.allows(chat, text) and family.read(chat, family.written(text)) == [("edit", {"input": "a"})]
    needs_line_break = chat_with(custom(r'start: "a\n"'))
    assert not family.allows(needs_line_break, call(family, "a"))


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize("recursion", ["", '| "(" start ")"'], ids=["regular", "recursive"])
def test_whatever_is_generated_fits_the_grammar(families, name, recursion):
    family = families[name]
    rng = random.Random(0)
    lark = r'start: /[\x00-\x23\\<\/é]{1,4}/ "=" "\n"? ' + recursion
    chat = chat_with(custom(lark), tool_choice="required", parallel_tool_calls=False)
    grammar = family.grammar(chat, "answer")
    for _ in range(20):
        constraint = family.grammars.compile(grammar).result()
        tokens = []
        while EOS not in tokens:
            tokens.append(rng.choice(allowed(constraint)))
            constraint.advance(tokens[-1])
        ((_, arguments),) = family.read(chat, tokens[:-1])
        match = re.fullmatch(r"(\(*)[\x00-\x23\\</é]{1,4}=\n?(\)*)", arguments["input"])
        assert match and len(match[1]) == len(match[2])


def matcher_after(grammar, opening=""):
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    assert matcher.consume_tokens(list(opening.encode())) and not matcher.is_error(), matcher.get_error()
    return matcher


def ends_with(matcher, text):
    """Says whether the text may come next and last. It leaves the matcher where it was."""
    tokens = [*text.encode(), END_OF_BYTES]
    return matcher.validate_tokens(tokens) == len(tokens)


SYNTAX = [  # Each is a body for `start`, and the letters from which texts are made.
    (r'"a"i "\x22"~1..2 | "\\"{2} | "\t"{,1} "A".."B"', 'aA"\\\tB'),
    (r'["\n"] ("a" | "b" -> other |)+ // a comment', "\nabc"),
    (r"/.{2}/s | /a.?/ | /(?R)b./", "ab\n\r"),
    (r"/^(?i:é|\x41)+?(?P<rest>\s*)$/", "éÉa\n "),
    (r"/a(?i)b|c(?-i)a/", "aAbBC"),
    (r"/[]\"][^]a]?|[a-z&&[^b]]{ 2 ,}b{0}/", ']"ab\\'),
    (r"/[[:cntrl:]--\n]\p{Lu}?\/?|(?-u:\w)\W/", "\t\nÉ/a"),
    ('/ a [ "b] # note\n \\  ? /x', 'a"b #'),
    (r"/.+/ /b?\n/", 'ab\n"'),
    (r'/.+;/ "\n" | /a.{1,2}/ /b?/ "\n"', 'a;\n"'),
    (r'("a" | "\n"){2,5} "\""{3} | "\t"{2,}', 'a\n"\t'),
    (r'/.*/ "\n" /"+/', 'a\n"\\'),
    (r'/(a|\\"){2,}\t?/ "\n" /\n{0,2}/ "\""', 'a\\"\n'),
]
COMMON_LETTERS = "1.e-+", "aF_1z", '"\\a\n', " \t\r\n\f", "/*#-\n"


def agreement(family, lark, letters, longest):
    """Compares our rewritten grammar with llguidance's reading of the client's. Returns how many texts both allow."""
    opening = call(family, "@").partition("@")[0]
    theirs = matcher_after(lark)
    ours = matcher_after(family.grammar(chat_with(custom(lark), tool_choice="required"), "answer"), opening)
    count = 0
    for length in range(longest + 1):
        for text in map("".join, itertools.product(letters, repeat=length)):
            fits = ends_with(theirs, text)
            assert ends_with(ours, call(family, text).removeprefix(opening)) == fits, text
            count += fits
    return count


@pytest.mark.parametrize(("body", "letters"), SYNTAX)
@pytest.mark.parametrize("recursion", ["", '| "(" start ")"'], ids=["regular", "recursive"])
def test_the_escaped_grammar_means_what_the_client_s_does(families, body, letters, recursion):
    lark = f"start: body {recursion}\nbody: {body}"
    assert agreement(families["hermes"], lark, letters, longest=5)


@pytest.mark.parametrize("name", COMMON_TERMINALS)
def test_a_common_terminal_means_what_it_does_in_llguidance(families, name):
    lark = f"start: ALIAS\n%import common.{name} -> ALIAS"
    assert sum(agreement(families["hermes"], lark, letters, longest=4) for letters in COMMON_LETTERS)


@pytest.mark.parametrize("name", FAMILIES)
def test_other_tools_are_not_held_to_their_schemas_for_a_grammar_s_sake(families, name):
    family = families[name]
    properties = {"id": {"type": "string", "pattern": "^[0-9]+$"}, "n": {"type": "integer"}, "all": {"type": "array"}}
    too_wide = properties | {f"p{index}": {"description": "a" * 600} for index in range(2000)}
    other = {"type": "function", "name": "find", "parameters": {"properties": too_wide, "required": ["p0"]}}
    chat = chat_with(custom(PATCH_GRAMMAR), other)
    for id in "123", 'a"':
        arguments = {"id": id, "n": -1, "all": [{"a b": None, "c": "d"}, 1.5], "unknown": "x"}
        text = family.dialect.write([("find", arguments)])
        assert family.allows(chat, text) and family.read(chat, family.written(text)) == [("find", arguments)]


def test_beside_a_strict_tool_all_are_enforced(families):
    family = families["qwen"]
    strict = {"type": "function", "name": "ping", "parameters": {"properties": {}}, "strict": True}
    chat = chat_with(custom(PATCH_GRAMMAR), strict)
    assert passes(family, chat, PATCH) and not passes(family, chat, "a")
    assert not family.allows(chat, HERMES.write([("ping", {"a": 1})]))


CHAIN = "start: r0\n" + "".join(f'r{index}: "a" r{index + 1}\n' for index in range(900)) + 'r900: "a"'


@pytest.mark.parametrize(
    ("lark", "reason"),
    [
        ("", "cannot be enforced"),
        ("start: missing", "unknown name"),
        ("start: /(?=a)a/", "look-around"),
        ('start: "a" <[256]>', r"`<\[256\]>` is not supported"),
        ('start: A\nA: /a+/ & ~"aa"', "`&` is not supported"),
        ("start: a\na[lazy]: /a+b/", r"`a\[...` is not supported"),
        ("start: %json {}", "uses %json"),
        ('start: "a"{200000}', "repeat counts"),
        (f'start: "{"a" * 70_000}"', "longer than 65536"),
        ('start: "a" start', "no output can match it"),
        (CHAIN, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_grammar_that_cannot_be_enforced_is_refused_if_its_tool_can_be_called(families, lark, reason):
    family = families["qwen"]
    with pytest.raises(RequestError, match=f"(?s)the grammar of the tool edit .*{reason}") as refusal:
        family.grammar(chat_with(custom(lark)))
    assert refusal.value.param == "tools"
    assert not chat_with(custom(lark), tool_choice="none").needs_grammar
    ping = {"type": "function", "name": "ping"}
    assert family.grammar(chat_with(custom(lark), ping, tool_choice=ping))


@pytest.mark.parametrize("change", [{"syntax": "ebnf"}, {"definition": 1}])
def test_a_grammar_of_another_kind_is_refused(change):
    tool = custom('start: "a"')
    with pytest.raises(pydantic.ValidationError, match='"lark" or "regex"'):
        chat_with(tool | {"format": tool["format"] | change})


def test_custom_tools_share_the_request_s_budget(families):
    def costly(index):
        return custom(rf'start: /(?i)[\s\S][\s\S][\s\S]/ "{index}"', name=f"edit{index}")

    assert families["qwen"].grammar(chat_with(costly(0)))
    with pytest.raises(RequestError, match="too much time or memory"):
        families["qwen"].grammar(chat_with(*map(costly, range(500))))


def test_rules_that_double_their_text_are_neither_expanded_nor_forced(families):
    lark = "start: r0\n" + "".join(f"r{index}: r{index + 1}+ r{index + 1}\n" for index in range(30)) + 'r30: "a"'
    grammar = families["qwen"].grammar(chat_with(custom(lark)))
    assert len(grammar) < 10_000 and "no_forcing" in grammar
