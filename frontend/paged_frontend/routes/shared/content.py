"""The parts of a message's content, which all the chat APIs spell much alike.

The APIs keep gaining kinds of block. One that is new to us goes into the prompt as JSON, unless it holds media.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import ConfigDict, Discriminator, Tag, field_validator, model_validator

from paged_common.text.json_text import to_json

from .body import Body, Items

TextType = Literal["text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"]

_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "Images are"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "output_audio"), "Audio is"),
    **dict.fromkeys(("video", "video_url", "input_video"), "Video is"),
    **dict.fromkeys(("file", "input_file", "container_upload", "base64", "url"), "Files are"),
}
_HOLDERS = "content", "output", "source"
_OPAQUE = "cache_control", "signature", "encrypted_content", "encrypted_index"  # these would only fill the context


def by_type(*known: str, absent: str = "other") -> Callable[[Any], str]:
    """Picks a union's branch by the field `type`. Its branch for all that is not `known` has the tag "other"."""

    def tag(value: Any) -> str:
        type = (value.get("type") if isinstance(value, dict) else getattr(value, "type", None)) or absent
        return type if type in known else "other"

    return tag


class Foreign(Body):
    """Something of a type that has no meaning of its own here. Images, audio, video and files are not supported."""

    model_config = Body.model_config | ConfigDict(extra="allow")

    type: str

    @field_validator("type")
    @classmethod
    def _is_no_media(cls, type: str) -> str:
        """Apart from the rest, so that the error points at this field."""
        _refuse_media({"type": type})
        return type

    @model_validator(mode="after")
    def _holds_no_media(self) -> Self:
        _refuse_media(self.model_extra)
        return self

    def as_text(self) -> str:
        return to_json(_readable(self.model_dump(exclude_unset=True)))


class TextPart(Body):
    type: TextType
    text: str = ""
    refusal: str = ""

    @model_validator(mode="after")
    def _has_text(self) -> Self:
        name = "refusal" if self.type == "refusal" else "text"
        if name not in self.model_fields_set:
            raise ValueError(f"a part of the type {self.type} needs the field {name}")
        return self

    def as_text(self) -> str:
        return self.text or self.refusal


class HostedTool(Body):
    """One that the server would have to run or to define. The model is not told of it."""

    type: str


def _part_kind(part: Any) -> str:
    return "other" if by_type(*get_args(TextType))(part) == "other" else "plain"


Part = Annotated[Annotated[TextPart, Tag("plain")] | Annotated[Foreign, Tag("other")], Discriminator(_part_kind)]
Text = str | Items[Part]


def text_of(content: Text) -> str:
    return content if isinstance(content, str) else "\n".join(part.as_text() for part in content)


def _refuse_media(block: Any) -> None:
    """Also in the blocks that it holds, and as a document's source."""
    if isinstance(block, dict):
        if subject := _MEDIA.get(str(block.get("type"))):
            raise ValueError(f"{subject} not supported: this server takes only text")
        block = [block.get(key) for key in _HOLDERS]
    for each in block if isinstance(block, list) else ():
        _refuse_media(each)


def _readable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _readable(each) for key, each in value.items() if key not in _OPAQUE}
    return list(map(_readable, value)) if isinstance(value, list) else value
