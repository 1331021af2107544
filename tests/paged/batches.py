"""Batch files for the fake engine, and checks of their answers."""

import json

from tests.fake_engine.fake_engine import expected_text
from tests.servers import Paged

TOKENS = 20
PADDING = " and so on" * 100  # a kilobyte in each row, so that holding on to rows would show


def request(name, prompt=None, **fields):
    body = {"messages": [{"role": "user", "content": prompt or name}], "max_tokens": TOKENS, "temperature": 0}
    return {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body | fields}


def write_rows(path, count, **fields):
    with path.open("w") as file:
        file.writelines(json.dumps(request(f"row {i}", f"{i}{PADDING}", **fields)) + "\n" for i in range(count))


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
