import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from paged_common.model_files import DEFAULT_MODEL, INDEX, ModelVariables, fetch_model, model_name
from paged_inference_engine import SetupError

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def no_variables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ModelVariables.model_fields:
        monkeypatch.delenv(name.upper(), raising=False)


def save(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).write_text(f"{folder.name}/{name}")
    return folder


def fetch_in_new_process(model, **env):
    """The hub's client reads its variables once, on import."""
    code = f"""
import sys
from paged_common.model_files import SetupError, fetch_model
try:
    print(*sorted(file.name for file in fetch_model({model!r}, weights=False).iterdir()))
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
    [("./modle", "does not exist"), ("~no-such-user/m", "does not exist"), ("run/model.pt", "safetensors")],
)
def test_a_wrong_path_is_not_looked_up_on_the_hub(path, message):
    with pytest.raises(SetupError, match=message):
        fetch_model(path, weights=False)


@pytest.fixture
def refusing_hub(request):
    status, code = request.param

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("refusing_hub", "remedy"),
    [((404, "RepoNotFound"), "check the spelling"), ((403, "GatedRepo"), "accept its terms"), ((403, ""), "network")],
    indirect=["refusing_hub"],
)
def test_a_refusal_by_the_hub_is_one_line_with_a_remedy(tmp_path, refusing_hub, remedy):
    [line] = fetch_in_new_process("some/model", HF_ENDPOINT=refusing_hub, HF_HOME=str(tmp_path)).splitlines()
    assert "some/model" in line and remedy in line


@pytest.mark.parametrize("refusing_hub", [(404, "RepoNotFound")], indirect=True)
def test_the_frontend_fetches_no_weights_and_then_needs_no_hub(tmp_path, refusing_hub):
    files = fetch_in_new_process(SMALL, HF_HUB_CACHE=str(tmp_path))
    assert "tokenizer.json" in files and "safetensors" not in files
    assert fetch_in_new_process(SMALL, HF_HUB_CACHE=str(tmp_path), HF_ENDPOINT=refusing_hub) == files


def test_a_partly_cached_model_is_not_taken_for_a_whole_one_offline(tmp_path):
    fetch_in_new_process(SMALL, HF_HUB_CACHE=str(tmp_path))
    (missing := next(tmp_path.glob("*/snapshots/*/tokenizer_config.json"))).unlink()
    [line] = fetch_in_new_process(SMALL, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1").splitlines()
    assert "only partly cached" in line and f"give the folder {missing.parent}" in line
