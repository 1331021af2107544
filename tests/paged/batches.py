"""Batch files for the fake engine, and a check of `paged run-batch` at size.

python -m tests.paged.batches [ROWS]     kills a run halfway, carries on, checks each answer, and prints the memory
"""

import json
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.fake_engine.fake_engine import expected_text
from tests.servers import Paged, byte_model

TOKENS = 20
PADDING = " and so on" * 100  # a kilobyte in each row, so that holding on to rows would show


def request(name, prompt=None, **fields):
    body = {"messages": [{"role": "user", "content": prompt or name}], "max_tokens": TOKENS, "temperature": 0}
    return {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body | fields}


def write_rows(path, count):
    with path.open("w") as file:
        file.writelines(json.dumps(request(f"row {i}", f"{i}{PADDING}")) + "\n" for i in range(count))


def run_batch(model, folder, *flags, **options):
    return Paged(
        "run-batch", "-i", "in.jsonl", "-o", "out.jsonl", "--model", model, *flags, cwd=folder, fake=True, **options
    )


def whole_lines(folder):
    path = folder / "out.jsonl"
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


def text_of(answer):
    return answer["response"]["body"]["choices"][0]["message"]["content"]


def check_answers(folder, count, earlier):
    """Each row is answered once, rightly and in order. The `earlier` lines are there unchanged, so none ran again."""
    lines = whole_lines(folder)
    answers = [(answer["custom_id"], text_of(answer)) for answer in map(json.loads, lines)]
    assert answers == [(f"row {i}", expected_text(f"{i}{PADDING}", TOKENS)) for i in range(count)]
    assert earlier and set(earlier) < set(lines)


def watch_memory(run, folder, until):
    """Until so many rows are out, or it ends: the resident megabytes of the command and its worker, by rows done."""
    samples, done = {}, 0
    run.wait_for_log("is ready")  # by now the output has been rewritten, so it only grows
    (worker,) = run.process.children()
    with (folder / "out.jsonl").open("rb") as file, suppress(psutil.Error):
        while (done := done + file.read().count(b"\n")) < until:
            if done and (worker_memory := worker.memory_info().rss):
                samples[done] = run.process.memory_info().rss / 1e6, worker_memory / 1e6
            assert run.process.poll() is None, run.log
            time.sleep(0.1)
    return samples


def main(count):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = byte_model(folder / "model")
        write_rows(folder / "in.jsonl", count)
        with run_batch(model, folder) as run:
            first = watch_memory(run, folder, until=count // 2)
        earlier = whole_lines(folder)
        with run_batch(model, folder) as run:
            second = watch_memory(run, folder, until=count)
            assert run.wait() == 0, run.log
        check_answers(folder, count, earlier)
    print(f"{count} rows, killed after {len(earlier)}, each answered once")
    for title, samples in ("before the kill", first), ("after it", second):
        for done in list(samples)[1:][:: max(len(samples) // 5, 1)] + list(samples)[-1:]:
            print(f"{title:16} {done:7} rows   command {samples[done][0]:6.1f} MB   worker {samples[done][1]:6.1f} MB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
