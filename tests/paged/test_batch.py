"""`paged run-batch`, on the fake engine."""

import codecs
import io
import json
import shutil
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from benchmarks.load.batch import heavy_rows, peak_megabytes, watch_memory
from paged.batch.lines import Response
from paged.batch.output import open_output
from paged.batch.rows import read_rows
from paged_inference_engine import SetupError
from tests.checkpoints import tiny_checkpoint
from tests.fake_engine.fake_engine import expected_text
from tests.paged.batches import TOKENS, check_answers, request, run_batch, text_of, whole_lines, write_rows
from tests.retrievers import fake_model
from tests.servers import Paged, byte_model, wait_until

# Release 0.1.0 wrote out.jsonl from in.jsonl, on the fake engine and under the name "letters", until it was killed.
HALF_DONE = Path(__file__).parent / "batch_0.1.0"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return byte_model(tmp_path_factory.mktemp("model"))


def answer_all(source, target, model="m", fingerprint="fp_1", reply=None):
    """Does to the files what a run does, with no engine. Returns the lines that it had to answer."""
    reply = reply or io.BytesIO(json.dumps({"model": model, "text": "é"}, ensure_ascii=False).encode())
    response = Response(status_code=200, request_id="r", system_fingerprint=fingerprint, body=reply)
    lines = []
    with open_output(target) as output:
        output.resume(read_rows(source), [model])
        output.rewrite()
        for row in output.unanswered(read_rows(source)):
            output.append(row, response, {"line": row.line} if row.problem else None)
            lines.append(row.line)
        output.rewrite()
    return lines


@contextmanager
def allocating_at_most(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def change_weights(model, tmp_path):
    shutil.copy(byte_model(tmp_path / "retrained", alphabet="A") / "model.safetensors", model)


def save(path, *rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def test_a_bad_row_fails_alone_with_its_line_in_a_file_from_windows(model, tmp_path):
    short = {"max_tokens": 3, "temperature": 0}
    decision = {"model": "jev-latest", "state": "a", "questions": {"q": {"type": "noul", "instructions": "b"}}}
    good = [
        request("größe"),
        {"custom_id": 0, "url": "/v1/completions", "body": {"prompt": "a", **short}},
        {"custom_id": "0", "url": "/v1/responses", "body": {"input": "a", **short}},
        request("messages") | {"custom_id": 2**70, "url": "/v1/messages"},
        {"custom_id": 1.5, "url": "/v1/systemone", "body": decision},
    ]
    bad = [  # each with the custom_id that comes back, and the reason
        (b'{"custom_id": "cut', None, "not JSON"),
        (b"[" * 100_000, None, "nested too deeply"),
        (b"[1]", None, "JSON object"),
        (json.dumps(request("cp1252", "größe"), ensure_ascii=False).encode("cp1252"), "cp1252", "not UTF-8"),
        (request("größe", "again"), "größe", "line 1 has the same custom_id"),
        (request("id") | {"custom_id": 0}, 0, "line 2 has the same custom_id"),
        (request("id") | {"custom_id": True}, None, "custom_id"),
        (request("id") | {"custom_id": float("nan")}, None, "custom_id"),
        (request("id") | {"custom_id": "\ud800"}, None, "custom_id"),
        (request("get") | {"method": "GET"}, "get", "POST"),
        (request("url") | {"url": "/v1/moderations"}, "url", "url must be"),
        (request("stream", stream=True), "stream", "cannot stream"),
        (request("nan", temperature=float("nan")), "nan", "temperature"),
        (request("surrogate", "\ud800"), "surrogate", "surrogate"),
        (request("long", "x" * 5000), "long", "too long"),
        (request("model", model="gpt-4o"), "model", "not served here"),
    ]
    joined = b"\xef\xbb\xbf" + json.dumps(request("last")).encode()  # a second file, with its own byte-order mark
    rows = [*good, b" ", *(row for row, _, _ in bad), joined]
    lines = [row if isinstance(row, bytes) else json.dumps(row).encode() for row in rows]
    (tmp_path / "in.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    with run_batch(model, tmp_path, "--trust-remote-code", env={"TTY_COMPATIBLE": "1", "VLLM_API_KEY": "k"}) as run:
        assert run.wait() == 0 and "22/22" in run.log and "6 rows answered, 16 failed" in run.log
    *answers, last = map(json.loads, whole_lines(tmp_path))
    answered, failed = answers[: len(good)], answers[len(good) :]
    assert [text_of(answered[0]), text_of(last)] == [expected_text("größe", TOKENS), expected_text("last", TOKENS)]
    assert [(each["custom_id"], each["error"]) for each in answered] == [(row["custom_id"], None) for row in good]
    fingerprints = {each["response"]["system_fingerprint"] for each in answered}
    assert fingerprints == {last["response"]["body"]["system_fingerprint"]}
    for line, (answer, (_, custom_id, reason)) in enumerate(zip(failed, bad, strict=True), len(good) + 2):
        error = answer["error"]
        assert error["line"] == line and error["message"].startswith(f"line {line}: ") and reason in error["message"]
        assert answer["custom_id"] == custom_id
    assert failed[-1]["response"]["status_code"] == 404


def test_what_release_0_1_0_left_half_done_carries_on_with_every_answer_kept(tmp_path):
    shutil.copytree(HALF_DONE, tmp_path, dirs_exist_ok=True)
    kept = [line for line in whole_lines(tmp_path) if not json.loads(line)["error"]]
    assert len(kept) == 4  # a chat, a completion, a message and a response. Three rows had failed
    with pytest.raises(SetupError, match="answered by letters, not other"):
        answer_all(tmp_path / "in.jsonl", tmp_path / "out.jsonl", model="other")

    other_weights = byte_model(tmp_path / "model", alphabet="A")
    with run_batch(other_weights, tmp_path, "--served-model-name", "letters") as run:
        assert run.wait() == 0 and "Carrying on: 4 of 14" in run.log and "12 rows answered, 2 failed" in run.log
    lines = whole_lines(tmp_path)
    assert [lines[index] for index in (0, 1, 5, 6)] == kept
    numbered = json.loads(lines[4])
    assert (numbered["custom_id"], text_of(numbered)) == (7, expected_text("Größe 7", TOKENS, alphabet="A"))
    assert answer_all(tmp_path / "in.jsonl", tmp_path / "out.jsonl", model="letters") == [3, 4]


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_an_output_that_an_editor_saved_again_keeps_its_answers(tmp_path, line_end):
    shutil.copytree(HALF_DONE, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "out.jsonl"
    kept = [line for line in map(json.loads, whole_lines(tmp_path)) if not line["error"]]
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", line_end))
    with open_output(path) as output:
        output.resume(read_rows(tmp_path / "in.jsonl"), ["letters"])
        output.rewrite()
    assert [json.loads(line) for line in path.read_text().splitlines()] == kept


@pytest.mark.slow
def test_a_run_on_other_weights_is_refused_and_changes_nothing(tmp_path):
    """An embedding's own body has no fingerprint."""
    model = fake_model(tmp_path / "model", "Pooling")
    rows = [{"custom_id": text, "url": "/v1/embeddings", "body": {"input": text}} for text in "ab"]
    save(tmp_path / "in.jsonl", rows[0], "a row that fails")
    with run_batch(model, tmp_path) as run:
        assert run.wait() == 0
    begun = (tmp_path / "out.jsonl").read_bytes()
    save(tmp_path / "in.jsonl", *rows)
    change_weights(model, tmp_path)
    with run_batch(model, tmp_path) as run:
        assert run.wait() == 1 and "was begun with other weights" in run.log and "Traceback" not in run.log
    assert (tmp_path / "out.jsonl").read_bytes() == begun


@pytest.mark.slow
def test_a_worker_that_comes_back_with_other_weights_ends_the_run(tmp_path):
    model = byte_model(tmp_path / "model")
    write_rows(tmp_path / "in.jsonl", 400)
    with run_batch(model, tmp_path, "--max-inflight", 2) as run:
        run.wait_for(lambda: whole_lines(tmp_path))
        change_weights(model, tmp_path)
        run.process.children()[0].kill()
        assert run.wait() == 1 and "other weights" in run.log and "Traceback" not in run.log
    assert all(text_of(json.loads(line)).islower() for line in whole_lines(tmp_path))


def test_a_row_of_tiny_values_fails_before_it_is_parsed(tmp_path):
    row = '{"custom_id": "tiny", "url": "/v1/completions", "body": {"prompt": [' + "[]," * 11_000_000 + "[]]}}"
    (tmp_path / "in.jsonl").write_text(row)
    with allocating_at_most(4 * len(row)):
        [refused] = read_rows(tmp_path / "in.jsonl")
    assert refused.custom_id == "tiny" and "more than" in refused.problem


def test_a_long_reply_is_written_and_found_again_without_being_held(tmp_path):
    source, target = save(tmp_path / "in.jsonl", request("a"), request("b")), tmp_path / "out.jsonl"
    reply = io.BytesIO(b'{"logprobs": [' + b'{"token": "a"},' * 500_000 + b'{}], "model": "m"}')
    with allocating_at_most(1_000_000):
        assert answer_all(source, target, reply=reply) == [1, 2]
        assert answer_all(source, target) == []
    assert [reply.getvalue() in line for line in whole_lines(tmp_path)] == [True, True]


@pytest.mark.slow
def test_the_heaviest_rows_take_bounded_memory(model, tmp_path):
    peaks = [peak_megabytes(model, tmp_path, lines) for lines in heavy_rows().values()]
    ordinary, tiny_values, long_reply, long_rows = peaks
    assert tiny_values - ordinary < 200
    assert long_reply - ordinary < 60  # less than the reply itself
    assert long_rows - ordinary < 600  # less than the input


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
    write_rows(tmp_path / "in.jsonl", 3_000, ignored="x" * 20_000)
    with run_batch(model, tmp_path, "--max-num-seqs", 64) as run:
        samples = watch_memory(run, tmp_path, until=2_900)
    settled = [sum(sample) for done, sample in samples.items() if done > 1_000]
    assert max(samples) > 2_500 and max(settled) - settled[0] < 15  # megabytes. The later rows alone hold 30


def test_what_is_known_of_each_row_stays_on_disk(tmp_path):
    save(tmp_path / "in.jsonl", *(request(f"row {i}") for i in range(2000)))
    answer_all(tmp_path / "in.jsonl", tmp_path / "out.jsonl")
    with allocating_at_most(200_000):  # a set of the ids would take 300,000 bytes
        assert answer_all(tmp_path / "in.jsonl", tmp_path / "out.jsonl") == []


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
    target.write_text(target.read_text("utf-8"), encoding="utf-8", newline="\r\n")
    assert answer_all(source, target) == [2, 4]
    answers = map(json.loads, target.read_text("utf-8").splitlines())
    assert [(answer["custom_id"], answer["error"]) for answer in answers] == [(name, None) for name in "cbad"]


def test_an_output_that_holds_other_work_is_never_touched(tmp_path):
    source, target = save(tmp_path / "in.jsonl", request("a")), tmp_path / "out.jsonl"
    answer_all(source, target)
    ours, changed = target.read_bytes(), save(tmp_path / "changed.jsonl", request("a", "another prompt"))
    answer_all(save(source, request("b")), tmp_path / "b.jsonl", fingerprint="fp_2")
    joined = ours + (tmp_path / "b.jsonl").read_bytes()
    save(source, request("a"), request("b"))
    for held, rows, model, reason in [
        (joined, source, "m", "other weights for m"),
        (source.read_bytes(), source, "m", "line 1 .* not written by"),
        (ours, changed, "m", "that the input does not have"),
        (ours, source, "other", "answered by m, not other"),
        (ours + b"my notes", source, "m", "line 2 .* not written by"),
        (b'{"id": "vllm-1", "custom_id": "a", "error": "x"}\n', source, "m", "not written by"),
    ]:
        target.write_bytes(held)
        with pytest.raises(SetupError, match=reason):
            answer_all(rows, target, model)
        assert target.read_bytes() == held
