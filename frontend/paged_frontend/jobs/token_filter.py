"""Describes `allowed_token_ids`, `bad_words` and a thinking budget to the worker, which enforces them."""

import re
from collections.abc import Sequence

from paged_common.link.messages import ThoughtBudget, TokenFilter, TokenRun
from paged_common.text.tokenizer import Tokenizer
from paged_inference_engine.api import RequestError

from ..chat.formats import STARTS, Place, Thinking

MAX_BANNED_TOKENS = 2**14  # This counts every spelling. A worker indexes them between two steps.

# In gpt-oss's format, any of these ends a message, and a tool call goes to this channel.
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>", "<|start|>", "<|channel|>")
_CALL_CHANNEL = "<|channel|>commentary"
# This matches up to the start of a thought's body, whichever parts of its header are missing or repeated.
_ANALYSIS_HEADER = r"""(?sx)
    (?! .* to= (?! .* <\|end\|> ) )  # A message to a recipient is a call, which must not be cut.
    .* (?: <\|channel\|> \s* analysis [^<]{17} | analysis (?: [^<] | <\|constrain\|> ){0,16} <\|message\|> )
"""


def token_filter(
    allowed: Sequence[int] | None,
    bad_words: Sequence[str],
    tokenizer: Tokenizer,
    vocab_size: int,
    budget: ThoughtBudget | None = None,
) -> TokenFilter | None:
    if not (allowed or bad_words or budget):
        return None
    mask = _as_mask(allowed, vocab_size) if allowed else b""
    return TokenFilter(allowed=mask, banned=_banned(bad_words, tokenizer), thought_budget=budget)


def thought_budget(
    tokens: int | None, *, thinking: Thinking, place: Place, may_call: bool, room: int
) -> ThoughtBudget | None:
    """Returns None if the budget cannot bind, so that the request costs no more than one without a budget.

    `place` is where the prompt leaves the model, and `room` is the most tokens that the reply can have.
    """
    if tokens is None or place == "answer":
        return None
    is_open = place not in STARTS
    longest_thought = room if is_open else room - 1  # An opening takes at least one token.
    if tokens >= longest_thought:
        return None

    begin_again = ""
    ends: tuple[str, ...] = (thinking.end,)
    closings = [thinking.end]
    if thinking.channels:
        # The closing includes the next message's channel, or else the model would just begin another thought.
        next_message = thinking.end + thinking.gap
        begin_again = _ANALYSIS_HEADER
        ends = _MESSAGE_ENDS
        closings = [next_message + thinking.answer_begin]
        if may_call:
            closings.append(next_message + _CALL_CHANNEL)
    elif thinking.addressed:
        next_message = thinking.end + thinking.gap
        begin_again = "(?s).*" + re.escape(thinking.begin)
        # A call's header starts as a thought's does. Another thought would have no tokens left, and close at once.
        closings = [next_message if may_call else next_message + thinking.answer_begin]
    return ThoughtBudget(
        tokens=tokens,
        is_open=is_open,
        begin=thinking.begin.lstrip(),  # The worker passes over the blanks that a reply starts with.
        begin_again=begin_again,
        ends=ends,
        closings=tuple(closings),
    )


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
    """Encodes a word with a space before it, and without one.

    SentencePiece gives the second spelling only inside a text, such as after a line break.
    """

    def encode(text: str) -> TokenRun:
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    word = word.lstrip(" ") or word
    spellings = {encode(word), encode(f" {word}")} if word else set()
    line_break = encode("\n")
    on_new_line = encode(f"\n{word}")
    if tokenizer.adds_space and on_new_line[: len(line_break)] == line_break:
        spellings.add(on_new_line[len(line_break) :])
    return spellings - {()}
