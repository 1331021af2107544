"""The System One API through `typesafe-sdk`."""

import pytest
from typesafe_sdk import Choice, Noul, Score, TypeSafeBadRequestError

NOUL = {"type": "noul", "instructions": "Is it?"}
WIDE_CHOICE = {"type": "choice", "criteria": dict.fromkeys(range(255))}


def test_three_kinds_of_question(smol):
    before = smol.post("/tokenize", prompt="The striker scored twice in the football final.").json()["count"]
    reply = smol.typesafe.system_one(
        {"news": "The striker scored twice in the football final."},
        {
            "goal": Noul(instructions="Did anyone score?"),
            "topic": Choice(instructions="What is the topic?", criteria={"cooking": None, "s": "sports", "law": None}),
            "mood": Score(instructions="How did the striker do?", criteria=["Badly", {"level": "Fairly"}, "Well"]),
        },
    )
    goal, topic, mood = reply.answers.values()
    assert (reply.model, reply.usage.output_tokens) == ("org/smol", 0) and reply.request_id
    assert before < reply.usage.input_tokens < 300  # eight prompts of about 200 tokens, their start counted once
    assert 0 < goal.noul < 1
    assert topic.choice == "s" and list(topic.probabilities) == ["cooking", "s", "law"]
    assert topic.confidence == pytest.approx((topic.probabilities["s"] - 1 / 3) / (2 / 3))
    p = list(mood.probabilities.values())
    assert sum(p) == pytest.approx(1) and mood.score == pytest.approx(p[1] + 2 * p[2])
    spread = sum(p[i] * abs(i - p.index(max(p))) for i in range(3))
    assert mood.confidence == pytest.approx(max(0, 1 - spread / (2 / 3)))
    assert list(mood.legend.values()) == ["Badly", {"level": "Fairly"}, "Well"]


def test_the_state_is_computed_once_for_255_options(scripted):
    def computed():
        lines = scripted.http.get("/metrics").text.splitlines()
        asked, hit = (
            sum(float(line.split()[-1]) for line in lines if line.startswith(f"paged_prefix_{kind}_tokens_total"))
            for kind in ("query", "hit")
        )
        return asked - hit

    before, question = computed(), Choice(criteria={f"o{i}": None for i in range(255)})
    reply = scripted.typesafe.system_one("very blue " * 500, {"q": question})
    assert len(reply.answers["q"].probabilities) == 255
    assert 1000 < computed() - before < 2 * (reply.usage.input_tokens + 255 * 20)


def test_ties_go_to_the_earlier_option_and_one_option_is_certain(scripted):
    questions = {"tie": Choice(criteria={"b": "same", "a": "same"}), "one": Score(criteria=["only"])}
    tie, one = scripted.typesafe.system_one("sky", questions).answers.values()
    assert (tie.choice, tie.confidence, one.score, one.confidence) == ("b", 0, 0, 1)


def test_models_and_errors_through_the_sdk(scripted):
    assert [model.name for model in scripted.typesafe.models.list().models] == ["scripted"]
    with pytest.raises(TypeSafeBadRequestError, match="prompt is too long") as caught:
        scripted.typesafe.system_one("very " * 20_000, {"q": Noul(instructions="Is it?")})
    assert caught.value.body["detail"]["error_type"] == "max_tokens_exceeded"


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"state": None}, 422, "state"),
        ({"state": 3}, 422, "state"),
        ({"questions": {}}, 422, "questions"),
        ({"questions": {"q": {"type": "score", "criteria": ["a", None]}}}, 422, "questions.q.criteria.1"),
        ({"questions": {"q": {"type": "score", "criteria": ["a"] * 11}}}, 400, "questions.q"),
        ({"questions": {"q": {"type": "choice", "criteria": dict.fromkeys(range(256))}}}, 400, "questions.q"),
        ({"questions": {"q": {"type": "noul"}}}, 400, "questions.q"),
        ({"questions": {"q": {"type": "box"}}}, 400, "questions"),
        ({"questions": dict.fromkeys(range(257), NOUL)}, 400, "questions"),
        ({"state": "sky " * 2000, "questions": dict.fromkeys(range(256), WIDE_CHOICE)}, 400, "questions"),
        ({"assets": {"a": {}}}, 400, "assets"),
        ({"model": "other"}, 400, "model"),
    ],
)
def test_bad_requests(scripted, fields, status, param):
    reply = scripted.post("/v1/systemone", **{"model": "jev-latest", "state": "sky", "questions": {"q": NOUL}} | fields)
    detail, error = reply.json()["detail"], reply.json()["error"]
    assert (reply.status_code, error["param"]) == (status, param)
    assert ".".join(map(str, detail[0]["loc"])) == f"body.{param}" if status == 422 else detail["message"]
