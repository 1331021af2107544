"""Keeps a long text from filling the memory: a template copies it several times, and a tokenizer that is given it
whole takes up to 300 bytes for each character."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import PromptTooLong

from ..threads.cancellation import check_cancelled

MAX_WRITTEN = 2**23  # characters in one chat: twice what a context of a million tokens holds
SLICE = 2**16  # characters
LONGEST_SLICE = 2**19  # characters
_CONTEXT = 256  # characters before a cut, which are tokenized again with the slice after it
_WORD_END = re.compile(r"(?<=\w)\W|(?<=\S)\s")
_TRIES = 64


def check_written_size(data: Any) -> None:
    """Refuses JSON data that is too large to be written into a prompt."""
    if _written_size(data, depth=0) > MAX_WRITTEN:
        raise PromptTooLong(f"it has more than {MAX_WRITTEN} characters")


def _written_size(data: Any, depth: int) -> int:
    """Counts characters as if each value were indented on a line of its own, as some templates write a tool."""
    if isinstance(data, dict):
        return 4 * depth + sum(len(str(key)) + _written_size(value, depth + 1) for key, value in data.items())
    if isinstance(data, list):
        return 4 * depth + sum(_written_size(value, depth + 1) for value in data)
    return 4 * depth + len(str(data))


def encode_within(
    tokenizer: Tokenizer, text: str, add_special_tokens: bool, most: int, plain: bool = False
) -> list[int]:
    """Tokenizes a text as `Tokenizer.encode` does. One far beyond `most` tokens is refused after a few slices."""
    longest_whole = min(max(SLICE, 4 * most), LONGEST_SLICE)
    if len(text) <= longest_whole:
        return tokenizer.encode(text, add_special_tokens, plain=plain)
    encode = partial(tokenizer.encode, add_special_tokens=False, plain=plain)
    tokens: list[int] = []
    start = 0
    while start < len(text):
        check_cancelled()
        end = _next_cut(encode, text, start)
        context = text[max(start - _CONTEXT, 0) : start]
        tokens += encode(context + text[start:end])[len(encode(context)) :]
        if len(tokens) > 1.1 * most:
            raise PromptTooLong(f"far more than the limit of {most} tokens")
        start = end
    before, after = tokenizer.special_tokens_around() if add_special_tokens else ([], [])
    return before + tokens + after


def encode_each(tokenizer: Tokenizer, texts: Iterable[str], most: int) -> Iterator[list[int]]:
    """Adds no special tokens. Short texts are tokenized side by side, and a refusal comes in its text's turn."""
    batch: list[str] = []
    size = 0
    for text in texts:
        check_cancelled()
        if len(text) > SLICE or size > LONGEST_SLICE:
            yield from tokenizer.encode_all(batch)
            batch = []
            size = 0
        if len(text) > SLICE:
            yield encode_within(tokenizer, text, add_special_tokens=False, most=most)
        else:
            batch.append(text)
            size += len(text)
    yield from tokenizer.encode_all(batch)


def _next_cut(encode: Callable[[str], list[int]], text: str, start: int) -> int:
    """Finds the end of a word at which the text that follows changes none of the tokens before."""
    for match in islice(_WORD_END.finditer(text, start + SLICE, start + LONGEST_SLICE), _TRIES):
        cut = match.start()
        before = encode(text[cut - _CONTEXT : cut])
        if encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
            return cut
    if len(text) - start > LONGEST_SLICE:
        raise PromptTooLong(f"it runs for over {LONGEST_SLICE - SLICE} characters without a break between words")
    return len(text)
