"""Reading text that arrives in pieces.

A reader is a generator that yields when it needs more text. The cursor looks only a bounded way ahead, and readers go
back over a character at most a few times. So reading is linear, and its outcome never depends on the cuts.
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
        self._text = ""
        self._at = 0  # The index in `_text` of the next character.
        self._reread_until = 0  # The characters before this index were given back by `unread`.
        self._ended = False
        self._truncated = False
        self._record: list[str] | None = None

    def add(self, text: str, last: bool, truncated: bool = False) -> None:
        """Appends text. The last piece is `truncated` if a limit or a stop string ended it, and not the model."""
        self._text = self._text[self._at :] + text
        self._reread_until -= self._at
        self._at = 0
        self._ended = last
        self._truncated = truncated

    def start_recording(self) -> None:
        self._record = []

    def stop_recording(self) -> str:
        """Returns all that has been read since `start_recording`."""
        recorded = "".join(self._record or ())
        self._record = None
        return recorded

    def advance(self, length: int) -> str:
        text = self._text[self._at : self._at + length]
        self._at += len(text)
        if self._record is not None:
            self._record.append(text)
        return text

    def unread(self, text: str) -> None:
        """Gives back the text that was read last. To stay linear, a reader gives back little while `is_rereading`."""
        if len(text) > self._at:
            self._reread_until += len(text) - self._at
            self._text = text + self._text[self._at :]
            self._at = len(text)
        self._reread_until = max(self._reread_until, self._at)
        self._at -= len(text)
        excess = len(text)
        while self._record and excess > 0:
            piece = self._record.pop()
            if len(piece) > excess:
                self._record.append(piece[:-excess])
            excess -= len(piece)

    @property
    def is_rereading(self) -> bool:
        return self._at < self._reread_until

    def peek(self, *words: str) -> Reading[str]:
        """Returns the word that comes next, or "". No word may be the start of another."""
        while not self._text.startswith(words, self._at):
            if not self._may_become(words):
                return ""
            yield
        return next(word for word in words if self._text.startswith(word, self._at))

    def take(self, *words: str) -> Reading[str]:
        """Reads and returns the word that comes next, or ""."""
        word = yield from self.peek(*words)
        return self.advance(len(word))

    def look(self, pattern: re.Pattern[str], within: int) -> Reading[re.Match[str] | None]:
        """Matches the next characters, which stay unread. More text must not be able to change a match."""
        while not (match := pattern.match(self._text, self._at, self._at + within)):
            if self._ended or len(self._text) - self._at >= within:
                break
            yield
        return match

    def is_finished(self) -> Reading[bool]:
        """Says whether the model itself ended its reply here."""
        rest = yield from self._rest(within=1)
        return rest == "" and not self._truncated

    def truncated_rest(self, within: int) -> Reading[str | None]:
        """Returns the unread text, if the reply is truncated after fewer than `within` more characters."""
        rest = yield from self._rest(within)
        return rest if self._truncated else None

    def copy_run(self, characters: re.Pattern[str], write: Write) -> Reading[None]:
        """Copies the longest match of `characters`, which is a character class and a star."""
        while True:
            run = characters.match(self._text, self._at)
            if run and run[0]:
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
        """Copies the text before the first of the words. Returns that word, which stays unread, or "" at the end."""
        others = _all_but_initials(words)
        while True:
            yield from self.copy_run(others, write)
            if self._at == len(self._text):
                return ""
            if word := (yield from self.peek(*words)):
                return word
            write(self.advance(1))

    def complete(self, reading: Reading[T]) -> T:
        """Runs a reader to its end. The last piece of text must have been added."""
        try:
            next(reading)
        except StopIteration as stop:
            result: T = stop.value
            return result
        raise RuntimeError("a reader waits for more text after the last piece")

    def _rest(self, within: int) -> Reading[str | None]:
        while len(self._text) - self._at < within:
            if self._ended:
                return self._text[self._at :]
            yield
        return None

    def _may_become(self, words: tuple[str, ...]) -> bool:
        if self._ended:
            return False
        left = len(self._text) - self._at
        return any(left < len(word) and word.startswith(self._text[self._at :]) for word in words)


class Trimmed:
    """Passes text on, but holds back the whitespace at its end until more text follows."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self._held: list[str] = []

    def write(self, text: str) -> None:
        body = text.rstrip()
        if body:
            self._write(self.release() + body)
        self._held.append(text[len(body) :])

    def release(self) -> str:
        """Returns the whitespace that is held back, which is then never passed on."""
        held = "".join(self._held)
        self._held.clear()
        return held


@cache
def _all_but_initials(words: tuple[str, ...]) -> re.Pattern[str]:
    if not words:
        return re.compile("(?s).*")
    initials = re.escape("".join({word[0] for word in words}))
    return re.compile(f"[^{initials}]*")
