"""TRL's own `VLLMClient` against `paged serve`, judged by Transformers."""

import pytest
import torch
from trl.generation import vllm_client

from tests.engine.driving import oracle
from tests.frontend.clients import PING, say
from tests.retrievers import lora
from tests.servers import bearer, serve

KEY = "trainer"
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for message in messages %}{{ message.content }}{% endfor %}"
)
WHOLE = {"ignore_eos": True}


class Client(vllm_client.VLLMClient):
    def check_server(self, *arguments):
        self.session.headers.update(bearer(KEY))
        super().check_server(*arguments)


@pytest.fixture(scope="module")
def client(tiny, tmp_path_factory):
    flags = "--device", "cpu", "--dtype", "float32", "--num-blocks", 64, "--no-warmup", "--chat-template", TEMPLATE
    for_trl = "--logprobs-mode", "processed_logprobs", "--max-logprobs", 100, "--api-key", "other", "--admin-key", KEY
    cache = {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}
    with serve(tiny, *flags, *for_trl, env=cache) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(vllm_client, "is_vllm_available", lambda: True)  # Only its weight updates use vLLM.
        client = Client(base_url=server.url)
        with client.session:
            yield client


@pytest.fixture(scope="module")
def logprobs_of(tiny):
    """Gives the distribution at each position of a completion."""
    model = oracle(tiny)

    def logprobs_of(prompt, completion, temperature=1.0):
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        return (logits / temperature).log_softmax(1)

    return logprobs_of


def assert_close(logprobs, ids, expected):
    for values, tokens, row in zip(logprobs, ids, expected, strict=True):
        assert values == pytest.approx(row[tokens].tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("call", "prompts"),
    [("generate", ["Hi", "Hello"]), ("generate", [[*b"Hi"], [*b"Hello"]]), ("chat", [say("Hi"), say("Hello")])],
)
def test_it_samples_with_the_logprobs_of_its_temperature(client, logprobs_of, call, prompts):
    output = getattr(client, call)(prompts, n=2, temperature=0.7, max_tokens=5, logprobs=2, generation_kwargs=WHOLE)
    assert output["prompt_ids"] == [[*b"Hi"], [*b"Hello"]]
    assert [len(completion) for completion in output["completion_ids"]] == [5] * 4
    for index, completion in enumerate(output["completion_ids"]):
        expected = logprobs_of(output["prompt_ids"][index // 2], completion, temperature=0.7)
        ids = output["logprob_token_ids"][index]
        assert [row[:2] for row in ids] == expected.topk(2).indices.tolist()
        assert all(token in row for token, row in zip(completion, ids, strict=True))
        assert_close(output["logprobs"][index], ids, expected)


def test_it_samples_under_a_regex_and_without_logprobs(client):
    output = client.generate(["Hi"], structured_outputs_regex="abc", logprobs=None)
    assert (bytes(output["completion_ids"][0][:3]), output["logprobs"]) == (b"abc", None)
    assert client.chat([say("Hi")], logprobs=None)["logprobs"] is None


def test_its_tools_reach_the_prompt_with_tool_choice_auto(client):
    tools = [{"type": "function", "function": PING}]
    output = client.chat([say("Hi")], tools=tools, generation_kwargs={"tool_choice": "auto"})
    assert b'"ping"' in bytes(output["prompt_ids"][0])


def test_it_scores_tokens_that_are_not_among_the_likeliest(client, logprobs_of):
    prompt, completion = [*b"Hi"], [*b" there, reader"]
    output = client.get_sequence_logprobs([prompt + completion], [len(prompt)], temperature=0.5)
    expected = logprobs_of(prompt, completion)  # As in vLLM, no temperature applies to given tokens.
    (ids,) = output["logprob_token_ids"]
    assert any(token not in row for token, row in zip(completion, ids, strict=True))
    torch.testing.assert_close(torch.tensor(output["logprobs"][0]), expected.topk(100).values, atol=1e-3, rtol=0)
    assert_close(output["logprobs"][0], ids, expected)
    assert_close(output["actual_logprobs"][0], [[token] for token in completion], expected)


def test_it_loads_each_new_policy_as_an_adapter(client, tiny, tmp_path):
    for version in 1, 2:
        name = f"policy-{version}"
        merged = lora(tmp_path, tiny, seed=version)  # The trainer saves over the last one.
        client.load_lora_adapter(name, str(tmp_path))
        client.unload_lora_adapter(f"policy-{version - 1}")
        output = client.generate(["Hi"], max_tokens=5, logprobs=2, generation_kwargs=WHOLE | {"model": name})
        logits = merged(torch.tensor([[*b"Hi", *output["completion_ids"][0]]])).logits[0, 1:-1]
        assert_close(output["logprobs"][0], output["logprob_token_ids"][0], logits.log_softmax(1))
    listed = client.session.get(f"{client.base_url}/v1/models").json()["data"]
    assert [each["id"] for each in listed[1:]] == ["policy-2"]


def test_it_resets_the_prefix_cache(client):
    def cached():
        reply = client.session.post(f"{client.base_url}/v1/completions", json={"prompt": "x" * 40, "max_tokens": 1})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached()] == [0, 32]
    client.reset_prefix_cache()
    assert cached() == 0
