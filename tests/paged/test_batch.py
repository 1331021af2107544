"""`paged run-batch`, on the fake engine."""

import json
import tracemalloc

import psutil
import pytest

from paged.batch.output import open_output
from paged.batch.rows import read_rows
from paged_inference_engine import SetupError
from tests.checkpoints import tiny_checkpoint
from tests.fake_engine.fake_engine import expected_text
from tests.paged.batches import (
    TOKENS,
    check_answers,
    request,
    run_batch,
    text_of,
    watch_memory,
    whole_lines,
    write_rows,
)
from tests.servers import Paged, byte_model, wait_until


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return byte_model(tmp_path_factory.mktemp("model"))


def answer_all(source, target, model="m"):
    """What a run does to the files, with no engine. Returns the lines that it had to answer."""
    with open_output(target) as output:
        output.resume(read_rows(source), [model])
        lines = []
        for row in output.unanswered(read_rows(source)):
            output.append(row, {"body": {"model": model, "text": "é"}}, {"line": row.line} if row.problem else None)
            lines.append(row.line)
        output.rewrite()
    return lines


def save(path, *rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def test_a_bad_row_fails_alone_with_its_line_in_a_file_from_windows(model, tmp_path):
    other = {"max_tokens": 3, "temperature": 0}
    good = [
        request("größe"),
        {"custom_id": "text", "url": "/v1/completions", "body": {"prompt": "a", **other}},
        {"custom_id": "responses", "url": "/v1/responses", "body": {"input": "a", **other}},
        request("messages") | {"url": "/v1/messages"},
    ]
    bad = [
        (b'{"custom_id": "cut', "not JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[1]", "JSON object"),
        (json.dumps(request("cp1252", "größe"), ensure_ascii=False).encode("cp1252"), "not UTF-8"),
        (request("größe", "again"), "line 1 has the same custom_id"),
        (request("id") | {"custom_id": 7}, "custom_id"),
        (request("get") | {"method": "GET"}, "POST"),
        (request("url") | {"url": "/v1/moderations"}, "url must be"),
        (request("stream", stream=True), "cannot stream"),
        (request("nan", temperature=float("nan")), "temperature"),
        (request("surrogate", "\ud800"), "surrogate"),
        (request("long", "x" * 5000), "too long"),
        (request("model", model="gpt-4o"), "not served here"),
    ]
    rows = [*good, b" ", *(row for row, _ in bad), request("last")]
    lines = [row if isinstance(row, bytes) else json.dumps(row).encode() for row in rows]
    (tmp_path / "in.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    with run_batch(model, tmp_path, "--trust-remote-code", env={"TTY_COMPATIBLE": "1", "VLLM_API_KEY": "k"}) as run:
        assert run.wait() == 0 and "18/18" in run.log and "5 rows answered, 13 failed" in run.log
    first, *answers, last = map(json.loads, whole_lines(tmp_path))
    assert [text_of(first), text_of(last)] == [expected_text("größe", TOKENS), expected_text("last", TOKENS)]
    assert [(each["response"]["status_code"], each["error"]) for each in answers[:3]] == [(200, None)] * 3
    for line, (answer, (_, reason)) in enumerate(zip(answers[3:], bad, strict=True), 6):
        error = answer["error"]
        assert error["line"] == line and error["message"].startswith(f"line {line}: ") and reason in error["message"]
    assert (answers[-1]["custom_id"], answers[-1]["response"]["status_code"]) == ("model", 404)


@pytest.mark.slow
def test_a_killed_run_carries_on_and_outlives_its_worker(model, tmp_path):
    write_rows(tmp_path / "in.jsonl", 120)
    with run_batch(model, tmp_path, "--max-inflight", 8) as run:
        run.wait_for(lambda: len(whole_lines(tmp_path)) >= 20)
        (worker,) = run.process.children()
        with pytest.raises(SetupError, match="another run is writing"):
            answer_all(tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    *earlier, torn = whole_lines(tmp_path)
    (tmp_path / "out.jsonl").write_bytes(b"\n".join([*earlier, torn[:100]]))
    with run_batch(model, tmp_path, "--max-num-seqs", 8) as run:
        run.wait_for(lambda: len(whole_lines(tmp_path)) > len(earlier))
        run.process.children()[0].kill()
        assert run.wait() == 0 and f"Carrying on: {len(earlier)} of 120" in run.log and "restarting" in run.log
    check_answers(tmp_path, 120, earlier)


@pytest.mark.slow
def test_memory_is_flat(model, tmp_path):
    write_rows(tmp_path / "in.jsonl", 10_000)
    with run_batch(model, tmp_path, "--max-num-seqs", 64) as run:
        samples = watch_memory(run, tmp_path, until=9_900)
    settled = [sum(sample) for done, sample in samples.items() if done > 2_000]
    assert max(samples) > 9_000 and max(settled) - settled[0] < 5  # megabytes. The later rows alone hold 8


def test_what_is_known_of_each_row_stays_on_disk(tmp_path):
    save(tmp_path / "in.jsonl", *(request(f"row {i}") for i in range(2000)))
    answer_all(tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    tracemalloc.start()
    assert answer_all(tmp_path / "in.jsonl", tmp_path / "out.jsonl") == []
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000  # bytes. A set of the ids would take 300,000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "env", "status", "words"),
    [
        ((), {"FAKE_STEP_SECONDS": "1"}, 130, "Stopped: run the same command"),
        (("--resume-timeout", 0), {"FAKE_STEP_SECONDS": "1"}, 1, "no worker"),
    ],
    ids=["SIGTERM", "no worker"],
)
def test_a_run_that_cannot_finish_fails_no_row(model, tmp_path, flags, env, status, words):
    write_rows(tmp_path / "in.jsonl", 5)
    with run_batch(model, tmp_path, *flags, env=env) as run:
        run.wait_for_log("is ready")
        (run.process.children()[0] if flags else run.process).terminate()
        assert run.wait() == status and words in run.log and "Traceback" not in run.log
    assert whole_lines(tmp_path) == []


@pytest.mark.slow
def test_the_real_engine_and_a_model_that_cannot_load(tmp_path):
    tiny = byte_model(tiny_checkpoint(tmp_path / "tiny"))
    source = save(tmp_path / "in.jsonl", request("a", guided_choice=["yes"]))
    with Paged("run-batch", tiny, "-i", source, "-o", tmp_path / "out.jsonl", "--dtype", "float") as run:
        assert run.wait(120) == 0 and text_of(json.loads(*whole_lines(tmp_path))) == "yes"
    (tiny / "config.json").write_text('{"model_type": "mamba"}')
    with Paged("run-batch", tiny, "-i", source, "-o", tmp_path / "other.jsonl") as run:
        assert run.wait(120) == 1 and "'mamba' is not supported" in run.log and "Traceback" not in run.log


def test_a_line_torn_at_any_byte_is_answered_again(tmp_path):
    source, target = save(tmp_path / "in.jsonl", request("a"), request("b")), tmp_path / "out.jsonl"
    answer_all(source, target)
    whole = target.read_bytes()
    for end in range(whole.index(b"\n"), len(whole)):
        target.write_bytes(whole[:end])
        assert answer_all(source, target) == ([2] if b"\n" in whole[:end] else [1, 2]) and target.read_bytes() == whole


def test_mended_moved_and_new_rows_leave_the_answered_ones_alone(tmp_path):
    source, target = save(tmp_path / "in.jsonl", request("a"), {"custom_id": "b"}, request("c")), tmp_path / "out.jsonl"
    assert answer_all(source, target) == [1, 2, 3]
    save(source, request("c"), request("b"), request("a"), request("d"))
    source.write_text(source.read_text(), encoding="utf-16", newline="\r\n")  # as PowerShell's > does
    target.write_text(target.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert answer_all(source, target) == [2, 4]
    answers = map(json.loads, target.read_text("utf-8").splitlines())
    assert [(answer["custom_id"], answer["error"]) for answer in answers] == [(name, None) for name in "cbad"]


def test_an_output_that_holds_other_work_is_never_touched(tmp_path):
    source, target = save(tmp_path / "in.jsonl", request("a")), tmp_path / "out.jsonl"
    answer_all(source, target)
    ours, changed = target.read_bytes(), save(tmp_path / "changed.jsonl", request("a", "another prompt"))
    for held, rows, model, reason in [
        (ours, changed, "m", "that the input does not have"),
        (ours, source, "other", "answered by m, not other"),
        (ours + b"my notes", source, "m", "line 2 .* not written by"),
        (b'{"id": "vllm-1", "custom_id": "a", "error": "x"}\n', source, "m", "not written by"),
    ]:
        target.write_bytes(held)
        with pytest.raises(SetupError, match=reason):
            answer_all(rows, target, model)
        assert target.read_bytes() == held
