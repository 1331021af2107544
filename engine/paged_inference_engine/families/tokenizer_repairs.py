"""Corrects the `tokenizer.json` of some families, whose files split text unlike the model's training did.

Transformers makes the same corrections as it loads them, and the tests compare the two.
"""

import json
from typing import NamedTuple

from ..files.json_files import Json

# Qwen2's pattern lacks \p{M}, so it cuts a word at each combining mark, as in Hindi or Thai.
_QWEN3_5_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Tekken is Mistral's byte-level tokenizer. Mistral Small 3.1 was published with another model's pattern.
_TEKKEN_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KIMI_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_KIMI_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_KIMI_SPLIT = (
    r"[\p{Han}]+"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_KIMI_UPPER}*{_KIMI_LOWER}+{_CONTRACTION}"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_KIMI_UPPER}+{_KIMI_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TiktokenRules(NamedTuple):
    """A tiktoken file has only ordinary tokens. These facts are in the code that comes with it, which is never run."""

    split_pattern: str
    reserved_ids: int  # So many ids after the ordinary tokens are for added ones.
    unnamed_token: str  # This spells one that tokenizer_config.json does not list. {} stands for its id.


_KIMI = TiktokenRules(split_pattern=_KIMI_SPLIT, reserved_ids=256, unnamed_token="<|reserved_token_{}|>")
# These families are published without a `tokenizer.json`. The key is `model_type`.
TIKTOKEN_FAMILIES = {"kimi_k2": _KIMI, "kimi_k25": _KIMI}


def repaired_tokenizer(text: str, tokenizer_config: Json, model_config: Json) -> str:
    """Returns the text of a `tokenizer.json`, corrected if its family needs that."""
    model_type = str(model_config.get("model_type", "llama"))
    tokenizer_class = str(tokenizer_config.get("tokenizer_class"))
    if model_type == "llama" and tokenizer_class.startswith("LlamaTokenizer"):
        return _with_llama_spaces(text, tokenizer_config)
    if model_type.startswith("qwen3_5") or tokenizer_class.startswith("Qwen3_5Tokenizer"):
        return _with_split_pattern(text, _QWEN3_5_SPLIT)
    # A model of Mistral's shape may have been trained with any vocabulary. Mistral's own has [INST] as a token.
    if model_type.startswith(("mistral", "ministral")) and '"[INST]"' in text:
        return _with_split_pattern(text, _TEKKEN_SPLIT)
    return text


def _with_split_pattern(text: str, pattern: str) -> str:
    """Replaces the pattern by which text is first split. A SentencePiece tokenizer has none, and stays as it is."""
    spec = json.loads(text)
    steps = (spec.get("pre_tokenizer") or {}).get("pretokenizers")
    if not steps or steps[0]["type"] != "Split":
        return text
    steps[0] = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return json.dumps(spec)


def _with_llama_spaces(text: str, tokenizer_config: Json) -> str:
    """Transformers takes only the vocabulary from a Llama model's SentencePiece file, and puts spaces in by itself.

    Older files do that in a normalizer, under which `<s>` is not found in the middle of a text.
    """
    spec = json.loads(text)
    if not spec["model"].get("byte_fallback"):
        return text
    if tokenizer_config.get("add_prefix_space") is False:
        scheme = "never"
    elif tokenizer_config.get("legacy"):
        scheme = "always"
    else:
        scheme = "first"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return json.dumps(spec | {"normalizer": None, "pre_tokenizer": spaces})
