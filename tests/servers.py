"""Real `paged` processes on loopback, for tests.

with serve(model_folder, "--dtype", "float32") as server:
    httpx.post(f"{server.url}/generate", json={"prompt": "Hi"})
"""

import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FAKE_ENGINE = Path(__file__).parent / "fake_engine"
OURS = ("PAGED_", "S3_", "VLLM_", "OTEL_")  # variables that a server reads
HTTP = httpx.Client(timeout=60, limits=httpx.Limits(max_connections=None, max_keepalive_connections=0), trust_env=False)

# From 32,768 up, the system chooses ports itself: it repeats them, and may give one away before its server has started.
# Each of pytest's processes has ports of its own.
PROCESS = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
PORTS = range(20_000 + PROCESS, 32_768, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
UNUSED_PORTS = iter(random.Random().sample(PORTS, len(PORTS)))  # shuffled, since another run may share the machine


def free_port():
    """One that nothing listens on, and that no other caller gets."""
    for port in UNUSED_PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError(f"no port of {PORTS} is left")


def free_endpoint():
    return f"tcp://127.0.0.1:{free_port()}"


def bearer(key):
    """The headers that send this key, if there is one."""
    return {"Authorization": f"Bearer {key}"} if key else {}


def wait_until(condition, seconds=30):
    """The condition's first true value. The limit only ends a failing test: it measures nothing."""
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, f"still false after {seconds} s"
        # Asking a server for its metrics 50 times a second takes a third of a core from what is being waited for.
        time.sleep(min(0.02 + waited / 20, 0.15))
    return value


def byte_model(folder, alphabet="a"):
    """Adds a tokenizer whose ids are bytes, and a chat template. That is all that the fake engine needs, and it
    completes a folder from `tiny_checkpoint`."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    tokenizer = Tokenizer(models.BPE(vocabulary | {f"w{id}": id for id in range(256, 300)}, []))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    short_words = pre_tokenizers.FixedLength(4)  # the library caches words, and whole prompts would look like a leak
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([as_bytes, short_words])
    tokenizer.decoder = decoders.ByteLevel()
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps({"model_type": "llama", "eos_token_id": 2}))
        save_file({"alphabet": np.frombuffer(alphabet.encode(), np.uint8)}, folder / "model.safetensors")
    return folder


class Paged:
    """One `paged` command, in an empty folder and with none of the caller's settings. Leaving `with` kills it."""

    def __init__(self, *arguments, fake=False, env=None, cwd=None, namespace=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        variables = {name: value for name, value in os.environ.items() if not name.startswith(OURS)}
        variables |= {"OMP_NUM_THREADS": "1"}
        if fake:
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(FAKE_ENGINE), variables.get("PYTHONPATH")]))
        variables |= env or {}
        command = [sys.executable, "-m", "paged", *map(str, arguments)]
        if namespace:  # a network namespace
            command = ["ip", "netns", "exec", namespace, *command]
        with self._log.open("ab") as log:
            self.process = psutil.Popen(
                command, env=variables, cwd=cwd or self._folder.name, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def __enter__(self):
        return self

    def __exit__(self, failed, *_):
        if not self._log.exists():  # a failed `wait_ready` has cleaned up
            return
        if failed:
            print(self.log[-5000:])
        self.kill()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait(self, seconds=30):
        """Its exit status."""
        wait_until(lambda: self.process.poll() is not None, seconds)
        return self.process.returncode

    def wait_for(self, condition, seconds=120):
        def check():
            ended = self.process.poll() is not None
            with suppress(httpx.TransportError):
                if value := condition():
                    return value
            assert not ended, f"it exited with status {self.process.returncode}:\n{self.log}"

        return wait_until(check, seconds)

    def wait_for_log(self, text):
        self.wait_for(lambda: text in self.log)

    def kill(self):
        """Children follow by themselves, and the tests check that they do."""
        if self.process.poll() is None:
            self.process.kill()
            self.process.wait()


class Server(Paged):
    """`paged serve` or `paged frontend` on a free port."""

    def __init__(self, *arguments, **options):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        super().__init__(*arguments, "--port", self.port, **options)

    def get(self, path, **options):
        return HTTP.get(self.url + path, **options)

    def post(self, path, key=None, **body):
        return HTTP.post(self.url + path, json=body, headers=bearer(key))

    def metrics(self):
        return self.get("/metrics", headers={"Accept": "application/json"}).json()

    def series(self, name, key=None, **labels):
        """The values of a Prometheus metric, one for each set of labels that matches."""
        text = self.get("/metrics", headers=bearer(key)).text
        samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
        return [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]

    def ready_workers(self):
        return [worker for worker in self.metrics()["workers"] if worker["state"] == "ready"]

    def wait_ready(self, workers=1):
        try:
            self.wait_for(lambda: len(self.ready_workers()) >= workers)
        except BaseException:
            self.__exit__(True)
            raise
        return self

    def wait_idle(self):
        """Until nothing is open and every block is back."""

        def idle():
            now = self.metrics()
            return now["running"] == now["waiting"] == 0 and now["free_blocks"] == now["total_blocks"] > 0

        self.wait_for(idle, 30)


def serve(model, *flags, **options):
    """`paged serve`, once it is ready. With `fake=True` it runs the engine of tests/fake_engine."""
    return Server("serve", model, *flags, **options).wait_ready()
