"""The header of one of gpt-oss's messages, which says whether its body is a thought, an answer or a call.

A sound header is `<|start|>assistant<|channel|>NAME`, perhaps with a recipient and a content type, and `<|message|>`.
Models leave out, repeat and reorder these parts. So a header ends at the first text that cannot belong to one.

Muse Glimmer's headers are simpler, since they have a recipient and no channel.
"""

import re
from dataclasses import dataclass, field

from ..cursor import Cursor, Reading
from ..formats import TOOL_NAME

ROLE_TAG = "<|start|>"
CHANNEL_TAG = "<|channel|>"
TYPE_TAG = "<|constrain|>"
BODY_TAG = "<|message|>"
HEADER_TAGS = (ROLE_TAG, CHANNEL_TAG, TYPE_TAG)
FUNCTIONS = "functions."

_CHANNELS = ("analysis", "commentary", "final")
_WORDS_AFTER = {ROLE_TAG: ("assistant",), CHANNEL_TAG: _CHANNELS, TYPE_TAG: ("json", "JSON")}
_PEOPLE = ("", "assistant", "user", "all")  # A message to one of these is no call.
_LOOK_AHEAD = 48  # characters

_NEXT_TAG = r"\s*<\|(channel|constrain|message)\|>"
_UNTAGGED_WORD = re.compile(rf"(assistant|{'|'.join(_CHANNELS)})(?={_NEXT_TAG}|\s+to=)")
_UNTAGGED_TYPE = re.compile(r"(json|code)(?=\s*\{)")
_FILLER = re.compile(r"[^\s<{]+(?=[^<{\n]*<\|(constrain|message)\|>|\s+to=functions\.)")
_RECIPIENT = re.compile(rf"to=[\w.:-]+{_NEXT_TAG}")
_LONE_RECIPIENT = re.compile(r"to=functions\.[\w.:-]+[^<{\n]{0,16}<\|(channel|constrain|message)\|>")
_WORD = re.compile(r"\w*")


@dataclass(slots=True)
class Header:
    pieces: list[str] = field(default_factory=list)  # These add up to its text.
    channel: str = ""
    tool: str = ""  # The message calls this tool.


def read_addressed_header(cursor: Cursor) -> Reading[Header]:
    """A message to the model itself is a thought. One to a tool needs no note, since its body names the tool again."""
    header = Header()
    pieces = header.pieces
    pieces.append((yield from cursor.blanks()))
    if (yield from cursor.take(ROLE_TAG)):
        pieces += [ROLE_TAG, (yield from cursor.take("assistant")), (yield from cursor.blanks())]
    if (yield from cursor.take("to=")):
        recipient = yield from cursor.run(TOOL_NAME)
        pieces += ["to=", recipient, (yield from cursor.blanks())]
        if recipient == "self":
            header.channel = "analysis"
    if (yield from cursor.take(BODY_TAG)):
        pieces.append(BODY_TAG)
    elif (rest := (yield from cursor.truncated_rest(len("assistant")))) and _WORD.fullmatch(rest):
        pieces.append(cursor.advance(len(rest)))  # The reply was truncated within a word of the header.
    return header


def recipient_opens_header(cursor: Cursor) -> Reading[bool]:
    """Says whether the `to=functions.` in a message's body is the start of a call, and not a mention."""
    return bool((yield from cursor.look(_LONE_RECIPIENT, within=192)))


def read_header(cursor: Cursor) -> Reading[Header]:
    header = Header()
    has_begun = False
    while True:
        header.pieces.append((yield from cursor.blanks()))
        if (yield from cursor.peek(BODY_TAG)):
            header.pieces.append(cursor.advance(len(BODY_TAG)))
            return header
        part = yield from _read_part(cursor, header, has_begun)
        if not part:
            break
        header.pieces.append(part)
        has_begun = True
    if has_begun and header.channel != "final":
        rest = yield from cursor.truncated_rest(_LOOK_AHEAD)
        if rest and _WORD.fullmatch(rest):  # The reply was truncated within a word of the header.
            header.pieces.append(cursor.advance(len(rest)))
    return header


def _read_part(cursor: Cursor, header: Header, has_begun: bool) -> Reading[str]:
    """Reads a tag with its word, a recipient or a stray word, and notes what it says. Returns "" at the body."""
    if tag := (yield from cursor.take(*HEADER_TAGS)):
        blanks = yield from cursor.blanks()
        word = yield from cursor.take(*_WORDS_AFTER[tag])
        _note_word(header, word)
        return tag + blanks + word

    if (yield from _recipient_is_next(cursor, may_be_answer=not has_begun or header.channel == "final")):
        prefix = (yield from cursor.take("to=")) + (yield from cursor.take(FUNCTIONS))
        name = yield from cursor.run(TOOL_NAME)
        if prefix.endswith(FUNCTIONS) or name not in _PEOPLE:
            header.tool = header.tool or name
        return prefix + name

    patterns = [_FILLER, _UNTAGGED_WORD] if has_begun else [_UNTAGGED_WORD]
    if header.tool:
        patterns.append(_UNTAGGED_TYPE)
    for pattern in patterns:
        if match := (yield from cursor.look(pattern, _LOOK_AHEAD)):
            _note_word(header, match[0])
            return cursor.advance(len(match[0]))
    return ""


def _recipient_is_next(cursor: Cursor, may_be_answer: bool) -> Reading[bool]:
    if not may_be_answer:
        return bool((yield from cursor.peek("to=", FUNCTIONS)))
    if (yield from cursor.peek(f"to={FUNCTIONS}")):
        return True
    return bool((yield from cursor.peek("to=")) and (yield from cursor.look(_RECIPIENT, _LOOK_AHEAD)))


def _note_word(header: Header, word: str) -> None:
    if word in _CHANNELS:
        header.channel = word
