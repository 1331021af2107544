"""Follows a page as a reader would: in one empty folder, from top to bottom, with servers left running.

Three things differ from the page. Each port is swapped for a free one. A tiny model, which starts at once and says
little, stands in for the default one and for `LARGE_MODEL`. The hub is offline once `SMALL_MODELS` are fetched, so no
example starts a long download.
"""

import multiprocessing
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from paged_common.sources.model_files import fetch_model
from tests.checkpoints import SMOL_VLM
from tests.docs import interpreter
from tests.docs.examples import ASSIGNMENTS
from tests.frontend.scripted import scripted_checkpoint
from tests.retrievers import MINILM, MS_MARCO, lora
from tests.servers import HTTP, OURS, Paged, free_port

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_MODELS = SMOL, SMOL_VLM, MINILM, MS_MARCO
LARGE_MODEL = "Qwen/Qwen3-8B"
RUNNABLE = {"paged", "curl", "cat", "echo", "export"}  # a command that starts otherwise must be excused

HTTP_PORT, WORKER_PORT = "8000", "5555"  # the defaults
PORT = re.compile(r"(localhost:|127\.0\.0\.1:|--port[ =]|PAGED_PORT=)(\d+)")
SERVERS = re.compile(rf"{ASSIGNMENTS}paged (serve|frontend|worker)\b")
PRELUDE = f"""set -eo pipefail
paged() {{ {shlex.quote(sys.executable)} -m paged "$@"; }}
curl() {{ command curl --fail-with-body --silent --show-error --noproxy '*' "$@"; }}
"""


def expand(command, folder):
    """Returns the variables that a `paged` command sets, and its arguments as bash would pass them."""
    script = f"paged() {{ printf '%s\\0' \"$@\"; }}\n{command}"
    shell = subprocess.run([shutil.which("bash"), "-c", script], cwd=folder, env={"PATH": ""}, capture_output=True)
    assert shell.stdout and not shell.stderr, shell.stderr
    assignments = shlex.split(re.match(ASSIGNMENTS, command)[0])
    return dict(each.split("=", 1) for each in assignments), shell.stdout.decode().split("\0")[:-1]


class Reader(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._ports = defaultdict(free_port)  # by the page's port
        self._servers = {}  # by the port that each listens on
        self._exports = ""
        self._model = scripted_checkpoint(Path(self.enter_context(TemporaryDirectory())))
        worker = f"tcp://127.0.0.1:{self._ports[WORKER_PORT]}"
        self._variables = {name: value for name, value in os.environ.items() if not name.startswith(OURS)} | {
            "HF_HUB_OFFLINE": "1",
            "PAGED_MODEL": str(self._model),
            "PAGED_PORT": str(self._ports[HTTP_PORT]),
            "PAGED_BIND": worker,
            "PAGED_WORKERS": worker,
        }
        spawn = multiprocessing.get_context("spawn")
        python = ProcessPoolExecutor(1, spawn, initializer=interpreter.set_up, initargs=(folder, self._variables))
        self._python = self.enter_context(python)

    def follow(self, example):
        text = self._prepare(example.text)
        if example.language == "sh" and SERVERS.match(text):
            self._start_server(text)
            return
        default_port = self._ports[HTTP_PORT]
        if default_port not in self._servers and (f":{default_port}" in text or "paged chat" in text):
            self._start_server("paged serve")  # the page takes a running server for granted
        if example.language == "python":
            printed = self._python.submit(interpreter.run, text, str(example)).result()
            assert example.printed in (None, printed), f"{example} printed:\n{printed}"
        elif example.program == "export":
            self._exports += f"{text}\n"
        else:
            self._run_command(example, text)

    def _prepare(self, text):
        """Provides the models that the text names, and returns it with our stand-ins and ports."""
        text = text.replace(LARGE_MODEL, str(self._model)).replace("s3://my-bucket/support-lora", "./sql-lora")
        for model in SMALL_MODELS:
            if model in text:
                fetch_model(model, weights=True)
        if "./sql-lora" in text and not (self._folder / "sql-lora").exists():
            lora(self._folder / "sql-lora", self._model, seed=0, init_lora_weights=True)
        text = re.sub(r"paged probe(?=\s*(#|--|$))", f"paged probe tcp://127.0.0.1:{WORKER_PORT}", text)
        if "path/to/model" in text:
            text = text.replace("path/to/model", str(fetch_model(SMOL, weights=True)))
        return PORT.sub(lambda found: f"{found[1]}{self._ports[found[2]]}", text)

    def _run_command(self, example, text):
        assert example.program in RUNNABLE, f"{example} is neither excused nor safe to run"
        if example.program == "curl":
            assert re.search(r"(localhost|127\.0\.0\.1):", text), f"{example} would leave this machine"
        shell = subprocess.run(
            ["bash", "-c", PRELUDE + self._exports + text],
            cwd=self._folder,
            env=self._variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        has_failed_row = re.search(r"Line \d+ failed", shell.stderr)  # `paged run-batch` exits 0 even so
        assert shell.returncode == 0 and not has_failed_row, f"{example}:\n{shell.stdout}\n{shell.stderr}"

    def _start_server(self, command):
        """Waits until it is ready. It takes the place of an earlier server on the same port."""
        variables, arguments = expand(command, self._folder)
        is_worker = arguments[0] == "worker"
        given_port = re.search(r"--bind[ =]\S+:(\d+)" if is_worker else r"(?:--port[ =]|PAGED_PORT=)(\d+)", command)
        port = int(given_port[1]) if given_port else self._ports[WORKER_PORT if is_worker else HTTP_PORT]
        if earlier := self._servers.get(port):
            earlier.process.terminate()
            earlier.wait()
        server = self.enter_context(Paged(*arguments, cwd=self._folder, env=self._variables | variables))
        self._servers[port] = server
        if is_worker:
            server.wait_for_log("Worker is warm")
        else:
            server.wait_for(lambda: HTTP.get(f"http://127.0.0.1:{port}/health").is_success)
