"""The work of making pooling jobs is bounded for the whole request, and ends with it."""

import asyncio
import threading

import pytest

from paged_common.text.tokenizer import Tokenizer
from paged_frontend.pooling.jobs import InputOptions, PoolingMaker
from paged_frontend.pooling.recipe import read_recipe
from paged_frontend.threads.cancellation import in_thread
from paged_inference_engine import RequestError
from tests.infos import pretended_info
from tests.retrievers import fake_model

TEMPLATE = '{{ note }}{% for m in messages if m.role in ("system", "query", "document") %}{{ m.content }}|{% endfor %}'
LONG = "word " * 100
MOST_TOKENS = 1000


def reranker(folder, template=None):
    fake_model(folder, architectures=["LlamaForSequenceClassification"], num_labels=1)
    limits = pretended_info(context=1000, pages=100).limits
    return PoolingMaker(folder, read_recipe(folder), Tokenizer(folder), template, lambda: limits, MOST_TOKENS)


@pytest.mark.parametrize(
    ("template", "queries", "options"),
    [
        (None, list("abcdefghij"), {"prompt": LONG}),
        (TEMPLATE, ["a"] * 10, {"prompt": LONG}),
        (TEMPLATE, ["a"] * 10, {"variables": {"note": LONG}}),
        (TEMPLATE, [LONG] * 10, {}),
    ],
)
def test_text_that_is_repeated_for_each_pair_is_bounded(tmp_path, template, queries, options):
    maker = reranker(tmp_path, template)
    pairs = [(query, "text") for query in queries]
    options = InputOptions(param="documents", truncate_to=-1, **options)
    assert len(maker.for_pairs(pairs[:1], options)) == 1
    with pytest.raises(RequestError, match="read again for each input"):
        maker.for_pairs(pairs, options)


def test_a_long_query_that_is_tokenized_once_or_shortened_first_is_not_counted(tmp_path):
    pairs = [(LONG, "text")] * 20
    assert len(reranker(tmp_path / "plain").for_pairs(pairs, InputOptions(param="documents", truncate_to=16))) == 20
    worded = reranker(tmp_path / "worded", TEMPLATE)
    assert len(worded.for_pairs(pairs, InputOptions(param="documents", most_in_query=8))) == 20


def test_an_abandoned_request_reads_no_more_inputs(tmp_path):
    maker = reranker(tmp_path)
    started, abandoned = threading.Event(), threading.Event()
    read = []

    class Inputs(list):
        """Holds the work at its first input until the request has been abandoned."""

        def __iter__(self):
            for ids in super().__iter__():
                started.set()
                abandoned.wait(30)
                read.append(ids)
                yield ids

    async def abandon():
        task = asyncio.create_task(in_thread(maker.for_texts, Inputs([[1]] * 100), InputOptions(param="input")))
        await asyncio.to_thread(started.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        abandoned.set()

    asyncio.run(abandon())  # It returns when the thread has ended.
    assert len(read) == 100 + 1  # One pass looks for strings, and the next one would make the jobs.
