"""What a request's grammar may cost to check and compile. Real agents' tools fit, and nothing runs without a bound."""

import asyncio
import threading

import pytest

from paged_common.text.tokenizer import Tokenizer
from paged_frontend.chat.form import Chat, OutputFormat, Tool
from paged_frontend.chat.formats import GEMMA, GLM, HERMES, QWEN_XML, THINK
from paged_frontend.chat.grammars.reply import chat_grammar, output_grammar
from paged_frontend.chat.prompting.prompt import Prompt
from paged_frontend.threads.cancellation import WorkCancelled, in_thread
from paged_inference_engine import RequestError
from tests.frontend.folders import tokenizer_folder

TOO_COSTLY = "too much time or memory"
DATE_TIME = r"^(?:\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d|3[01]))T(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?Z$"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(tokenizer_folder(tmp_path_factory.mktemp("tokenizer"), "qwen"))


def tools_grammar(tokenizer, dialect, schemas):
    tools = [Tool.of(f"mcp__server__tool_{index}", None, schema, False) for index, schema in enumerate(schemas)]
    prompt = Prompt("", dialect, THINK, "start", continues=False)
    return chat_grammar(Chat([], tools, tool_choice="required"), prompt, tokenizer)


def agent_schema(index):
    """Returns a schema of the kind that MCP servers publish, with a pattern and a format that llguidance lacks."""
    edit = {"type": "object", "properties": {"old": {"type": "string"}, "all": {"type": "boolean"}}}
    properties = {
        "path": {"type": "string", "format": "path"},
        "since": {"type": "string", "pattern": DATE_TIME},
        "branch": {"type": "string", "pattern": "^(?!-).+$"},
        "limit": {"type": "integer", "minimum": 1, "maximum": 10 + index},
        "state": {"enum": ["open", "closed", f"state_{index}"]},
        "labels": {"anyOf": [{"type": "array", "items": {"type": "string"}}, {"type": "null"}]},
        "edits": {"type": "array", "items": {"$ref": "#/$defs/edit"}},
        f"field_{index}": {"type": "string", "maxLength": 100 + index},
    }
    described = {name: node | {"description": f"Says the {name}. " * 8} for name, node in properties.items()}
    return {"type": "object", "properties": described, "required": ["path"], "$defs": {"edit": edit}}


@pytest.mark.parametrize("dialect", [HERMES, QWEN_XML, GEMMA, GLM], ids=["json", "xml", "gemma", "pairs"])
@pytest.mark.parametrize("count", [50, pytest.param(512, marks=pytest.mark.slow)])
def test_an_agent_s_list_of_tools_is_enforced(tokenizer, dialect, count):
    assert f"mcp__server__tool_{count - 1}" in tools_grammar(tokenizer, dialect, map(agent_schema, range(count)))


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("regex", ".?" * 4900),
        ("regex", "(?i)" + r"[\s\S]" * 1600),
        ("json", {"patternProperties": {f"^a{index}b$": {} for index in range(600)}}),
        ("grammar", 'A: "a"\nstart: ' + "A?" * 32_000),
    ],
    ids=["optional", "case-blind", "patternProperties", "optional symbols"],
)
def test_a_costly_format_is_refused_and_the_next_is_served(tokenizer, kind, value):
    with pytest.raises(RequestError, match=TOO_COSTLY) as refusal:
        output_grammar(OutputFormat(kind, value, "structured_outputs"), tokenizer)
    assert refusal.value.param == "structured_outputs"
    assert kind in output_grammar(OutputFormat("regex", f"{kind}{len(value)}.?", "structured_outputs"), tokenizer)


def costly(index):
    return {"type": "string", "pattern": "(?i)" + r"[\s\S]" * 3 + str(index)}


def test_tools_that_each_fit_the_budget_share_it(tokenizer):
    schemas = [{"properties": {"a": costly(index)}} for index in range(400)]
    assert tools_grammar(tokenizer, HERMES, schemas[:1])
    with pytest.raises(RequestError, match=TOO_COSTLY):
        tools_grammar(tokenizer, HERMES, schemas)


def test_properties_that_each_refer_to_a_costly_schema_share_the_budget(tokenizer):
    properties = {f"p{index}": {"$ref": "#/$defs/costly", "description": str(index)} for index in range(400)}
    grammar = tools_grammar(tokenizer, QWEN_XML, [{"properties": properties, "$defs": {"costly": costly(0)}}])
    assert grammar.count("(?i)") == 1
    properties = {f"p{index}": {"anyOf": [{"$ref": "#/$defs/costly"}, {"const": index}]} for index in range(240)}
    with pytest.raises(RequestError, match=TOO_COSTLY):
        tools_grammar(tokenizer, QWEN_XML, [{"properties": properties, "$defs": {"costly": costly(0)}}])


def test_no_grammar_is_checked_for_a_client_that_has_left(tokenizer):
    has_left = threading.Event()
    outcomes = []

    def work():
        has_left.wait(30)
        try:
            outcomes.append(tools_grammar(tokenizer, HERMES, [agent_schema(0)]))
        except WorkCancelled:
            outcomes.append("cancelled")

    async def ask_and_leave():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(in_thread(work), 0.2)
        has_left.set()

    asyncio.run(ask_and_leave())
    assert outcomes == ["cancelled"]
