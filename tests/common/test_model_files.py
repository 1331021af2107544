import json
import os
import re
import subprocess
import sys
from dataclasses import fields

import pytest

from paged_common.sources.model_files import DEFAULT_MODEL, INDEX, ModelVariables, Variant, fetch_model, model_name
from paged_inference_engine import SetupError
from tests.common.stores import mock_hub, mock_s3, use_s3

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER = {"adapter_config.json": '{"base_model_name_or_path": "org/base"}', "adapter_model.safetensors": "weights"}
SAYS_ADAPTER = "is an adapter.* serve its base model, org/base, with --lora-modules NAME="


@pytest.fixture(autouse=True)
def no_variables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for field in fields(ModelVariables):
        monkeypatch.delenv(field.name.upper(), raising=False)


def save(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).write_text(f"{folder.name}/{name}")
    return folder


def fetch_in_new_process(model, revision=None, **env):
    """The hub's client reads its variables once, on import."""
    code = f"""
import sys
from paged_common.sources.model_files import SetupError, Variant, fetch_model
try:
    folder = fetch_model({model!r}, weights=False, variant=Variant(revision={revision!r}))
    print(*sorted(file.name for file in folder.iterdir()))
except SetupError as error:
    print(error)
assert not {{"torch", "boto3"}} & sys.modules.keys()
"""
    return subprocess.check_output([sys.executable, "-c", code], env=os.environ | env, text=True)


def test_a_folder_with_spaces_and_accents_is_used_in_place(tmp_path):
    folder = save(tmp_path / "mon modèle", "config.json", "tokenizer.json", "model.safetensors")
    assert fetch_model("mon modèle", weights=True) == folder
    assert fetch_model(f"{folder}/model.safetensors", weights=True) == folder


def test_two_paths_in_a_windows_env_file_make_one_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    save(tmp_path / "run", "config.json", "step-9.safetensors", "tokenizer.json")
    save(tmp_path / "text", "bpe.json", "chat_template.jinja", "config.json")
    lines = "\ufeffCHECKPOINT_PATH=run/step-9.safetensors\r\nTOKENIZER_PATH=text/bpe.json\r\nOTHER=1\r\n"
    (tmp_path / ".env").write_bytes(lines.encode())
    assert {file.name: file.read_text() for file in fetch_model(None, weights=True).iterdir()} == {
        "config.json": "run/config.json",
        "model.safetensors": "run/step-9.safetensors",
        "tokenizer.json": "text/bpe.json",
        "chat_template.jinja": "text/chat_template.jinja",
    }
    assert fetch_model("text", weights=False) == tmp_path / "text"  # MODEL wins


def test_another_generation_config_keeps_the_models_own_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    own = {"suppress_tokens": [7], "eos_token_id": [2, 3]}
    (save(tmp_path / "model", "config.json") / "generation_config.json").write_text(json.dumps(own | {"top_k": 9}))
    (save(tmp_path / "chosen") / "generation_config.json").write_text('{"temperature": 0.5, "suppress_tokens": []}')
    folder = fetch_model("model", weights=False, variant=Variant(generation_config="chosen"))
    assert json.loads((folder / "generation_config.json").read_text()) == own | {"temperature": 0.5}


def test_the_name_comes_from_the_model_then_the_variables(monkeypatch):
    assert model_name(None) == DEFAULT_MODEL
    monkeypatch.setenv("S3_BUCKET", "models")
    with pytest.raises(SetupError, match="S3_KEY_CHECKPOINT"):
        model_name(None)
    monkeypatch.setenv("S3_KEY_CHECKPOINT", "small/")
    assert (model_name(None), model_name("other")) == ("s3://models/small/", "other")


@pytest.mark.parametrize(
    ("files", "index", "message"),
    [
        (["model.safetensors"], None, "no config.json"),
        (["config.json", "pytorch_model.bin"], None, "convert the weights to safetensors"),
        (["config.json", "a.safetensors"], {"x": "a.safetensors", "y": "b.safetensors"}, "no b.safetensors"),
        (["config.json", "model.safetensors"], {"x": "a.safetensors"}, f"both model.safetensors and a {INDEX}"),
        (["config.json"], {"x": "../a.safetensors"}, "beside it"),
        (["config.json"], ["a.safetensors"], "not valid"),
    ],
)
def test_an_unusable_folder_says_why(tmp_path, files, index, message):
    folder = save(tmp_path / "model", *files)
    if index:
        (folder / INDEX).write_text(json.dumps({"weight_map": index}))
    with pytest.raises(SetupError, match=message):
        fetch_model(str(folder), weights=True)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("org/model@v2", "give org/model --revision v2"),
        ("./modle", "does not exist"),
        ("~no-such-user/m", "does not exist"),
        ("run/model.pt", "safetensors"),
    ],
)
def test_a_wrong_path_is_not_looked_up_on_the_hub(path, message):
    with pytest.raises(SetupError, match=message):
        fetch_model(path, weights=False)


def test_the_frontend_fetches_no_weights_and_then_needs_no_hub(tmp_path):
    files = fetch_in_new_process(SMALL, HF_HUB_CACHE=str(tmp_path))
    assert "tokenizer.json" in files and "safetensors" not in files
    with mock_hub(refusal=(404, {"X-Error-Code": "RepoNotFound"}, "")) as url:
        assert fetch_in_new_process(SMALL, HF_HUB_CACHE=str(tmp_path), HF_ENDPOINT=url) == files


def test_a_partly_cached_model_is_not_taken_for_a_whole_one_offline(tmp_path):
    fetch_in_new_process(SMALL, HF_HUB_CACHE=str(tmp_path))
    (missing := next(tmp_path.glob("*/snapshots/*/tokenizer_config.json"))).unlink()
    [line] = fetch_in_new_process(SMALL, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1").splitlines()
    assert "only partly cached" in line and f"give the folder {missing.parent}" in line


@pytest.fixture
def ask_hub(tmp_path):
    """The one line that comes of fetching some/model from a mock hub, with an empty cache to begin with."""

    def ask(token="", **hub):
        with mock_hub(**hub) as url:
            env = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
            [line] = fetch_in_new_process("some/model", HF_ENDPOINT=url, HF_TOKEN=token, **env).splitlines()
        assert "Request ID" not in line and TOKEN not in line
        return line

    return ask


def says(message, code=""):
    return {"X-Error-Message": message, "X-Error-Code": code}


TOKEN = "hf_dummy"
INVALID = (401, says("Invalid credentials in Authorization header"), "")
EXPIRED = (401, says('User Access Token "ci" is expired', "RepoNotFound"), "")  # as the client reads it over https
NO_PERMISSION = (403, says("This token lacks the read permission"), "")
RATE_LIMITED = (429, {"RateLimit": '"api";r=0;t=55'}, '{"error": "We had to rate limit you"}')
REFUSALS = {
    "bad token": (TOKEN, INVALID, "Invalid cred.*HF_TOKEN to a valid"),
    "expired token": (TOKEN, EXPIRED, '401 User Access Token "ci" is expired.*HF_TOKEN to a valid'),
    "no permission": (TOKEN, NO_PERMISSION, "403 This token lacks the read permission.*HF_TOKEN to a token that may"),
    "no reason given": ("", (403, {}, ""), "403 Forbidden.*HF_TOKEN"),
    "gated": (TOKEN, (403, says("Awaiting review", "GatedRepo"), ""), "Awaiting review.*accept its terms.*HF_TOKEN"),
    "gated, no token": ("", (401, says("Log in", "GatedRepo"), ""), "accept its terms.*HF_TOKEN"),
    "missing": (TOKEN, (404, says("Not found", "RepoNotFound"), ""), "check the spelling.*HF_TOKEN"),
    "missing, no token": ("", (401, says("Invalid username", "RepoNotFound"), ""), "check the spelling.*HF_TOKEN"),
    "token needed": ("", (401, says("Log in first"), ""), "401 Log in first.*HF_TOKEN"),
    "token in curly quotes": (f"“{TOKEN}”", INVALID, "not ASCII.*HF_TOKEN"),
    "rate limit": (TOKEN, RATE_LIMITED, "429 We had to rate limit you.: try again in 55 s"),
    "rate limit, no token": ("", RATE_LIMITED, "rate limit you.: set HF_TOKEN for a higher rate limit"),
    "allowance": (TOKEN, (402, says("Over 1 TB", "EgressLimitReached"), ""), "Over 1 TB.*download allowance"),
    "disabled": (TOKEN, (403, says("Access to this resource is disabled."), ""), "is disabled.*another model"),
    "down": (TOKEN, (503, {"Content-Type": "text/html"}, "<p>\nOops"), "503 Service Unavailable.: try again later"),
    "long reason": ("", (500, {}, "It\x1b broke\n" * 1000), "500 It broke It broke.{,300}: try again later"),
}


@pytest.mark.parametrize(("token", "refusal", "expected"), REFUSALS.values(), ids=REFUSALS)
@pytest.mark.slow
def test_a_refusal_by_the_hub_is_one_line_with_its_reason_and_the_cure(ask_hub, token, refusal, expected):
    line = ask_hub(token, refusal=refusal)
    assert re.match(f"some/model .*{expected}", line) and "network" not in line
    assert ("HF_TOKEN" in line) == ("HF_TOKEN" in expected)


@pytest.mark.parametrize("refusal", [EXPIRED, NO_PERMISSION])
def test_a_refusal_of_one_file_gives_the_reason_too(ask_hub, refusal):
    files = {"config.json": "{}", "tokenizer.json": "[]"}
    reason = refusal[1]["X-Error-Message"]
    first, second = (ask_hub(TOKEN, files=files, refusal=refusal, only="tokenizer.json") for _ in range(2))
    assert re.search(f"{reason}.*HF_TOKEN", first)
    assert re.search(f"only partly cached.*{reason}.*HF_TOKEN.*give the folder", second)


def test_a_revision_must_exist_and_then_needs_no_hub(tmp_path):
    env = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
    with mock_hub({"config.json": "{}"}, revision="v2") as url:
        assert "some/model has no revision v3" in fetch_in_new_process("some/model", "v3", HF_ENDPOINT=url, **env)
        assert fetch_in_new_process("some/model", "v2", HF_ENDPOINT=url, **env) == "config.json\n"
    assert fetch_in_new_process("some/model", "v2", HF_ENDPOINT=url, **env) == "config.json\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)


@pytest.mark.parametrize("beside", [[], ["tokenizer.json"], ["config.json", "tokenizer.json"]])
def test_an_adapter_is_called_one_and_its_base_is_named(tmp_path, beside):
    write(save(tmp_path / "lora", *beside), ADAPTER)
    with pytest.raises(SetupError, match=SAYS_ADAPTER):
        fetch_model("lora", weights=True)


@pytest.mark.parametrize("config", ["{", "[]", "{}", '{"base_model_name_or_path": null}'])
def test_an_adapter_that_names_no_base_is_still_called_one(tmp_path, config):
    write(tmp_path, ADAPTER | {"adapter_config.json": config})
    with pytest.raises(SetupError, match=r"is an adapter.* its base model with --lora-modules"):
        fetch_model(str(tmp_path), weights=False)


def test_a_merged_model_may_keep_its_adapter_beside_it(tmp_path):
    write(folder := save(tmp_path / "merged", "config.json", "tokenizer.json", "model.safetensors"), ADAPTER)
    assert fetch_model("merged", weights=True) == folder


def test_an_adapter_on_the_hub_is_known_without_its_weights(ask_hub, tmp_path):
    assert re.search(SAYS_ADAPTER, ask_hub(files=ADAPTER))
    assert [file.name for file in tmp_path.glob("hub/*/snapshots/*/*")] == ["adapter_config.json"]


def test_a_hub_model_with_neither_config_is_not_called_an_adapter(ask_hub):
    assert "no config.json" in ask_hub(files={"README.md": "Hello"})


def test_an_adapter_in_s3_is_known_without_its_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with mock_s3({f"lora/{name}": text for name, text in ADAPTER.items()}) as url:
        use_s3(url, monkeypatch)
        with pytest.raises(SetupError, match=SAYS_ADAPTER):
            fetch_model("s3://models/lora", weights=True)
    assert [file.name for file in tmp_path.glob("paged/s3/*/adapter*")] == ["adapter_config.json"]
