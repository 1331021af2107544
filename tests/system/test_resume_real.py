"""The real engine in float32: a stream whose worker dies equals one that nothing disturbed."""

import json
import os
import signal

import psutil
import pytest

from tests import heads
from tests.checkpoints import tiny_checkpoint
from tests.servers import Server, byte_model, serve
from tests.system.streams import Stream, busiest

LONG = {"max_tokens": 400, "ignore_eos": True, "return_token_ids": True}
LETTERS = {"type": "string", "pattern": "^[a-z]{400}$"}
PAIRS = ["aa", "bb", "cc", "aba"]
KINDS = {
    "greedy": {"prompt": "Once upon a time", **LONG},
    "seeded choices": {"prompt": "Three ways", "n": 3, "temperature": 1, "top_p": 0.9, "seed": -7, **LONG},
    "penalties": {
        "prompt": "Again",
        "frequency_penalty": 0.5,
        "presence_penalty": 1,
        "repetition_penalty": 1.2,
        **LONG,
    },
    "logprobs": {"prompt": "Score this prompt too", "logprobs": 2, "echo": True, **LONG},
    "min_tokens": {"prompt": "Not yet", "max_tokens": 450, "min_tokens": 400, "logit_bias": {"2": 100}},
    "filtered": {"prompt": "No pairs", "allowed_token_ids": [97, 98, 99], "bad_words": PAIRS, **LONG},
    "grammar": {
        "prompt": "Left out, and then kept",
        "truncate_prompt_tokens": 4,
        "guided_grammar": 'root ::= [a-z]{400} "." [a-z]{9}',
        "stop": ".",
        "include_stop_str_in_output": True,
        "max_tokens": 450,
    },
    "schema": {
        "path": "/v1/chat/completions",
        "messages": [{"role": "user", "content": "Letters, please"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "letters", "schema": LETTERS}},
    },
}


def outcome(stream):
    """All that the client got, apart from logprobs and what the prefix cache held."""
    choices = [
        (stream.text(i), [id for piece in pieces for id in piece.get("token_ids", ())], pieces[-1]["finish_reason"])
        for i in range(stream.body.get("n", 1))
        if (pieces := stream.ended().pieces(i))
    ]
    return choices, stream.usage["prompt_tokens"], stream.usage["completion_tokens"]


def logprobs(stream):
    return [value for piece in stream.pieces() for value in piece["logprobs"]["token_logprobs"]]


def test_every_kind_of_request_continues_on_the_replacement(tiny):
    with serve(tiny, "--dtype", "float32") as server:
        calm = {kind: Stream(server, **body) for kind, body in KINDS.items()}
        wanted = {kind: outcome(stream) for kind, stream in calm.items()}
        assert len(json.loads(calm["schema"].text())) == 400
        assert calm["min_tokens"].usage["completion_tokens"] == 401
        assert set(filtered := calm["filtered"].text()) <= set("abc") and not any(p in filtered for p in PAIRS)
        assert calm["grammar"].text()[400:] == "." and calm["grammar"].usage["prompt_tokens"] == 4

        streams = {kind: Stream(server, **body) for kind, body in KINDS.items()}
        for stream in streams.values():
            stream.started()
        os.kill(busiest(server), signal.SIGKILL)
        assert {kind: outcome(stream) for kind, stream in streams.items()} == wanted
        assert logprobs(streams["logprobs"])[1:] == pytest.approx(logprobs(calm["logprobs"])[1:], abs=1e-3)
        assert server.metrics()["resumes"] == 10
        assert ": waiting" in streams["greedy"].lines
        server.wait_idle()


@pytest.mark.slow
def test_speculating_streams_move_to_the_other_worker(tiny):
    with Server("serve", tiny, "--dtype", "float32", "--dp", 2, "--speculative-tokens", 3).wait_ready(2) as server:
        bodies = [{"prompt": f"{i} abcabcabcabc", **LONG} for i in range(4)]
        wanted = [outcome(stream) for stream in [Stream(server, **body) for body in bodies]]
        for fault in signal.SIGSTOP, signal.SIGTERM, signal.SIGKILL:
            resumes = server.wait_ready(2).metrics()["resumes"]
            streams = [stream.started() for stream in [Stream(server, **body) for body in bodies]]
            victim = psutil.Process(busiest(server))
            victim.send_signal(fault)
            assert [outcome(stream) for stream in streams] == wanted
            assert server.metrics()["resumes"] > resumes
            if fault == signal.SIGSTOP:
                victim.resume()
        assert sum(server.series("paged_drafted_tokens_total")) > 0


@pytest.mark.slow
def test_a_head_from_a_vllm_line_drafts_before_and_after_a_kill(tmp_path):
    folder = byte_model(tiny_checkpoint(tmp_path / "model"))
    target = heads.load_target(folder)
    heads.speculators_head("eagle3", target, tmp_path / "head", layers={"vocab_size": target.config.vocab_size})
    drafting = json.dumps({"method": "eagle3", "model": str(tmp_path / "head"), "num_speculative_tokens": 2})
    with serve(folder, "--dtype", "float32", "--speculative-config", drafting) as server:
        # At this temperature the noise decides, and the head draws with the same noise.
        body = {"prompt": "A prompt", **LONG, "max_tokens": 300, "temperature": 2, "seed": 1}
        wanted = outcome(Stream(server, **body))
        stream = Stream(server, **body).started()
        os.kill(busiest(server), signal.SIGKILL)
        assert outcome(stream) == wanted
        assert server.metrics()["resumes"] == 1

        def total(name):
            return sum(server.series(f"vllm:spec_decode_num_{name}_total"))

        first, second = server.series("vllm:spec_decode_num_accepted_tokens_per_pos_total")
        assert 0 < second < first < total("drafts") < total("draft_tokens") <= 2 * total("drafts")
        assert first + second == total("accepted_tokens") == sum(server.series("paged_accepted_drafts_total"))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h", "glm4_moe_lite"])
def test_a_recurrent_state_or_a_latent_is_rebuilt_on_the_replacement(tmp_path, family):
    with serve(byte_model(tiny_checkpoint(tmp_path, family)), "--dtype", "float32") as server:
        body = KINDS["seeded choices"] | {"prompt": "A prompt that is long enough for a snapshot", "max_tokens": 200}
        wanted = outcome(Stream(server, **body))
        stream = Stream(server, **body).started()
        os.kill(busiest(server), signal.SIGKILL)
        assert outcome(stream) == wanted
        assert server.metrics()["resumes"] > 0


@pytest.mark.slow
def test_a_stream_outlives_a_tensor_parallel_rank(tiny):
    with serve(tiny, "--dtype", "float32", "--tp", 2) as server:
        body = KINDS["greedy"] | {"max_tokens": 150}
        wanted = outcome(Stream(server, **body))
        stream = Stream(server, **body).started()
        (follower,) = psutil.Process(busiest(server)).children()
        follower.kill()
        assert outcome(stream) == wanted
        assert server.metrics()["resumes"] == 1
