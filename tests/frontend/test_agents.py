"""Codex CLI and Claude Code, as npm installs them, each in a tool loop with a scripted model on the real engine.

The model has SmolLM2's vocabulary, so that prompts have their usual length. Its template ends with a cue, chosen by
what the conversation holds, so the loop gets further only if the agent's last result has reached the prompt.
"""

import base64
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from paged_common.sources.model_files import fetch_model
from tests.frontend.clients import KEY
from tests.frontend.folders import TEMPLATES
from tests.frontend.scripted import add_reciting_weights
from tests.servers import serve

pytestmark = pytest.mark.tools

MCP_SERVER = Path(__file__).with_name("mcp_server.py")
ANSWER = "Sail at noon."
NOTE = 'Say "größe" \\ twice.\n'
PATCH = f"*** Begin Patch\n*** Add File: note.txt\n+{NOTE}*** End Patch\n"
END_OF_TURN = 2
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
PDF = b"%PDF-1.4\n1 0 obj<</Type/Catalog>>endobj\ntrailer<</Root 1 0 R>>\n%%EOF\n"
CUES = """
{%- set results = messages | selectattr('role', 'equalto', 'tool') | map(attribute='content') | join %}
{%- set names = (tools or []) | map(attribute='function.name') | list %}
{%- set said = messages | map(attribute='content') | join %}
{%- if 'High water in Oban is at noon.' in results or not tools %}@answer
{%- elif 'Add a note.' in said %}{{ '@answer' if results else '@patch' }}
{%- elif 'Botch a note.' in said %}{{ '@answer' if results else '@botch' }}
{%- elif 'Look at chart.' in said %}
    {{- '@answer' if messages | selectattr('tool_calls') | list else '@png' if 'chart.png' in said else '@pdf' }}
{%- elif 'moored-42' not in results %}{{ '@bash' if 'Bash' in names else '@exec' }}
{%- elif 'mcp__harbour__tide' in names %}@tide
{%- else %}{{ '@select' if 'ToolSearch' in names else '@search' }}
{%- endif %}"""


def calling(name, **arguments):
    """The call is one token. Without the line break, a grammar would take it for a special one, and never allow it."""
    return [f"\n<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"]


SCRIPTS = {
    "@bash": ["<think>\nLook first.\n</think>\n\nLooking.\n", *calling("Bash", command="cat log.txt")],
    "@exec": ["<think>\nRead first.\n</think>\n\nReading.\n", *calling("exec_command", cmd="cat log.txt")],
    "@select": calling("ToolSearch", query="select:mcp__harbour__tide"),
    "@search": calling("tool_search", query="high water"),
    "@tide": calling("mcp__harbour__tide", port="Oban"),
    "@png": calling("Read", file_path="chart.png"),
    "@pdf": calling("Read", file_path="chart.pdf"),
    "@patch": calling("apply_patch", input=PATCH),
    "@botch": calling("apply_patch", input=PATCH.replace("+", "")),
    "@answer": [ANSWER],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    original = fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    shutil.copyfile(original / "tokenizer.json", folder / "tokenizer.json")
    (folder / "chat_template.jinja").write_text((TEMPLATES / "qwen.jinja").read_text() + CUES)
    return add_reciting_weights(folder, SCRIPTS, END_OF_TURN)


@pytest.fixture
def home(tmp_path):
    (tmp_path / "log.txt").write_text("moored-42")
    return tmp_path


def run(home, *command, **variables):
    """The JSON events that the agent prints. It sees none of the caller's settings."""
    variables |= {"PATH": os.environ["PATH"], "HOME": str(home)}
    done = subprocess.run(command, cwd=home, env=variables, input="", capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def ask_claude_code(server, home, question, *flags):
    quiet = "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"
    variables = dict.fromkeys(quiet, "1") | {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": KEY,
        "ANTHROPIC_MODEL": "scripted",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": "scripted",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "32768",
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "2048",
        "ENABLE_TOOL_SEARCH": "true",
    }
    as_events = "--output-format", "stream-json", "--verbose", "--max-turns", "6"
    return run(home, "claude", "-p", question, *as_events, *flags, **variables)


def test_claude_code_finds_and_calls_tools_and_its_next_conversation_is_cached(model, home):
    mcp = {"mcpServers": {"harbour": {"command": sys.executable, "args": [str(MCP_SERVER)]}}}
    flags = "--mcp-config", json.dumps(mcp), "--allowedTools", "Bash(cat:*),mcp__harbour"
    with serve(model, "--served-model-name", "scripted", "--api-key", KEY) as server:
        first, second = (
            ask_claude_code(server, home, question, *flags)
            for question in ("When can we sail?", "Is there a tide tomorrow that suits a deep keel?")
        )
    replies = [event["message"] for event in first if event["type"] == "assistant"]
    called = [block["name"] for reply in replies for block in reply["content"] if block["type"] == "tool_use"]
    assert called == ["Bash", "ToolSearch", "mcp__harbour__tide"] and first[-1]["result"] == ANSWER
    usage = next(event["message"]["usage"] for event in second if event["type"] == "assistant")
    cached, fresh = usage["cache_read_input_tokens"], usage["input_tokens"]
    print(f"{cached} of {cached + fresh} tokens were cached")
    assert cached > 0.9 * (cached + fresh)


def test_claude_code_goes_on_without_an_image_or_a_pdf_that_it_has_read(model, home):
    with serve(model, "--served-model-name", "scripted", "--api-key", KEY) as server:
        for name, content in ("chart.png", PNG), ("chart.pdf", PDF):
            (home / name).write_bytes(content)
            before = sum(server.series("paged_refusals_total"))
            events = ask_claude_code(server, home, f"Look at {name}", "--allowedTools", "Read")
            assert events[-1]["result"] == ANSWER
            assert sum(server.series("paged_refusals_total")) > before


def ask_codex(server, home, question, name="scripted"):
    (home / ".codex").mkdir(exist_ok=True)
    (home / ".codex/config.toml").write_text(f"""
        model = "{name}"
        model_provider = "paged"
        model_providers.paged = {{ name = "paged", base_url = "{server.url}/v1", env_key = "PAGED_API_KEY" }}
        mcp_servers.harbour = {{ command = "{sys.executable}", args = ["{MCP_SERVER}"], required = true }}
        sandbox_mode = "workspace-write"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        otel.metrics_exporter = "none"
        features = {{ plugins = false, apps = false }}
    """)
    return run(home, "codex", "exec", "--json", "--skip-git-repo-check", question, PAGED_API_KEY=KEY)


@pytest.mark.parametrize("name", ["scripted", "gpt-5.5"])  # it searches for tools only with a model that it knows
def test_codex_calls_its_shell_and_an_mcp_tool(model, home, name):
    with serve(model, "--served-model-name", name, "--api-key", KEY) as server:
        events = ask_codex(server, home, "When can we sail?", name)
        requests = sum(server.series("paged_requests_total"))
    items = {event["item"]["type"]: event["item"] for event in events if event["type"] == "item.completed"}
    assert "moored-42" in items["command_execution"]["aggregated_output"]
    assert (items["mcp_tool_call"]["tool"], items["agent_message"]["text"]) == ("tide", ANSWER)
    assert requests == (3 if name == "scripted" else 4)  # the extra one is the search


def test_codex_gets_only_a_patch_that_fits_its_grammar(model, home):
    with serve(model, "--served-model-name", "gpt-5.5", "--api-key", KEY) as server:
        ask_codex(server, home, "Botch a note.", "gpt-5.5")
        assert sum(server.series("paged_requests_total")) == 1  # No call was made, so no error came back.
        ask_codex(server, home, "Add a note.", "gpt-5.5")
    assert (home / "note.txt").read_text() == NOTE
