"""A model whose layers have windows, behind `paged serve`."""

import json
import os
import signal

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.servers import HTTP, byte_model, serve
from tests.system.streams import busiest


@pytest.mark.slow
def test_a_stream_many_windows_long_outlives_its_worker_and_its_next_turn_is_cached(tmp_path):
    folder = byte_model(tiny_checkpoint(tmp_path, "gemma4"))
    body = {"prompt": list(range(3, 103)), "max_tokens": 300, "temperature": 0, "ignore_eos": True}
    body |= {"return_token_ids": True}
    with serve(folder, "--dtype", "float32", "--device", "cpu", "--dp", 2).wait_ready(2) as server:
        expected, tokens = server.post("/v1/completions", **body).json()["choices"][0]["token_ids"], []
        next_turn = server.post("/v1/completions", prompt=[*body["prompt"], *expected, 5], max_tokens=1).json()
        assert next_turn["usage"]["prompt_tokens_details"]["cached_tokens"] == 384
        server.wait_idle()
        with HTTP.stream("POST", f"{server.url}/v1/completions", json=body | {"stream": True}) as reply:
            for line in filter(lambda line: line.startswith("data: {"), reply.iter_lines()):
                before = len(tokens)
                tokens += json.loads(line[5:])["choices"][0].get("token_ids") or []
                if before < 60 <= len(tokens):
                    os.kill(busiest(server), signal.SIGKILL)
        assert (tokens, server.metrics()["resumes"]) == (expected, 1)
