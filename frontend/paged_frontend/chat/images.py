"""Keeps a chat's images out of its text.

A message's content stays a string, in which a random mark stands for each image. So whatever reshapes a conversation
moves its images along with the words around them. Only the template is given content parts.
"""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paged_common.images.header import BadImage
from paged_inference_engine.api import RequestError
from paged_inference_engine.spec.images import ImageLayout

from .template import Message

_EDGE = "\U0010fffc"  # a character for private use
_MARK = re.compile(f"({_EDGE}[0-9a-f]{{32}}{_EDGE})")


@dataclass(frozen=True, slots=True)
class ImageSource:
    """Holds an image as the request gave it. Nothing has been checked, decoded or fetched."""

    place: str  # Errors name it by this path in the request, such as messages.0.content.1.
    part: Mapping[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatImage:
    """Holds an image whose header has been read."""

    place: str
    file: bytes
    digest: bytes  # This is the file's SHA-256.
    layout: ImageLayout


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatImages:
    by_mark: dict[str, ChatImage]
    placeholder: str  # The template writes this for an image.
    image_token: str  # The features replace this token, which may be the placeholder too.
    token_id: int  # This is that token's id.

    def as_parts(self, messages: list[Message]) -> tuple[list[Message], list[ChatImage]]:
        """Gives each message that has images a list of parts as its content. Also returns the images, in order."""
        converted = []
        images = []
        for message in messages:
            content = message["content"]
            pieces = _MARK.split(content) if isinstance(content, str) else []
            if own := [self.by_mark[piece] for piece in pieces if piece in self.by_mark]:
                message = message | {"content": [self._part(piece) for piece in pieces if piece]}
                images += own
            converted.append(message)
        return converted, images

    def expanded(self, prompt: str, images: list[ChatImage]) -> str:
        """Replaces each placeholder in the template's output with its image's text."""
        first, *rest = prompt.split(self.placeholder)
        if len(rest) != len(images):
            counts = f"{len(rest)} placeholders {self.placeholder} for {len(images)} images"
            raise RequestError(f"Could not process image. The chat template writes {counts}", "messages")
        return first + "".join(image.layout.text + after for image, after in zip(images, rest, strict=True))

    def check_all_among(self, written: Sequence[ChatImage]) -> None:
        places = {image.place for image in written}
        for image in self.by_mark.values():
            if image.place not in places:
                raise BadImage(image.place, "the model's prompt has no room for an image there: send it as a user")

    def _part(self, piece: str) -> dict[str, str]:
        return {"type": "image"} if piece in self.by_mark else {"type": "text", "text": piece}


def new_mark() -> str:
    return f"{_EDGE}{secrets.token_hex(16)}{_EDGE}"


def may_have_marks(messages: list[Message]) -> bool:
    """Gives a quick answer, which spares a chat without images any further search."""
    texts = (message.get(key) for message in messages for key in ("content", "reasoning_content"))
    return any(isinstance(text, str) and _EDGE in text for text in texts)


def marks_in(text: str) -> list[str]:
    return _MARK.findall(text)


def without_marks(text: str) -> str:
    return _MARK.sub("[image]", text)


def joined_parts(texts: Iterable[str]) -> str:
    """Puts a line break between two texts, and nothing beside an image, as the models' own processors do."""
    pieces = []
    follows_text = False
    for text in texts:
        is_text = not _MARK.fullmatch(text)
        if is_text and follows_text:
            pieces.append("\n")
        pieces.append(text)
        follows_text = is_text
    return "".join(pieces)


def images_refused(sources: Mapping[str, ImageSource], reason: str) -> RequestError:
    """Claude Code sends its whole history in each turn. The opening words make it drop the image and go on."""
    place = next(iter(sources.values())).place
    return RequestError(f"Could not process image at {place}. Images are not supported: {reason}", f"{place}.type")
