"""What every notation can do, and what it is told about the text around a call."""

from dataclasses import dataclass
from typing import Any, Protocol

from ..cursor import Cursor, Reading, Write
from ..schema import Schema


@dataclass(frozen=True, slots=True)
class Followers:
    """What can come after a call. It shows where a call ends whose own closing signs were left out."""

    tags: tuple[str, ...] = ()  # Each closes a call, or opens the next.
    in_list: bool = False  # Calls are JSON objects, with only punctuation between them.

    def come_next(self, cursor: Cursor) -> Reading[bool]:
        """Says whether one of the tags comes next, or the model ended its reply here. Truncation never counts."""
        if (yield from cursor.peek(*self.tags)):
            return True
        return (yield from cursor.is_finished())


class Notation(Protocol):
    @property
    def tags(self) -> tuple[str, ...]: ...

    def write(self, arguments: dict[str, Any]) -> str: ...

    def stream(self, cursor: Cursor, write: Write, schema: Schema) -> Reading[bool]:
        """Writes arguments that a grammar has checked as JSON, while they arrive. Says whether they came to an end."""

    def read(self, cursor: Cursor, schema: Schema, followers: Followers) -> Reading[str | None]:
        """Returns unchecked arguments as JSON with their slips mended, or None. That JSON may still be unsound."""
