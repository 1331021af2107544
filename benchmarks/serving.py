"""`paged serve` on a shape with random weights: start to first token, then streaming rates over HTTP.

python benchmarks/serving.py llama-3.2-1b [flags of paged serve]
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from paged.bench.shapes import SHAPES, write_shape, write_tokenizer

PAGED = [sys.executable, "-m", "paged"]


def await_first_token(url: str, server: subprocess.Popen[bytes]) -> None:
    request = {"model": "shape", "prompt": "Hi", "max_tokens": 1}
    with httpx.Client(timeout=60) as client:
        while server.poll() is None:
            with suppress(httpx.TransportError):
                if client.post(f"{url}/v1/completions", json=request).is_success:
                    return
            time.sleep(0.05)
    sys.exit("the server did not start")


@contextmanager
def served(program: list[str], shape: str, *flags: str) -> Iterator[str]:
    """The URL of a server that has answered. `program` is ours or vLLM, which take the same flags."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, address = f"http://127.0.0.1:{port}", ["--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryDirectory() as name:
        write_tokenizer(write_shape(shape, Path(name)), SHAPES[shape]["vocab_size"])
        command = [*program, "serve", name, "--load-format", "dummy", "--served-model-name", "shape", *address, *flags]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=sys.stderr) as server:
            try:
                await_first_token(url, server)
                print(json.dumps({"first_token_seconds": round(time.perf_counter() - started, 1)}), flush=True)
                yield url
            finally:
                server.terminate()


def main(shape: str, *flags: str) -> None:
    with served(PAGED, shape, *flags) as url:
        for workload in ("single", "mixed") * 3:
            subprocess.run([*PAGED, "bench", "http", url, "--workload", workload, "--json"], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
