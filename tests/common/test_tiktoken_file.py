"""Kimi's tokenizer, which is published as a tiktoken file, against tiktoken itself."""

import base64
import json
import random
from pathlib import Path

import pytest
import tiktoken
import tokenizers

from paged_common.byte_level import BYTE_OF
from paged_common.sources.model_files import Variant, fetch_model
from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine import SetupError
from paged_inference_engine.families.tokenizer_repairs import TIKTOKEN_FAMILIES

pytestmark = pytest.mark.slow

PROSE = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
PIECES = [*PROSE.split(" ")[:400], "月之暗面", "暗面Kimi", "ひらがな", "हिन्दी", "I'LL", "camelCase", "12345", "🙂"]
PIECES += [" ", "  ", "\n", "\r\n", "\t", "aaaaaaa", "<|im_end|>", "<think>"]


@pytest.fixture(scope="module")
def ranks():
    """Its tokens may span any boundary of Kimi's pattern, so a wrong split shows."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    trained.train_from_iterator([text.replace("<", "") for text in texts(seed=1)], trainer)
    return {bytes(BYTE_OF[character] for character in token): id for token, id in trained.get_vocab().items()}


@pytest.fixture
def kimi(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = tmp_path / "kimi"
    folder.mkdir()
    lines = [f"{base64.b64encode(token).decode()} {id}\n" for token, id in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {
        len(ranks) + 2: {"content": "<|im_end|>", "special": True},
        len(ranks) + 22: {"content": "<think>", "special": False},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k25"}))
    return folder


def texts(seed):
    rng = random.Random(seed)
    return ["".join(rng.choices([*PIECES[-16:], rng.choice(PIECES)], k=12)) for _ in range(300)] + PROSE.splitlines()


def test_text_gets_tiktokens_ids(kimi, ranks):
    added = {"<|im_end|>": len(ranks) + 2, "<think>": len(ranks) + 22}
    pattern = TIKTOKEN_FAMILIES["kimi_k25"].split_pattern
    theirs = tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens=added)
    ours = Tokenizer(fetch_model(str(kimi), weights=False))
    for text in texts(seed=0):
        assert ours.encode(text) == theirs.encode(text, allowed_special="all")
        assert ours.decode(ours.encode(text)) == text
    assert ours.vocab_size == len(ranks) + 256
    assert added["<|im_end|>"] in ours.special_ids and added["<think>"] not in ours.special_ids


def test_it_may_come_from_another_folder(kimi, tmp_path):
    model = tmp_path / "quantised"
    model.mkdir()
    (model / "config.json").write_text(json.dumps({"model_type": "kimi_k2"}))
    folder = fetch_model(str(model), weights=False, variant=Variant(tokenizer=str(kimi)))
    assert "<think>" in Tokenizer(folder).added_ids


@pytest.mark.parametrize(("kept_lines", "message"), [(slice(1, None), "download it again"), (slice(0), "whole model")])
def test_a_file_that_lacks_tokens_is_refused(kimi, ranks, kept_lines, message):
    lines = sorted((kimi / "tiktoken.model").read_text().splitlines(), key=lambda line: int(line.split()[1]))
    (kimi / "tiktoken.model").write_text("\n".join(lines[kept_lines]))
    with pytest.raises(SetupError, match=message):
        fetch_model(str(kimi), weights=False)
