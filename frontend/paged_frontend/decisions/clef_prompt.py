"""Builds the prompt that a Clef model was trained on. Its wording is Cloudflare's, from their Apache-2.0 release.

Each piece is tokenized by itself, and the head is told where the questions and the options are.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from paged_inference_engine.api import PromptTooLong, Question, QuestionKind, Questions

from ..chat.images import ChatImage
from ..jobs.long_text import check_written_size
from ..threads.cancellation import check_cancelled

OPENING = (
    "<|im_start|>system\nRead the complete state and schema. Decide every field jointly. Each answer must be exactly "
    "one of that field's allowed options.<|im_end|>\n<|im_start|>user\nSTATE:\n"
)
CLOSING = "\n<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nJOINT SCHEMA DECISIONS:"
IMAGE_START = "<|vision_start|>"
IMAGE_END = "<|vision_end|>"

Encode = Callable[[str], list[int]]
Place = tuple[int, int]


@dataclass(frozen=True, slots=True, kw_only=True)
class SchemaField:
    """A field is what Clef's prompt calls a question."""

    id: str
    kind: QuestionKind
    instructions: Any
    options: dict[str, Any]  # each id's description or None, in the order of the prompt


def clef_opening(images: Sequence[ChatImage], encode: Encode) -> list[int]:
    """Returns the tokens that come before the state. The images' are among them, and nothing that a client typed."""
    if not images:
        return encode(OPENING)
    return encode(OPENING) + encode("".join(IMAGE_START + image.layout.text + IMAGE_END for image in images) + "\n")


def clef_prompt(
    opening: list[int], state: Any, fields: list[SchemaField], encode: Encode, *, longest: int, may_cut: bool
) -> tuple[list[int], Questions]:
    """Returns the tokens and the questions' places. With `may_cut`, the state loses its end to fit in `longest`."""
    schema = _Schema(encode, longest)
    schema.add("\n\nSCHEMA FIELDS:\n")
    questions = [schema.add_field(number, field) for number, field in enumerate(fields, 1)]
    schema.add(CLOSING)
    room = longest - len(opening) - len(schema.tokens)
    if room < 0 and len(opening) > len(encode(OPENING)):
        raise PromptTooLong(f"the images and the questions take more than the limit of {longest} tokens")
    if room < 0:
        raise schema.too_long()
    state_tokens = encode(_rendered(state))
    if len(state_tokens) > room and not may_cut:
        remedy = "shorten it, or set truncate_prompt_tokens to -1 to drop its end"
        raise PromptTooLong(f"the state has {len(state_tokens)} tokens, and the questions leave it {room}: {remedy}")
    start = opening + state_tokens[:room]

    def shifted(place: Place) -> Place:
        return place[0] + len(start), place[1] + len(start)

    placed = [Question(each.kind, shifted(each.wording), list(map(shifted, each.options))) for each in questions]
    return start + schema.tokens, Questions(placed, state_end=len(start))


class _Schema:
    """Collects the tokens that follow the state."""

    def __init__(self, encode: Encode, longest: int) -> None:
        self.tokens: list[int] = []
        self._encode = encode
        self._longest = longest

    def add(self, piece: str) -> Place:
        check_cancelled()
        start = len(self.tokens)
        self.tokens += self._encode(piece)
        if len(self.tokens) > self._longest:
            raise self.too_long()
        return start, len(self.tokens)

    def add_field(self, number: int, field: SchemaField) -> Question:
        self.add(f"\nFIELD {number}\nID: {field.id}\nTYPE: {field.kind}\nINSTRUCTION: ")
        wording = self.add(field.id if field.instructions in (None, "") else _rendered(field.instructions))
        self.add("\nALLOWED OPTIONS:\n")
        options = []
        for count, (id, description) in enumerate(field.options.items(), 1):
            self.add(f"OPTION {count}: ")
            described = {} if description is None else {"description": description}
            options.append(self.add(_rendered({"option_id": id} | described)))
            self.add("\n")
        self.add("END FIELD\n")
        return Question(field.kind, wording, options)

    def too_long(self) -> PromptTooLong:
        return PromptTooLong(f"the questions alone take more than the limit of {self._longest} tokens")


def _rendered(value: Any) -> str:
    check_written_size(value)
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
