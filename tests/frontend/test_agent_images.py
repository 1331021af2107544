"""Claude Code and Codex CLI each show a screenshot to a scripted model that reads images, in a tool's result.

The model gives its answer only once its template has been given an image.
"""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from paged_common.sources.model_files import fetch_model
from tests.checkpoints import IMAGE_PROCESSOR, SMOL_VLM, tiny_checkpoint
from tests.frontend.clients import KEY
from tests.frontend.folders import TEMPLATES
from tests.frontend.scripted import WIDTH, add_reciting_weights
from tests.frontend.test_agents import ANSWER, ask_claude_code, ask_codex, calling
from tests.pictures import noise
from tests.servers import serve

pytestmark = pytest.mark.tools

IMAGE_TOKEN, END_OF_TURN = 49190, 2
# Qwen's template writes no image in a tool's result, so that result has to become a user's turn.
PARTS = """{%- if message.content is string %}{{ message.content }}{% else %}
    {%- for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}
{%- endif %}"""
CUES = """
{%- set names = (tools or []) | map(attribute='function.name') | list %}
{%- if messages | map(attribute='content') | reject('string') | list or not tools %}@answer
{%- else %}{{ '@read' if 'Read' in names else '@view' }}
{%- endif %}"""
SCRIPTS = {
    "@read": calling("Read", file_path="chart.png"),
    "@view": calling("view_image", path="chart.png"),
    "@answer": [ANSWER],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    shutil.copyfile(fetch_model(SMOL_VLM, weights=False) / "tokenizer.json", folder / "tokenizer.json")
    template = (TEMPLATES / "qwen.jinja").read_text()
    template = template.replace("{%- generation %}{{ message.content }}{% endgeneration %}", PARTS)
    (folder / "chat_template.jinja").write_text(template + CUES)
    add_tower(add_reciting_weights(folder, SCRIPTS, END_OF_TURN), tmp_path_factory.mktemp("donor"))
    with serve(folder, "--served-model-name", "scripted", "--api-key", KEY) as server:
        yield server


def add_tower(folder, donor):
    tiny_checkpoint(donor, "idefics3", hidden_size=WIDTH, num_attention_heads=4)
    tower = load_file(donor / "model.safetensors")
    weights = {name: value for name, value in tower.items() if "vision_model" in name or "connector" in name}
    save_file(load_file(folder / "model.safetensors") | weights, folder / "model.safetensors")
    config = json.loads((donor / "config.json").read_text())
    config |= {"text_config": json.loads((folder / "config.json").read_text()), "image_token_id": IMAGE_TOKEN}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0, "eos_token_id": END_OF_TURN}))
    (folder / "preprocessor_config.json").write_text(json.dumps(IMAGE_PROCESSOR))


@pytest.fixture
def home(tmp_path):
    noise(1280, 720).save(tmp_path / "chart.png")
    return tmp_path


def test_claude_code_shows_the_model_a_file_that_it_has_read(server, home):
    events = ask_claude_code(server, home, "Look at chart.png", "--allowedTools", "Read")
    assert (events[-1]["result"], events[-1]["num_turns"]) == (ANSWER, 2)
    assert sum(server.series("paged_refusals_total")) == 0


def test_codex_shows_the_model_a_file_that_it_has_viewed(server, home):
    before = sum(server.series("paged_requests_total"))
    events = ask_codex(server, home, "Look at chart.png")
    items = {event["item"]["type"]: event["item"] for event in events if event["type"] == "item.completed"}
    assert items["agent_message"]["text"] == ANSWER
    assert sum(server.series("paged_requests_total")) == before + 2
