"""Sends the heaviest requests that the limits allow, each to a fresh frontend, and measures what each costs it.

Memory is how far the frontend's peak rose. The hold is the most CPU time that it used, in all its threads, while one
`/live` went unanswered, so it overstates. Linux only. The engine is the fake one, and MODEL supplies the tokenizer.

python -m benchmarks.load.bounds [--only WORDS] [MODEL]
"""

import argparse
import http.client
import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from paged_common.sources.model_files import fetch_model
from paged_common.text.tokenizer import Tokenizer
from paged_frontend.jobs.long_text import MAX_WRITTEN
from tests.servers import Paged, Server, free_endpoint

MOST_MEGABYTES = 400
LONGEST_HOLD = 0.2
CONTEXT = 2**17
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"
SYSTEM_ONE = "/v1/systemone"
MOST_WORDS = (2**25 - 1000) // 5  # in a body
MOST_OBJECTS = 99_000
MOST_ARRAYS = 499_000
MOST_STRINGS = 499_000
MOST_VALUES = 1_990_000
RIVALS = {"logprobs": True, "top_logprobs": 20}


def words(count):
    return "very " * count


def wide(count=MOST_WORDS):
    """One emoji makes Python keep every character in four bytes."""
    return words(count) + "\N{OCTOPUS}"


def chat(text="Hi", **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1} | fields


def turns(count):
    return [{"role": ("user", "assistant")[i % 2], "content": "Hi"} for i in range(count | 1)]


def tools(count, schema):
    functions = ({"name": f"tool{i}", "parameters": schema} for i in range(count))
    return [{"type": "function", "function": function} for function in functions]


def questions(state, count, options):
    criteria = dict.fromkeys(map(str, range(options)))
    asked = {f"q{i}": {"type": "choice", "instructions": f"Which {i}?", "criteria": criteria} for i in range(count)}
    return {"model": "jev-latest", "state": state, "questions": asked}


def echo(prompts, tokens, **fields):
    return {"prompt": [words(tokens)] * prompts, "echo": True, "logprobs": 20, "max_tokens": 1} | fields


def level(content):
    return {"model": "jev-latest", "state": "Hi", "questions": {"q": {"type": "score", "criteria": [content]}}}


def properties(count):
    return {"type": "object", "properties": {f"property{i}": {"type": "integer"} for i in range(count)}}


REQUESTS = {  # the path, the status that it should get, and a function that makes the body
    "128 choices of 1,800 tokens, 20 rivals": (CHAT, 200, lambda: chat(n=128, max_tokens=1800, **RIVALS)),
    "the largest whole reply": (CHAT, 200, lambda: chat(n=128, max_tokens=None, **RIVALS)),
    "a whole reply beyond that": (CHAT, 400, lambda: chat(n=128, max_tokens=9000, **RIVALS)),
    "echo of 12 x 8,000 tokens, streamed": (COMPLETIONS, 200, lambda: echo(12, 8000, stream=True)),
    "echo of 512 x 190 tokens": (COMPLETIONS, 200, lambda: echo(512, 190)),
    "1,024 prompts of 4,000 words": (COMPLETIONS, 200, lambda: {"prompt": [words(4000)] * 1024, "max_tokens": 1}),
    "1,024 prompts as ids": (COMPLETIONS, 200, lambda: {"prompt": [[999] * 1900] * 1024, "return_token_ids": True}),
    "128 choices of a long prompt": (CHAT, 200, lambda: chat(words(32000), n=128, return_token_ids=True)),
    "1,024 choices with the most stops and biases": (
        COMPLETIONS,
        200,
        lambda: {
            "prompt": ["Hi"] * 1024,
            "stop": [f"{chr(97 + i % 26)}{i:01023}" for i in range(64)],
            "logit_bias": dict.fromkeys(range(1024), 1),
        },
    ),
    "128 choices under a large schema": (CHAT, 200, lambda: chat(n=128, structured_outputs={"json": properties(999)})),
    "512 enforced tools": (CHAT, 200, lambda: chat(tools=tools(512, properties(9)), tool_choice="required")),
    "15 MB of spaces to tokenize": ("/tokenize", 400, lambda: {"prompt": " " * 15_000_000}),
    "the most tokens to tokenize": ("/tokenize", 200, lambda: {"prompt": "7" * 2**18, "return_token_strs": True}),
    "the most tokens to detokenize": ("/detokenize", 200, lambda: {"tokens": [999] * 2**18}),
    "32 MiB as a prompt": (COMPLETIONS, 400, lambda: {"prompt": wide()}),
    "32 MiB as a chat": (CHAT, 400, lambda: chat(wide())),
    "the longest chat that is rendered": (CHAT, 400, lambda: chat(wide(MAX_WRITTEN // 5 - 100))),
    "the longest state that is rendered": (SYSTEM_ONE, 400, lambda: questions(wide(MAX_WRITTEN // 5 - 1000), 1, 2)),
    "32 MiB as a tool": (CHAT, 400, lambda: chat(tools=tools(1, {"description": wide()}))),
    "32 MiB to count": (f"{MESSAGES}/count_tokens", 400, lambda: chat(wide())),
    "32 MiB as instructions": (RESPONSES, 400, lambda: {"input": "Hi", "instructions": wide()}),
    "32 MiB to repeat in a stream": (
        RESPONSES,
        200,
        lambda: {"input": "Hi", "metadata": {"note": wide()}, "max_output_tokens": 1, "stream": True},
    ),
    "32 MiB as a state": (SYSTEM_ONE, 400, lambda: questions(wide(), 1, 2)),
    "32 MiB as a level": (SYSTEM_ONE, 400, lambda: level([wide()])),
    "the most messages": (CHAT, 400, lambda: chat(messages=turns(MOST_OBJECTS))),
    "the most turns": (MESSAGES, 400, lambda: chat(messages=turns(MOST_OBJECTS))),
    "the most items": (RESPONSES, 400, lambda: {"input": turns(MOST_OBJECTS)}),
    "the most ids in a prompt": (COMPLETIONS, 400, lambda: {"prompt": [999] * MOST_VALUES}),
    "the most lists, ignored": (CHAT, 200, lambda: chat(unknown=[[]] * MOST_ARRAYS)),
    "the most keys, ignored": (CHAT, 200, lambda: chat(**dict.fromkeys(map(str, range(MOST_STRINGS)), 0.5))),
    "the most values in a tool": (CHAT, 400, lambda: chat(tools=tools(1, {"enum": [0.5] * MOST_VALUES}))),
    "the most values to repeat": (
        RESPONSES,
        200,
        lambda: {"input": "Hi", "metadata": {"note": [0.5] * MOST_VALUES}, "max_output_tokens": 1, "stream": True},
    ),
    "255 options of a long state": (SYSTEM_ONE, 200, lambda: questions(words(30000), 1, 255)),
    "256 questions of 255 options": (SYSTEM_ONE, 200, lambda: questions("Hi", 256, 255)),
}


def megabytes(server, name):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{name}:\s+(\d+) kB", status)[1]) * 1024 / 1e6


def fetch(connection, path, data=None):
    """Returns the status and the length of a reply, which is read and thrown away."""
    connection.request("POST" if data else "GET", path, data)
    reply = connection.getresponse()
    length = 0
    while piece := reply.read(2**20):
        length += len(piece)
    return reply.status, length


def measure(server, path, data):
    """Returns the reply's status and length, the megabytes that it added, and the longest hold."""
    server.post(CHAT, **chat()).raise_for_status()
    sender, prober = (http.client.HTTPConnection("127.0.0.1", server.port, timeout=900) for _ in range(2))
    before = megabytes(server, "VmRSS")
    hold = 0.0
    with ThreadPoolExecutor() as threads:
        sent = threads.submit(fetch, sender, path, data)
        while not sent.done():
            used = sum(server.process.cpu_times()[:2])
            fetch(prober, "/live")
            hold = max(hold, sum(server.process.cpu_times()[:2]) - used)
            time.sleep(0.01)
    return *sent.result(), megabytes(server, "VmHWM") - before, hold


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the names of the requests to send")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    endpoint = free_endpoint()
    model = fetch_model(options.model, weights=False)
    failed = []
    flags = "--bind", endpoint, "--max-num-seqs", 512, "--max-model-len", CONTEXT, "--load-format", "dummy"
    with Paged("worker", model, *flags, fake=True, env={"FAKE_VOCAB_SIZE": str(Tokenizer(model).vocab_size)}):
        for name, (path, expected, body) in REQUESTS.items():
            if not re.search(options.only, name):
                continue
            with Server("frontend", model, "--workers", endpoint).wait_ready() as server:
                data = json.dumps(body(), ensure_ascii=False, separators=(",", ":")).encode()
                status, length, added, hold = measure(server, path, data)
            print(f"{name}: {status} with {length / 1e6:.1f} MB; {added:.0f} MB added, held {hold:.2f} s", flush=True)
            if status != expected or added > MOST_MEGABYTES or hold > LONGEST_HOLD:
                failed.append(name)
    sys.exit(f"FAILED: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
