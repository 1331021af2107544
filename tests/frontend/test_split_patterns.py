"""Tokenizers that were saved with a wrong split pattern are read as Transformers corrects them."""

import json

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, Qwen3_5Tokenizer

from paged_common.text.tokenizer import Tokenizer

TEXT = "नमस्ते दुनिया, यह हिंदी है। He'S iPhone 12345 a/b.\n/c"
WITHOUT_MARKS = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def saved_with_a_wrong_pattern(folder, model_type, tokenizer_class, special, padding=0):
    """Its merges were learnt on unsplit text, so each way of splitting gives other tokens. Returns the text's."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = as_bytes
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=[special], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT, *TEXT.split()], trainer)
    split = pre_tokenizers.Split(tokenizers.Regex(WITHOUT_MARKS), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    spec = json.loads(tokenizer.to_str())
    vocab = spec["model"]["vocab"]
    vocab |= {f"spare{number}": len(vocab) + number for number in range(padding)}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "transformers_version": "4.50.0"}))
    return tokenizer.encode(TEXT).ids


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_text", "qwen3_5_moe"])
def test_qwen3_5_keeps_combining_marks_in_their_words(tmp_path, model_type):
    as_saved = saved_with_a_wrong_pattern(tmp_path, model_type, "Qwen2Tokenizer", "<|endoftext|>")
    reference = Qwen3_5Tokenizer.from_pretrained(tmp_path)
    assert Tokenizer(tmp_path).encode(TEXT) == reference.encode(TEXT) != as_saved


def test_mistral_small_3_1_is_split_as_tekken_is(tmp_path):
    """Transformers corrects only vocabularies of over 100,000 tokens."""
    as_saved = saved_with_a_wrong_pattern(tmp_path, "mistral3", "PreTrainedTokenizerFast", "[INST]", padding=100_000)
    reference = AutoTokenizer.from_pretrained(tmp_path, fix_mistral_regex=True)
    assert Tokenizer(tmp_path).encode(TEXT) == reference.encode(TEXT) != as_saved


@pytest.mark.parametrize("model_type", ["qwen3", "mistral"])
def test_other_vocabularies_keep_their_pattern(tmp_path, model_type):
    as_saved = saved_with_a_wrong_pattern(tmp_path, model_type, "PreTrainedTokenizerFast", "<|endoftext|>")
    assert Tokenizer(tmp_path).encode(TEXT) == as_saved
