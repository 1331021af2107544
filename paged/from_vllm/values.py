"""Values as vLLM spells them, read into ours. A reader raises `ValueError` with the reason if it refuses one."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from paged_common.settings.values import parse_json
from paged_inference_engine.api import LOGPROBS_CEILING, MAX_DRAFTS

UNSET = "none"  # This value leaves a setting to the engine, whatever a variable says.
STORED_METHODS = ("awq", "gptq", "compressed-tensors", "compressed_tensors", "modelopt", "mxfp4", "moe_wna16", "marlin")
HEAD_METHODS = ("eagle3", "dflash", "dflash2", "dspark")
MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
SAFETENSORS_LOADERS = ("hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "mistral")


class Reading(NamedTuple):
    value: str | None  # None acts as if the flag had not been given.
    notice: str = ""  # This says how the value differs from what was asked for.
    draft: str | None = None  # Only --speculative-config has this second value, which is for --draft.


Reader = Callable[[str], Reading]


def spelt(**ours: str) -> Reader:
    """Makes a reader that respells these values, and passes any other on for the setting to judge."""
    return lambda text: Reading(ours.get(text, text))


def expand_multiple(text: str) -> str:
    """Writes 32k as 32000, and 32K as 32768. Any other text is returned as it is."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kmgKMG])", text)
    if not match:
        return text
    number, suffix = match.groups()
    return str(round(float(number) * MULTIPLES[suffix]))


def count(text: str) -> Reading:
    return Reading(expand_multiple(text))


def hub_token(text: str) -> Reading:
    """In a `--config` file, `hf-token: true` asks for the token that `hf auth login` saved, which is the default."""
    return Reading(None if text.lower() in ("true", "false") else text)


def context_length(text: str) -> Reading:
    """With no limit of its own, the engine serves the longest context that the model and the KV pool allow."""
    return Reading(UNSET) if text.lower() in ("auto", "-1") else count(text)


def at_most(most: int) -> Reader:
    """Makes a reader of counts that lowers a larger one to `most`."""

    def read(text: str) -> Reading:
        number = expand_multiple(text)
        if number.isdecimal() and int(number) > most:
            return Reading(str(most), f"{most} is the most here, and is used")
        return Reading(number)

    return read


def block_size(text: str) -> Reading:
    if text in ("1", "2", "4", "8"):
        return Reading(UNSET, "blocks hold 16 tokens or more here, so the default is used")
    return Reading(text)


def kv_cache_dtype(text: str) -> Reading:
    if text in ("bfloat16", "float16"):
        return Reading("auto", "the cache has the precision of --dtype")
    if text.startswith(("fp8", "int8_")):
        return Reading("int8", "the 8-bit cache here is int8, which is used")
    return Reading(text)


def quantization(text: str) -> Reading:
    if text.lower().startswith(STORED_METHODS) and text.lower() != "gptq_marlin_24":
        return Reading(None, "a quantised checkpoint's format is found from its own files")
    if text.lower() not in ("fp8", "int8", "none", "null"):
        raise ValueError("that method is not supported: use an FP8, int4, NVFP4 or MXFP4 checkpoint, or the original")
    return Reading(text)


def load_format(text: str) -> Reading:
    if text in SAFETENSORS_LOADERS:
        return Reading("auto", "the model's Transformers safetensors are read by our own loader")
    if text not in ("auto", "dummy"):
        raise ValueError("only safetensors, as Transformers saves them, are read")
    return Reading(text)


def task(text: str) -> Reading:
    """Reads a task as a value of --convert. A model's own files say whether it generates or scores."""
    conversions = {
        "auto": None,
        "generate": None,
        "score": None,
        "embed": "embed",
        "embedding": "embed",
        "classify": "classify",
    }
    if text not in conversions:
        raise ValueError("a model here generates, embeds, scores or classifies")
    return Reading(conversions[text])


def drafts(text: str) -> Reading:
    """Drafts never change an answer, so a method that we lack only costs speed."""
    config = json_object(text)
    method = str(config.get("method") or "")
    head = config.get("model")
    tokens = config.get("num_speculative_tokens")
    count = Reading(None) if tokens is None else at_most(MAX_DRAFTS)(str(tokens))
    if (method or head) in ("ngram", "ngram_gpu"):
        if tokens is None:
            raise ValueError("it needs num_speculative_tokens")
        return count
    if method not in ("", *HEAD_METHODS) and not method.endswith("mtp"):
        return Reading(None, f"drafts by {method} do not exist here, so it is ignored")
    if config.get("rejection_sample_method") == "synthetic":
        raise ValueError("forced acceptance changes the tokens, so only `paged bench engine --acceptance` has it")
    if method in HEAD_METHODS and not head:
        raise ValueError("it needs a model, which is the draft head")
    return count._replace(draft=str(head) if head else None)


def grammar_backend(text: str) -> Reading:
    changes = [key for key, value in json_object(text).items() if value and key not in ("backend", "reasoning_parser")]
    if changes:
        raise ValueError(f"{changes[0]} would change what a format allows")
    return Reading(None, "grammars always run on llguidance, so it is ignored")


def logprobs_limit(text: str) -> Reading:
    if text == "-1":  # To vLLM, this means no limit.
        return Reading(str(LOGPROBS_CEILING), f"{LOGPROBS_CEILING} is the most here, and is used")
    return at_most(LOGPROBS_CEILING)(text)


def json_object(text: str) -> dict[str, Any]:
    parsed = parse_json(text)
    if not isinstance(parsed, dict):
        raise ValueError("it must be a JSON object")
    return parsed
