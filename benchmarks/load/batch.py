"""Measures the memory of `paged run-batch` on the fake engine. Linux only.

It kills a run of many rows halfway, carries on, and checks each answer. Then it runs the heaviest single rows.

python -m benchmarks.load.batch [ROWS]
"""

import json
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.paged.batches import check_answers, request, run_batch, whole_lines, write_rows
from tests.servers import byte_model


def heavy_rows():
    """Returns the lines of each heavy input, by its description."""
    tiny_values = request("tiny values", padding=[[]] * 11_000_000)
    long_reply = request("long reply", n=64, max_tokens=1100, logprobs=True, top_logprobs=20)
    return {
        "an ordinary row": [json.dumps(request("ordinary"))],
        "a 33 MB row of []": [json.dumps(tiny_values, separators=(",", ":"))],
        "a long reply with logprobs": [json.dumps(long_reply)],
        "40 rows of 16 MB": (json.dumps(request(f"row {i}", padding="x" * 16_000_000)) for i in range(40)),
    }


def watch_memory(run, folder, until):
    """Samples the resident megabytes of the command and of its worker, by rows done, until `until` rows are out."""
    samples = {}
    done = 0
    lines_at_start = len(whole_lines(folder))
    run.wait_for(lambda: len(whole_lines(folder)) > lines_at_start)  # the output has been rewritten, and only grows
    (worker,) = run.process.children()
    with (folder / "out.jsonl").open("rb") as file, suppress(psutil.Error):
        while (done := done + file.read().count(b"\n")) < until:
            if worker_memory := worker.memory_info().rss:
                samples[done] = (run.process.memory_info().rss / 1e6, worker_memory / 1e6)
            assert run.process.poll() is None, run.log
            time.sleep(0.1)
    return samples


def peak_megabytes(model, folder, lines):
    """Runs a batch of these lines, and returns the most memory that the command held."""
    with (folder / "in.jsonl").open("w") as file:
        file.writelines(f"{line}\n" for line in lines)
    (folder / "out.jsonl").unlink(missing_ok=True)
    peak = 0.0
    with run_batch(model, folder, env={"FAKE_STEP_SECONDS": "0.001"}) as run:
        while run.process.poll() is None:
            status = Path(f"/proc/{run.process.pid}/status").read_text()
            if found := re.search(r"VmHWM:\s*(\d+)", status):
                peak = int(found[1]) * 1024 / 1e6
            time.sleep(0.02)
        assert run.process.returncode == 0, run.log
    return peak


def measure_many_rows(model, folder, count):
    write_rows(folder / "in.jsonl", count)
    with run_batch(model, folder) as run:
        before_kill = watch_memory(run, folder, until=count // 2)
    earlier = whole_lines(folder)
    with run_batch(model, folder) as run:
        after_kill = watch_memory(run, folder, until=count)
        assert run.wait() == 0, run.log
    check_answers(folder, count, earlier)
    print(f"{count} rows, killed after {len(earlier)}, each answered once")
    for title, samples in {"before the kill": before_kill, "after it": after_kill}.items():
        every = max(len(samples) // 5, 1)
        for done in list(samples)[::every]:
            command, worker = samples[done]
            print(f"{title:16} {done:7} rows   command {command:6.1f} MB   worker {worker:6.1f} MB")


def main(count):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = byte_model(folder / "model")
        measure_many_rows(model, folder, count)
        for title, lines in heavy_rows().items():
            peak = peak_megabytes(model, folder, lines)
            written = (folder / "out.jsonl").stat().st_size / 1e6
            print(f"{title:28} peak {peak:6.1f} MB   output {written:5.1f} MB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
