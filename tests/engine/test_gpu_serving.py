"""The whole server on a GPU, with real weights where some can be had."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from paged.bench.shapes import SHAPES, write_shape, write_tokenizer
from tests.checkpoints import GRANITE_MOE, SMOL, download
from tests.clef import answering, tiny_clef
from tests.servers import HTTP, Server, byte_model, serve
from tests.system.keeping import with_standbys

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


def test_clef_through_its_sdk_is_within_bfloat16_rounding_of_cloudflares_code(gpu_only, tmp_path):
    from typesafe_sdk import Choice, TypeSafeClient

    folder, criteria = byte_model(tiny_clef(tmp_path)), {"freight": "Deliveries", "accounts": "Bills", "desk": "Else"}
    states = [f"Parcel {n} came {n * n} days late. " * (1 + 3 * n % 50) for n in range(72)]
    question = {"type": "choice", "instructions": "Who takes this?", "criteria": criteria}

    def probabilities(replies):
        return torch.tensor([list(reply["answers"]["q"]["probabilities"].values()) for reply in replies])

    def by_cloudflare(dtype):
        answer = answering(folder, dtype=dtype)
        return probabilities(
            answer({"model": "clef", "state": state, "questions": {"q": question}}) for state in states
        )

    flags = "--device", "cuda", "--dtype", "bfloat16", "--num-blocks", 1000
    with serve(folder, *flags) as server, ThreadPoolExecutor(8) as pool:
        client = TypeSafeClient(base_url=server.url, api_key="none", timeout=60)
        asked = {"q": Choice(instructions=question["instructions"], criteria=criteria)}
        ours = probabilities(pool.map(lambda state: client.system_one(state, asked).model_dump(mode="json"), states))
    exact = by_cloudflare(torch.float32)
    our_error, their_error = ((each - exact).abs().mean().item() for each in (ours, by_cloudflare(torch.bfloat16)))
    print("mean errors", our_error, their_error, "spread", exact.std().item())
    assert our_error < 2 * their_error  # on a CPU their delta nets stay in float32, and ours multiply in bfloat16
    assert their_error < exact.std() / 8, "the bound is too loose to catch anything"


def test_three_models_share_the_card_and_each_outlives_its_worker(gpu_only, tmp_path):
    def answers():
        vectors = server.post("/v1/embeddings", model="embed", input="one").raise_for_status()
        ranks = server.post("/v1/rerank", model="rerank", query="one", documents=["two"]).raise_for_status()
        text = server.post("/v1/completions", model="chat", prompt="one", temperature=0).raise_for_status()
        return vectors.json()["data"], ranks.json()["results"], text.json()["choices"]

    classifier = {"architectures": ["Qwen3ForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    write_shape("qwen3-embedding-0.6b", tmp_path / "embed")
    for name, changes in {"rerank": classifier, "chat": {}}.items():
        write_tokenizer(write_shape("qwen3-0.6b", tmp_path / name, **changes), SHAPES["qwen3-0.6b"]["vocab_size"])
    share = 20 * 2**30 / torch.cuda.get_device_properties(0).total_memory
    flags = "--gpu-memory-utilization", share, "--max-num-seqs", 32, "--max-num-batched-tokens", 2048
    with Server("serve", "embed", "rerank", "chat", "--load-format", "dummy", *flags, cwd=tmp_path) as server:
        server.wait_for(lambda: server.get("/health").is_success, 600)  # They take turns at timing their kernels.
        before = answers()
        for worker in server.ready_workers():
            os.kill(worker["pid"], signal.SIGKILL)
            assert answers() == before


def test_by_default_a_standby_goes_on_from_host_memory_and_comes_back_after_a_sleep(gpu_only, tmp_path):
    """Only the prompt's last block is read again, and it is read alone both times, so even the rounding is the same."""

    def answer():
        body = {"prompt": list(range(10, 1010)), "max_tokens": 20, "temperature": 0, "logprobs": 0, "ignore_eos": True}
        reply = server.post("/v1/completions", **body).raise_for_status().json()
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached, reply["choices"][0]["logprobs"]["token_logprobs"]

    write_tokenizer(write_shape("qwen3-0.6b", tmp_path), SHAPES["qwen3-0.6b"]["vocab_size"])
    flags = "--load-format", "dummy", "--num-blocks", 100, "--max-num-seqs", 8, "--admin-key", "admin"
    with Server("serve", tmp_path, *flags) as server:
        server.wait_for(server.ready_workers, 600)
        fresh = answer()
        from_cache = answer()
        assert fresh[0] == 0 < from_cache[0]

        (worker,) = with_standbys(server)
        os.kill(worker["pid"], signal.SIGKILL)
        assert answer() == from_cache
        assert [each["pid"] for each in with_standbys(server)] == [worker["standby_pid"]]
        assert server.series("paged_host_hit_tokens_total") == [from_cache[0]]

        server.post("/sleep", key="admin").raise_for_status()
        server.post("/wake_up", key="admin").raise_for_status()
        (worker,) = with_standbys(server)
        os.kill(worker["pid"], signal.SIGKILL)
        assert answer() in (fresh, from_cache)
