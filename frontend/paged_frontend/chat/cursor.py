"""Reading text that arrives in pieces.

A reader is a generator that yields when it needs more text. The cursor never goes back and looks only a bounded way
ahead, so reading is linear, and the outcome never depends on where the text was cut.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

BLANK = r"[ \t\r\n]"
_BLANKS = re.compile(f"{BLANK}*")


class Cursor:
    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False
        self._record: list[str] | None = None

    def add(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def start_recording(self) -> None:
        self._record = []

    def stop_recording(self) -> str:
        """All that has been read since `start_recording`."""
        record, self._record = self._record, None
        return "".join(record or ())

    def advance(self, length: int) -> str:
        text = self._text[self._at : self._at + length]
        self._at += len(text)
        if self._record is not None:
            self._record.append(text)
        return text

    def peek(self, *words: str) -> Reading[str]:
        """Which of the words comes next, or "". None may be the start of another."""
        while not self._text.startswith(words, self._at):
            if not self._may_become(self._at, words):
                return ""
            yield
        return next(word for word in words if self._text.startswith(word, self._at))

    def take(self, *words: str) -> Reading[str]:
        return self.advance(len((yield from self.peek(*words))))

    def look(self, pattern: re.Pattern[str], within: int) -> Reading[re.Match[str] | None]:
        """A match in the next characters, which stay unread. More text must not be able to change a match."""
        while not (match := pattern.match(self._text, self._at, self._at + within)):
            if self._ended or len(self._text) - self._at >= within:
                break
            yield
        return match

    def copy_run(self, characters: re.Pattern[str], write: Write) -> Reading[None]:
        """`characters` is a class and a star."""
        while True:
            if (run := characters.match(self._text, self._at)) and run[0]:
                write(self.advance(len(run[0])))
            if self._ended or self._at < len(self._text):
                return
            yield

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.copy_run(characters, pieces.append)
        return "".join(pieces)

    def blanks(self) -> Reading[str]:
        return self.run(_BLANKS)

    def copy_until(self, words: tuple[str, ...], write: Write) -> Reading[str]:
        """Returns the word that comes first, which stays unread, or "" at the end of the text."""
        others = _all_but_initials(words)
        while True:
            yield from self.copy_run(others, write)
            if self._at == len(self._text):
                return ""
            if word := (yield from self.peek(*words)):
                return word
            write(self.advance(1))

    def _may_become(self, start: int, words: tuple[str, ...]) -> bool:
        left = len(self._text) - start
        return not self._ended and any(left < len(word) and word.startswith(self._text[start:]) for word in words)


class Trimmed:
    """Passes text on, but holds back the whitespace at its end until more text follows."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._held: list[str] = []

    def write(self, text: str) -> None:
        if body := text.rstrip():
            self._write(self.release() + body)
        self._held.append(text[len(body) :])

    def release(self) -> str:
        held, self._held = self._held, []
        return "".join(held)


@cache
def _all_but_initials(words: tuple[str, ...]) -> re.Pattern[str]:
    initials = re.escape("".join({word[0] for word in words}))
    return re.compile(f"[^{initials}]*" if words else "(?s).*")
