"""A tiny Clef behind `paged serve`, against Cloudflare's own code."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from typesafe_sdk import Choice, Noul, Score, TypeSafeBadRequestError, TypeSafeClient

from paged_common.sources.model_files import fetch_model
from paged_inference_engine import SetupError
from tests.clef import answering, tiny_clef
from tests.pictures import add_special_tokens, data_url, noise, saved
from tests.quantizing import PRODUCTS, compress
from tests.servers import Paged, Server, byte_model
from tests.system.streams import busiest

NOUL = {"type": "noul", "instructions": "Is it late?"}
ODD_QUESTIONS = {
    "bare": {"type": "noul"},
    "één": {"type": "noul", "instructions": "", "criteria": {"true": None, "false": {"b": 1.0, "a": "é"}, "more": 1}},
    "order": {"type": "choice", "instructions": ["a", {"z": 0}], "criteria": {"b": None, "Z": 0, "a": "", "": False}},
    "many levels": {"type": "score", "instructions": 0, "criteria": [None, *range(11)]},
}


@pytest.fixture(scope="module")
def clef(tmp_path_factory):
    """In the plugin's layout. The engine's tests have the published one."""
    folder = byte_model(tiny_clef(tmp_path_factory.mktemp("clef") / "clef-flash", "clef_head", sees=True))
    (folder / "joint_schema_model.py").write_text("raise SystemExit('a checkpoint must never be run')")
    add_special_tokens(folder, {296: "<|vision_start|>", 297: "<|vision_end|>", 298: "w298", 299: "<|image_pad|>"})
    return folder


@pytest.fixture(scope="module")
def server(clef):
    with Server("serve", "--model", clef, "--dtype", "float32", "--device", "cpu", "--dp", 2).wait_ready(2) as running:
        yield running


@pytest.fixture(scope="module")
def theirs(clef):
    return answering(clef, "clef_head")


def assert_same(ours, expected):
    """The same fields and words, probabilities in the same order, and numbers within 0.001."""
    if isinstance(expected, dict):
        assert ours.keys() == expected.keys()
        assert list(ours.get("probabilities", ())) == list(expected.get("probabilities", ()))
        for key, value in expected.items():
            assert_same(ours[key], value)
    else:
        assert ours == (pytest.approx(expected, abs=0.001) if isinstance(expected, float) else expected)


def ask(server, **body):
    return server.post("/v1/systemone", **{"model": "clef", "state": "late", "questions": {"q": NOUL}} | body)


def test_the_sdk_gets_cloudflares_answers(server, theirs):
    state, questions = (
        {"ticket": "The bike came nine days late.", "amount": 12.0},
        {
            "late": Noul(instructions="Was the delivery late?"),
            "desk": Choice(instructions="Who takes this?", criteria={"freight": "Deliveries", "accounts": None}),
            "mood": Score(instructions="How cross?", criteria=["Relaxed", {"level": "Irked"}, "Livid"]),
        },
    )
    reply = TypeSafeClient(base_url=server.url, api_key="none", timeout=60).system_one(state, questions)
    plain = {id: question.model_dump(mode="json", exclude_none=True) for id, question in questions.items()}
    plain["desk"]["criteria"] = questions["desk"].criteria
    expected = theirs({"model": "jev-latest", "state": state, "questions": plain})
    assert_same(reply.model_dump(mode="json", include=set(expected)), expected)
    assert 0.01 < reply.answers["late"].noul < 0.99, "a certain answer would hide an error"


@pytest.mark.parametrize("state", [None, 3, "", "a w298 b", [{"b": None, "a": "ü"}]])
def test_any_json_is_a_state_or_a_description(server, theirs, state):
    body = {"model": "any name", "state": state, "questions": ODD_QUESTIONS}
    assert_same(ask(server, **body).json(), theirs(body))


def test_a_long_state_is_refused_or_cut_as_cloudflare_cuts_it(server, theirs):
    with pytest.raises(TypeSafeBadRequestError, match=r"state has 17000 tokens.*truncate_prompt_tokens"):
        TypeSafeClient(base_url=server.url, api_key="none").system_one("long " * 3400, {"q": Noul(instructions="So?")})
    body = {"model": "clef", "state": "word " * 400, "questions": {"q": NOUL}}
    assert_same(ask(server, **body, truncate_prompt_tokens=900).json(), theirs(body, max_length=900))
    assert "the questions alone" in ask(server, truncate_prompt_tokens=400).json()["error"]["message"]


def test_new_questions_reuse_a_state(server, theirs):
    def hits():
        server.wait_idle()
        return sum(server.series("paged_prefix_hit_tokens_total"))

    body = {"model": "clef", "state": "seen " * 200, "questions": ODD_QUESTIONS}
    assert ask(server, state=body["state"]).is_success
    before = hits()
    assert_same(ask(server, **body).json(), theirs(body))
    assert hits() - before > len(body["state"])


@pytest.mark.slow
def test_images_get_cloudflares_answers_and_are_never_cut(server, theirs):
    def both(pictures, state="late", longest=16384):
        body = {"model": "clef", "state": state, "questions": ODD_QUESTIONS}
        urls = [data_url(saved(picture)) for picture in pictures]
        ours = ask(server, **body, images=urls, truncate_prompt_tokens=longest).json()
        assert_same(ours, theirs(body | {"images": pictures}, max_length=longest))
        return ours

    first = both([noise(33, 14, 1), noise(17, 90, 2)])
    assert both([noise(33, 14, 3), noise(17, 90, 2)])["answers"] != first["answers"]
    longest = first["usage"]["input_tokens"] + 5
    assert both([noise(33, 14, 1), noise(17, 90, 2)], "late " * 50, longest)["usage"]["input_tokens"] == longest
    assert ask(server, state="<|image_pad|>", images=[data_url(saved(noise(9, 9)))]).status_code == 200


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"questions": {"": NOUL}}, 400, "id is empty"),
        ({"images": ["data:image/png;base64,AA=="]}, 400, "Could not process image at images.0"),
        ({"videos": ["data:video/mp4;base64,AA=="]}, 400, "only text and images"),
        ({"images": [data_url(saved(noise(40, 40)))], "truncate_prompt_tokens": 9}, 400, "prompt is too long"),
        ({"questions": {"q": {"type": "box"}}}, 400, "box questions"),
        ({"questions": {"q": {"type": "score", "criteria": [0] * 2000}}}, 400, "the questions alone"),
        ({"questions": {"q": {"type": "choice", "criteria": {}}}}, 422, "criteria"),
        ({"truncate_prompt_tokens": 0}, 422, "no prompt"),
    ],
)
def test_bad_requests(server, fields, status, words):
    reply = ask(server, **fields)
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/completions", "/v1/responses"])
def test_text_is_refused(server, path):
    field = {"/v1/completions": "prompt", "/v1/responses": "input"}.get(path)
    said = {field: "Hi"} if field else {"messages": [{"role": "user", "content": "Hi"}]}
    reply = server.post(path, model="", max_tokens=5, stream=True, **said)
    assert (reply.status_code, "use /v1/systemone" in reply.json()["error"]["message"]) == (400, True)


@pytest.mark.slow
def test_concurrent_requests_outlive_a_worker(server, theirs):
    bodies = [{"model": "clef", "state": f"{n} " * 700, "questions": {"q": NOUL}} for n in range(12)]
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = [pool.submit(ask, server, **body) for body in bodies]
        server.wait_for(lambda: server.metrics()["running"])
        os.kill(busiest(server), signal.SIGKILL)
    for body, reply in zip(bodies, replies, strict=True):
        assert_same(reply.result().json(), theirs(body))
    assert server.metrics()["resumes"] > 0


@pytest.mark.slow
def test_a_batch_is_answered_and_carried_on(clef, theirs, tmp_path):
    bodies = [{"model": "any name", "state": state, "questions": {"q": NOUL}} for state in ("late", "early")]
    rows = [json.dumps({"custom_id": body["state"], "url": "/v1/systemone", "body": body}) for body in bodies]
    flags = "-i", "in.jsonl", "-o", "out.jsonl", "--model", clef, "--dtype", "float32", "--device", "cpu"
    for count in 1, 2:
        (tmp_path / "in.jsonl").write_text("\n".join(rows[:count]))
        with Paged("run-batch", *flags, "--served-model-name", "flash", cwd=tmp_path) as run:
            assert run.wait(120) == 0 and f"{count} rows answered, 0 failed" in run.log
    for body, line in zip(bodies, (tmp_path / "out.jsonl").read_text().splitlines(), strict=True):
        assert_same(json.loads(line)["response"]["body"], theirs(body) | {"model": "flash"})


@pytest.mark.slow
def test_formats_mixed_by_layer_answer_as_their_plain_twin(clef, tmp_path):
    packed, twin = compress(clef, tmp_path, {r".*layers\.0.*(proj|qkv|_z)": "fp8-channel", PRODUCTS: "nvfp4"})
    body = {"model": "clef", "state": "nine days late", "questions": ODD_QUESTIONS}
    with Server("serve", "--model", packed, "--dtype", "float32", "--device", "cpu").wait_ready() as server:
        assert_same(ask(server, **body).json(), answering(twin, "clef_head")(body))


def test_start_up_suggests_a_command_that_works(server):
    server.wait_for_log("Try: ")
    command = server.log.partition("Try: ")[2].splitlines()[0]
    assert "answers" in json.loads(subprocess.check_output(command, shell=True))


def test_a_head_without_its_weights_is_named(tmp_path):
    (byte_model(tmp_path) / "joint_head_config.json").write_text("{}")
    with pytest.raises(SetupError, match=r"found no joint_head\.safetensors"):
        fetch_model(str(tmp_path), weights=True)
