"""The tokenizer, the detokenizer and the model's sampling defaults."""

import random

import pytest

from paged_common.text.tokenizer import Tokenizer
from paged_frontend.chat.formats import THINKINGS
from paged_frontend.chat.parsing.detokenizer import Decoding, Detokenizer
from paged_frontend.jobs.sampling_defaults import sampling_defaults
from paged_inference_engine import SetupError
from tests.frontend.folders import tokenizer_folder


@pytest.fixture(scope="module", params=["llama3", "mistral"])
def tokenizer(request, tmp_path_factory):
    return Tokenizer(tokenizer_folder(tmp_path_factory.mktemp("tokenizer"), request.param))


def continuation(tokenizer, text):
    return tokenizer.encode("sky" + text)[len(tokenizer.encode("sky")) :]


def test_a_continuation_keeps_its_spaces(tokenizer):
    detokenizer = Detokenizer(tokenizer)
    assert [detokenizer.feed([token]) for token in continuation(tokenizer, " very blue")] == [" very", " blue"]


def test_characters_arrive_whole(tokenizer):
    text = " größe 😀 日本語 \ufffd\n"
    detokenizer = Detokenizer(tokenizer)
    pieces = [detokenizer.feed([token]) for token in continuation(tokenizer, text)]
    assert "".join(pieces) == text
    assert "" in pieces


def test_an_unfinished_character_is_flushed(tokenizer):
    detokenizer = Detokenizer(tokenizer)
    assert detokenizer.feed(continuation(tokenizer, " 😀")[:-1]) == " "
    assert detokenizer.flush() == "\ufffd"


def test_a_stop_string_across_tokens_never_shows(tokenizer):
    detokenizer = Detokenizer(tokenizer, ["d fo"])
    pieces = [detokenizer.feed([token]) for token in continuation(tokenizer, " a red fox is")]
    assert pieces == [" a", " re", "", ""]
    assert (detokenizer.stopped, detokenizer.count, detokenizer.flush()) == ("d fo", 3, "")


def test_stop_strings_agree_with_searching_the_whole_text(tokenizer):
    rng = random.Random(0)
    for _ in range(500):
        text = " " + "".join(rng.choices("xé ", k=20))
        stop = "".join(rng.choices("xé ", k=rng.randint(1, 5)))
        detokenizer = Detokenizer(tokenizer, [stop, "", "xéq"])
        got = "".join(detokenizer.feed([token]) for token in continuation(tokenizer, text)) + detokenizer.flush()
        assert got == text.split(stop)[0]


def test_stop_strings_wait_for_min_tokens(tokenizer):
    detokenizer = Detokenizer(tokenizer, [" red"], min_tokens=2)
    assert detokenizer.feed(continuation(tokenizer, " a red fox red sky")) == " a red fox"


@pytest.mark.parametrize("thinking", THINKINGS)
def test_stop_strings_leave_a_thought_and_its_marks_alone(tokenizer, thinking):
    text = thinking.write("Question: a\n\nb", "Yes.\n\nQuestion: c")
    for stop, answer in ("Question:", "Yes.\n\n"), ("\n\n", "Yes."), ("<", "Yes.\n\nQuestion: c"):
        detokenizer = Detokenizer(tokenizer, [stop], decoding=Decoding(thinking=thinking))
        got = detokenizer.feed(continuation(tokenizer, text)) + detokenizer.flush()
        assert got.removesuffix(thinking.answer_end) == text.partition("Yes.")[0] + answer


def test_only_sentencepiece_s_own_first_space_is_dropped(tokenizer):
    detokenizer = Detokenizer(tokenizer, decoding=Decoding(opens_text=True))
    expected = "very blue" if tokenizer.special_tokens["bos_token"] == "<s>" else " very blue"
    assert detokenizer.feed(continuation(tokenizer, " very blue")) == expected


def test_special_tokens_are_skipped_unless_asked_for_and_spare_ids_are_empty(tokenizer):
    tokens = [1, tokenizer.vocab_size + 5]
    assert Detokenizer(tokenizer).feed(tokens) == ""
    assert Detokenizer(tokenizer, skip_special_tokens=False).feed(tokens) == tokenizer.special_tokens["eos_token"]


def test_a_folder_without_a_tokenizer_names_the_file(tmp_path):
    with pytest.raises(SetupError, match=r"tokenizer\.json"):
        Tokenizer(tmp_path)


def test_sampling_defaults(tmp_path):
    assert sampling_defaults(tmp_path) == {}
    config = tmp_path / "generation_config.json"
    config.write_text('{"temperature": 0.6,\r\n"top_k": 20, "top_p": null, "max_length": 5}', "utf-8-sig")
    assert sampling_defaults(tmp_path) == {"temperature": 0.6, "top_k": 20}
    config.write_text('{"temperature": 0.6, "do_sample": false}')
    assert sampling_defaults(tmp_path) == {"temperature": 0}
    config.write_text('{"top_p": 7}')
    with pytest.raises(SetupError, match="top_p"):
        sampling_defaults(tmp_path)
