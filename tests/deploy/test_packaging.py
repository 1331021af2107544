"""The last commit, installed as users install it: outside the checkout, with no extras and no pins but torch's."""

import json
import os
import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.deploy.files import ROOT
from tests.servers import HTTP, byte_model, free_port, wait_until

pytestmark = [pytest.mark.tools, pytest.mark.timeout(900)]

[TORCH] = re.findall("^torch==.*", (ROOT / "constraints.txt").read_text(), re.MULTILINE)  # a CPU build, in CI
CONFIG = {"model_type": "gpt2", "vocab_size": 300, "n_embd": 64, "n_head": 4, "n_layer": 1, "n_positions": 64}
GENERATE = """
from paged_inference_engine import Engine, EngineConfig, Request, Sampling
engine = Engine.load("model", EngineConfig(device="cpu", load_format="dummy", num_blocks=4))
engine.add(Request("a", [1, 2, 3], Sampling(max_tokens=5, ignore_eos=True)))
assert len(engine.run_until_done()["a"].tokens) == 5
"""


def lend_torch(venv):
    """Spares pip gigabytes of torch and its CUDA libraries. They stay outside the venv, so pip never changes them."""
    lent = venv.parent / "lent"
    lent.mkdir()
    for path in Path(distribution("torch").locate_file("")).iterdir():
        if re.fullmatch(r"torch|torchgen|torch-.*|nvidia|nvidia_(?!ml_py).*", path.name):
            (lent / path.name).symlink_to(path)
    [site_packages] = venv.glob("lib/*/site-packages")
    (site_packages / "lent.pth").write_text(str(lent))


def assert_serves(folder):
    port = free_port()
    command = f"venv/bin/paged serve model --device cpu --load-format dummy --num-blocks 4 --port {port}"
    with subprocess.Popen(command.split(), cwd=folder, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("Ready at" in line for line in server.stderr)
            url = f"http://127.0.0.1:{port}"
            wait_until(lambda: HTTP.get(f"{url}/health").is_success)
            reply = HTTP.post(f"{url}/generate", json={"prompt": "Hi", "max_tokens": 5, "ignore_eos": True})
            assert reply.json()["usage"]["completion_tokens"] == 5
            assert HTTP.get(f"{url}/static/chat.js").is_success
        finally:
            server.terminate()


def test_the_engine_from_a_tag_and_the_server_from_a_wheel_and_from_git(tmp_path, monkeypatch):
    def run(*command):
        subprocess.run(command, cwd=tmp_path, check=True)

    def pip(arguments):
        run("venv/bin/pip", "--quiet", *arguments.split())

    for name in [name for name in os.environ if name.startswith(("PYTHONPATH", "PAGED_"))]:
        monkeypatch.delenv(name)
    (byte_model(tmp_path / "model") / "config.json").write_text(json.dumps(CONFIG))
    run("git", "clone", "--quiet", ROOT, "clone")
    run("git", "-C", "clone", "tag", "trial")
    run(sys.executable, "-m", "venv", "venv")
    lend_torch(tmp_path / "venv")
    url = f"git+{(tmp_path / 'clone').as_uri()}@trial"

    pip(f"install --no-compile {TORCH} {url}#subdirectory=engine")
    run("venv/bin/python", "-c", GENERATE)
    pip("uninstall --yes paged-inference-engine")

    pip("wheel --no-deps ./clone")
    [wheel] = tmp_path.glob("paged_serving-*.whl")
    for source in wheel.name, url:
        pip(f"install --no-compile {source}")
        assert_serves(tmp_path)
        run("venv/bin/python", "-c", "import paged_frontend.images.fetching")  # A model for text never imports it.
        pip("uninstall --yes paged-serving")
