"""LoRA adapters behind a server. On the fake engine, each answers in an alphabet of its own."""

import json
import os
import signal

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.fake_engine.fake_engine import expected_text
from tests.retrievers import lora
from tests.servers import Paged, Server, free_endpoint, serve
from tests.system.streams import Stream, busiest

CHAT = [{"role": "user", "content": "Hi"}]
ALPHABETS = {"base": "a", "upper": "A", "org/signs": "!"}


def fake_adapter(folder, alphabet):
    folder.mkdir()
    (folder / "adapter_config.json").write_text("{}")
    save_file({"alphabet": np.frombuffer(alphabet.encode(), np.uint8)}, folder / "adapter_model.safetensors")
    return folder


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    signs = json.dumps({"name": "org/signs", "path": str(fake_adapter(folder / "signs", "!"))})
    modules = f"upper={fake_adapter(folder / 'upper', 'A')}", signs
    return "--served-model-name", "base", "--enable-lora", "--lora-modules", *modules, "--max-lora-rank", 64


@pytest.fixture(scope="module")
def server(model, flags):
    with serve(model, *flags, fake=True) as server:
        yield server


def test_they_are_listed_under_their_model(server):
    listed = {each["id"]: each["parent"] for each in server.get("/v1/models").json()["data"]}
    assert listed == {"base": None, "upper": "base", "org/signs": "base"}
    assert server.get("/v1/models/org%2Fsigns").json()["parent"] == "base"
    assert server.post("/generate", prompt="Hi", model="other").status_code == 404
    assert "use /generate, /v1/completions" in server.post("/v1/embeddings", input="Hi").json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"prompt": "Hi", "max_tokens": 12}),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 12}),
        ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 12}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 12}),
        ("/v1/messages", {"messages": CHAT, "max_tokens": 12}),
    ],
)
def test_model_picks_one_on_every_api(server, path, body):
    for name, alphabet in ALPHABETS.items():
        reply = server.post(path, model=name, temperature=0, **body)
        assert json.dumps(expected_text("Hi", 12, alphabet=alphabet)) in reply.text
        assert path == "/generate" or reply.json()["model"] == name


def test_streams_resume_on_the_replacement(server):
    streams = {name: Stream(server, model=name, prompt="Hi", max_tokens=200) for name in ALPHABETS}
    for stream in streams.values():
        stream.started()
    os.kill(busiest(server), signal.SIGKILL)
    for name, stream in streams.items():
        assert stream.ended().text() == expected_text("Hi", 200, alphabet=ALPHABETS[name])
    assert server.metrics()["resumes"] == 3
    assert len({event["system_fingerprint"] for stream in streams.values() for event in stream.events}) == 3


@pytest.mark.slow
def test_a_stream_goes_only_where_its_adapter_is_the_same(model, tmp_path):
    endpoints = [free_endpoint() for _ in range(3)]
    old, new = fake_adapter(tmp_path / "old", "A"), fake_adapter(tmp_path / "new", "!")

    def worker(index, *flags):
        return Paged("worker", model, "--bind", endpoints[index], *flags, fake=True, env={"FAKE_STEP_SECONDS": "0.02"})

    def text(name):
        return server.post("/generate", model=name, prompt="Hi", temperature=0, max_tokens=5).json()["text"]

    with (
        Server("frontend", model, "--workers", ",".join(endpoints), "--lora-modules", "absent=anywhere") as server,
        worker(0),
        worker(1, "--lora-modules", f"tuned={old}") as first,
    ):
        server.wait_ready(2)
        assert {text("tuned") for _ in range(4)} == {expected_text("Hi", 5, alphabet="A")}
        refusal = server.post("/generate", model="absent", prompt="Hi")
        assert refusal.status_code == 503 and "no worker has the adapter absent" in refusal.text
        stream = Stream(server, model="tuned", prompt="Hi", max_tokens=100).started()
        first.kill()
        with worker(2, "--lora-modules", f"tuned={new}"):
            assert text("tuned") == expected_text("Hi", 5, alphabet="!")
            with worker(1, "--lora-modules", f"tuned={old}"):
                assert stream.ended().text() == expected_text("Hi", 100, alphabet="A")


@pytest.mark.slow
def test_a_batch_names_each_rows_adapter_and_carries_on(model, flags, tmp_path):
    bodies = [{"model": name, "prompt": "Hi", "temperature": 0} for name in ("upper", "base")]
    rows = [json.dumps({"custom_id": body["model"], "url": "/v1/completions", "body": body}) for body in bodies]
    for count in 1, 2:
        (tmp_path / "in.jsonl").write_text("\n".join(rows[:count]))
        with Paged("run-batch", model, "-i", "in.jsonl", "-o", "out.jsonl", *flags, cwd=tmp_path, fake=True) as run:
            assert run.wait() == 0
    answers = [json.loads(line)["response"]["body"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    expected = [(name, expected_text("Hi", 16, alphabet=ALPHABETS[name])) for name in ("upper", "base")]
    assert [(answer["model"], answer["choices"][0]["text"]) for answer in answers] == expected


@pytest.mark.slow
def test_real_adapters_share_a_batch_and_match_their_merged_models_through_a_kill(tiny, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    models = {name: lora(tmp_path / name, tiny, seed=rank, r=rank) for name, rank in [("one", 4), ("two", 8)]}
    models["base"] = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    prompt = list(b"A prompt that is long enough to be found in the prefix cache")
    body = {"prompt": prompt, "max_tokens": 400, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}
    flags = "--served-model-name", "base", "--lora-modules", f"one={tmp_path / 'one'}", f"two={tmp_path / 'two'}"
    with serve(tiny, *flags, "--device", "cpu", "--dtype", "float32") as server:
        [worker] = server.ready_workers()
        streams = {name: Stream(server, model=name, **body) for name in models}
        for stream in streams.values():
            stream.started()
        os.kill(worker["pid"], signal.SIGKILL)
        pieces = {name: stream.ended().pieces() for name, stream in streams.items()}
        assert server.metrics()["resumes"] == 3
    for name, model in models.items():
        tokens = [token for piece in pieces[name] for token in piece["token_ids"]]
        ours = [value for piece in pieces[name] for value in piece["logprobs"]["token_logprobs"]]
        theirs = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert ours == pytest.approx(theirs[range(400), tokens].tolist(), abs=1e-3)
