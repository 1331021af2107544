"""Long things are handled in pieces, and come out as they would have whole. Work is counted, not timed."""

import asyncio
import json
import random
from itertools import pairwise

import pytest

from paged_common.text.tokenizer import Tokenizer
from paged_frontend.http.output import WRITE_BYTES, EventStream, data, json_response
from paged_frontend.http.pieces import json_pieces, later, lazy
from paged_frontend.jobs import long_text
from paged_frontend.jobs.long_text import check_written_size, encode_within
from paged_inference_engine.api import PromptTooLong
from tests.frontend.folders import tokenizer_folder


@pytest.fixture(scope="module", params=["llama3", "mistral"])
def tokenizer(request, tmp_path_factory):
    return Tokenizer(tokenizer_folder(tmp_path_factory.mktemp("tokenizer"), request.param))


@pytest.mark.parametrize("length", [0, 1, 64, 65, 200])
def test_deferred_values_are_written_as_plain_ones_are(length):
    written = []
    rows = lazy(written.append(i) or {"row": lazy(range(i % 3)), "text": '"%b\n'} for i in range(length))
    text = b"".join(json_pieces({"rows": rows, "count": later(lambda: len(written))}))
    expected = [{"row": list(range(i % 3)), "text": '"%b\n'} for i in range(length)]
    assert json.loads(text) == {"rows": expected, "count": length}


@pytest.mark.parametrize("streamed", [False, True])
def test_a_long_reply_is_made_as_it_is_sent_and_others_get_turns(streamed):
    made, sent, made_by_turn = [], [], [0]
    body = {"items": lazy(made.append(i) or "x" * 97 for i in range(20_000))}  # 100 bytes each

    async def turns():
        yield data(body)

    async def send(message):
        sent.append(message.get("body", b""))

    async def watch():
        response = EventStream(turns()) if streamed else json_response(body)
        writing = asyncio.create_task(response({"type": "http"}, None, send))
        while not writing.done():
            await asyncio.sleep(0)
            made_by_turn.append(len(made))

    asyncio.run(watch())
    assert json.loads(b"".join(sent).removeprefix(b"data: ")) == {"items": ["x" * 97] * 20_000}
    assert max(after - before for before, after in pairwise(made_by_turn)) < WRITE_BYTES / 40


@pytest.mark.parametrize("special", [False, True])
def test_slices_give_the_tokens_of_the_whole_text(tokenizer, monkeypatch, special):
    monkeypatch.setattr(long_text, "SLICE", 300)
    monkeypatch.setattr(long_text, "LONGEST_SLICE", 3000)
    parts = ["sky", "very", " blue", " ", "   ", "\n", "\n\n", "'s", "12345", ".", "?!", "é", "天空", "🐙"]
    parts += tokenizer.added_ids
    for seed in range(5):
        text = "".join(random.Random(seed).choices(parts, k=4000))
        assert encode_within(tokenizer, text, special, most=10**6) == tokenizer.encode(text, special)


@pytest.mark.parametrize("text", [" ", "very "])
def test_a_text_far_beyond_the_limit_is_refused_with_little_of_it_tokenized(tokenizer, monkeypatch, text):
    lengths, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **rest: lengths.append(len(text)) or encode(text, **rest))
    with pytest.raises(PromptTooLong):
        encode_within(tokenizer, text * (15_000_000 // len(text)), True, most=20_000)
    assert sum(lengths) < 300_000


def test_the_size_of_data_counts_its_keys_and_its_indentation(monkeypatch):
    monkeypatch.setattr(long_text, "MAX_WRITTEN", 1000)
    check_written_size({"flat": [1] * 100})
    for large in "x" * 1001, {"x" * 1001: 1}, {"deep": [[[[1] * 100]]]}:
        with pytest.raises(PromptTooLong):
            check_written_size(large)
