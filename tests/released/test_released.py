"""A program written against a release keeps working in every later one.

The .txt files describe 0.1.0 (commit 4baec2a). Nothing here imports an internal module, so those are free to move.
"""

import json
import os
import subprocess
import sys
from collections.abc import Generator

import pytest

import paged
from paged_inference_engine import Engine, EngineConfig, Request, Sampling
from tests.released import observe
from tests.released.surface import breaks, released
from tests.servers import HTTP, Paged, Server, byte_model, free_endpoint

KEY, SECRET = "a-key", "a-secret"
NONSENSE = "é..é"  # not even a host name, so nothing is looked up
TINY_LLAMA = {
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "eos_token_id": 2,
}
SETTINGS = {"device": "cpu", "dtype": "float32", "load_format": "dummy", "num_blocks": 8, "warmup": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = byte_model(tmp_path_factory.mktemp("model"))
    (folder / "config.json").write_text(json.dumps(TINY_LLAMA))
    return folder


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    """A worker set up by variables, and a frontend by a .env file."""
    endpoint, folder = free_endpoint(), tmp_path_factory.mktemp("frontend")
    both = {"PAGED_MODEL": str(model), "PAGED_LINK_SECRET": SECRET}
    lines = both | {"PAGED_WORKERS": endpoint, "PAGED_API_KEY": KEY, "PAGED_SERVED_MODEL_NAME": "a-name"}
    lines |= {"PAGED_CHAT_TEMPLATE": "<{{ messages[0].content }}>"}
    (folder / ".env").write_text("\n".join(f"{name}={value}" for name, value in lines.items()))
    offline = {"HF_HUB_OFFLINE": "1"}
    with (
        Paged("worker", "--bind", endpoint, fake=True, env=both | offline),
        Server("frontend", cwd=folder, env=offline) as frontend,
    ):
        frontend.wait_for(frontend.ready_workers, 30)
        yield frontend


@pytest.fixture(scope="module")
def llm(model):
    with paged.LLM(model, chat_template="{{ messages[0][field] }}", tp=1, **SETTINGS) as llm:
        yield llm


def assert_kept(then, now):
    found = breaks(then, now)
    assert not found, "\n".join(found)


def test_commands_and_flags():
    then = released("commands")
    assert_kept(then, observe.commands(list(then)))


@pytest.mark.slow
def test_variables_that_refuse_a_bad_value():
    cases = [(command, name) for command, names in released("variables").items() for name in names]
    said = observe.outputs([([command.split()[1], "./no-model"], {name: NONSENSE}) for command, name in cases])
    assert [case for case, text in zip(cases, said, strict=True) if NONSENSE not in text] == []


@pytest.mark.slow
def test_variables_that_name_the_model(model):
    """Each names something that is refused at once, so the refusal shows what was read."""
    cases = {
        "./by-model": {"PAGED_MODEL": "./by-model"},
        "./weights": {"CHECKPOINT_PATH": "./weights"},
        "./words": {"CHECKPOINT_PATH": str(model), "TOKENIZER_PATH": "./words"},
        "s3://bucket/weights.pt": {"S3_BUCKET": "bucket", "S3_KEY_CHECKPOINT": "weights.pt"},
        "s3://bucket/words.pt": {"S3_BUCKET": "bucket", "S3_KEY_CHECKPOINT": "run/", "S3_KEY_TOKENIZER": "words.pt"},
    }
    said = observe.outputs([(["serve"], variables) for variables in cases.values()])
    assert [(cases[name], text) for name, text in zip(cases, said, strict=True) if name not in text] == []


def test_variables_that_take_any_text(server):
    assert server.get("/v1/models").status_code == 401
    assert server.get("/v1/models", headers={"Authorization": f"Bearer {KEY}"}).json()["data"][0]["id"] == "a-name"
    question = {"messages": [{"role": "user", "content": "Hi"}]}
    reply = HTTP.post(f"{server.url}/tokenize", json=question, headers={"X-Api-Key": KEY})
    assert bytes(reply.json()["tokens"]) == b"<Hi>"

    probe = ["probe", server.ready_workers()[0]["endpoint"]]
    let_in, kept_out = observe.outputs([(probe, {"PAGED_LINK_SECRET": SECRET}), (probe, {})])
    assert let_in.startswith("ready") and "not ready" in kept_out

    chat = [sys.executable, "-m", "paged", "chat", "--max-tokens", "3"]
    env = os.environ | {"PAGED_PORT": str(server.port), "PAGED_API_KEY": KEY}
    assert len(subprocess.check_output(chat, input="Hi", text=True, env=env, timeout=30).strip()) == 3


def test_routes_and_their_fields(server):
    assert_kept(released("routes"), observe.routes(server, KEY))


def test_metrics(server):
    assert_kept(released("metrics"), observe.metrics(server))


def test_python_names_and_signatures(llm):
    assert_kept(released("python"), observe.python(llm))


def test_llm_takes_its_keywords(llm, model):
    """They pass through `**`, so no signature shows them."""
    then = released("python")
    settings = {name: getattr(EngineConfig(**SETTINGS), name) for name in then["EngineConfig()"]}
    with paged.LLM(model, **settings) as other:
        assert other.engine.stats().total_blocks == 8

    letter_a = Sampling(max_tokens=3, logit_bias={ord("a"): 100}, seed=1, logprobs=1)
    keywords = {name: getattr(letter_a, name) for name in then["Sampling()"]}
    keywords |= {"stop": ["b"], "chat_template_kwargs": {"field": "content"}}
    messages = [{"role": "user", "content": "Hi"}]
    assert llm.generate_text("Hi", **keywords) == llm.chat(messages, **keywords) == "aaa"
    assert llm.generate_text(["Hi"], **keywords) == llm.chat([messages], **keywords) == ["aaa"]
    assert "".join(llm.stream("Hi", **keywords)) == "".join(llm.stream(messages, **keywords)) == "aaa"
    assert isinstance(llm.stream("Hi", **keywords), Generator)  # it can be closed


def test_a_constraint_needs_only_mask_and_advance(model):
    class OnlyToken9:
        def mask(self):
            return bytes([0, 2])

        def advance(self, token):
            return True

    engine = Engine.load(model, EngineConfig(**SETTINGS))
    engine.add(Request("first", [5], constraint=OnlyToken9()))
    update = engine.run_until_done()["first"]
    assert (update.tokens, update.finish) == ([9], "stop")


@pytest.mark.parametrize(
    ("now", "allowed"),
    [
        ({"f(a|b)": {"x": {"=on", "[]integer"}}}, True),
        ({"f(a|b|c)": {"x": {"=on", "=off", "[]integer"}, "y": set()}, "g": {"z": {"required"}}}, True),
        ({"f(a|b)": {"x": {"string", "[]number"}}}, True),
        ({"f(a)": {"x": {"=on", "[]integer"}}}, False),
        ({"f(a|b)": {"y": {"=on", "[]integer"}}}, False),
        ({"f(a|b)": {"x": {"=off", "[]integer"}}}, False),
        ({"f(a|b)": {"x": {"=on", "[]string"}}}, False),
        ({"f(a|b)": {"x": {"=on", "[]integer", "required"}}}, False),
        ({"f(a|b)": {"x": {"=on", "[]integer"}, "y": {"required"}}}, False),
    ],
)
def test_only_additions_are_allowed(now, allowed):
    assert (breaks({"f(a|b)": {"x": {"=on", "[]integer"}}}, now) == []) == allowed
