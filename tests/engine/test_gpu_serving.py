"""The whole server on a GPU, with real weights."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints import GRANITE_MOE, SMOL, download
from tests.servers import HTTP, serve

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}


@pytest.mark.parametrize("model", [SMOL, GRANITE_MOE])
def test_64_streams_get_sensible_text_and_compile_nothing(gpu_only, tmp_path, model):
    def ask(index):
        country = list(CAPITALS)[index % 4]
        body = {
            "messages": [{"role": "user", "content": f"What is the capital of {country}? Describe it."}],
            "stream": True,
            "min_tokens": 60,
            "max_tokens": 60 + index,
        }
        body |= {"temperature": 0} if index % 3 else {"temperature": 0.3, "top_p": 0.8, "seed": index, "logprobs": True}
        with HTTP.stream("POST", f"{server.url}/v1/chat/completions", json=body) as reply:
            events = [json.loads(line[5:]) for line in reply.iter_lines() if line.startswith("data: {")]
        return CAPITALS[country], "".join(event["choices"][0]["delta"].get("content") or "" for event in events)

    flags = "--device", "cuda", "--num-blocks", 1000
    with serve(download(model), *flags, env={"TRITON_CACHE_DIR": str(tmp_path)}) as server:
        assert server.get("/health").status_code == 200
        compiled = set(tmp_path.rglob("*.cubin"))
        with ThreadPoolExecutor(64) as pool:
            answers = [ask(1), *pool.map(ask, range(64))]
        print(*answers[:4], sep="\n")
        assert [text for capital, text in answers if capital not in text] == []
        assert set(tmp_path.rglob("*.cubin")) == compiled != set()
        server.wait_idle()
