"""`allowed_token_ids` and `bad_words`, as the tokens that a worker keeps out of a reply."""

from collections.abc import Sequence

from paged_common.link.messages import TokenFilter, TokenRun
from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import RequestError

MAX_BANNED_TOKENS = 2**14  # in all spellings. A worker indexes them between two steps


def token_filter(
    allowed: Sequence[int] | None, bad_words: Sequence[str], tokenizer: Tokenizer, vocab_size: int
) -> TokenFilter | None:
    if not (allowed or bad_words):
        return None
    return TokenFilter(_as_mask(allowed, vocab_size) if allowed else b"", _banned(bad_words, tokenizer))


def _as_mask(tokens: Sequence[int], vocab_size: int) -> bytes:
    if max(tokens) >= vocab_size:
        raise RequestError(f"allowed_token_ids has a token id outside 0 to {vocab_size - 1}", "allowed_token_ids")
    mask = bytearray(max(tokens) // 8 + 1)
    for token in tokens:
        mask[token // 8] |= 1 << token % 8
    return bytes(mask)


def _banned(words: Sequence[str], tokenizer: Tokenizer) -> tuple[TokenRun, ...]:
    banned: list[TokenRun] = []
    count = 0
    for word in words:
        if not (spellings := _spellings(word, tokenizer)):
            raise RequestError("bad_words has an entry with no tokens", "bad_words")
        banned += spellings
        count += sum(map(len, spellings))
        if count > MAX_BANNED_TOKENS:
            raise RequestError(f"bad_words comes to more than {MAX_BANNED_TOKENS} tokens", "bad_words")
    return tuple(banned)


def _spellings(word: str, tokenizer: Tokenizer) -> set[TokenRun]:
    """With a space before it, and without. SentencePiece gives the second only inside a text, as after a line break."""

    def encode(text: str) -> TokenRun:
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    word = word.lstrip(" ") or word
    spellings = {encode(word), encode(f" {word}")} if word else set()
    line_break, on_new_line = encode("\n"), encode(f"\n{word}")
    if tokenizer.adds_space and on_new_line[: len(line_break)] == line_break:
        spellings.add(on_new_line[len(line_break) :])
    return spellings - {()}
