"""These are the parts of a message's content, which all the chat APIs spell much alike.

The APIs keep gaining kinds of block. One that is new to us goes into the prompt as JSON, unless it holds media.
"""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Discriminator, PrivateAttr, Tag, field_validator, model_validator

from paged_common.text.json_text import to_json

from ...chat.form import Chat
from ...chat.images import ImageSource, joined_parts, may_have_marks, new_mark
from ...images.locations import IMAGE_TYPES
from .body import Body, Items
from .media import is_opaque, refuse_media_inside, refuse_media_type

TextType = Literal["text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"]

# The APIs' own servers run the tools whose types start with these words. A client may await a call to any other.
_HOSTED = (
    *("web_search", "web_fetch", "file_search", "tool_search", "code_interpreter", "code_execution"),
    *("programmatic_tool_calling", "image_generation", "mcp", "advisor"),
)


def by_type(*known: str, absent: str = "other") -> Callable[[Any], str]:
    """Picks a union's branch by the field `type`. Its branch for all that is not `known` has the tag "other"."""

    def tag(value: Any) -> str:
        type = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
        type = type or absent
        return type if type in known else "other"

    return tag


class Foreign(Body):
    """This block's type has no meaning of its own here. It may hold no images, audio, video or files."""

    model_config = Body.model_config | ConfigDict(extra="allow")

    type: str

    @field_validator("type")
    @classmethod
    def _is_no_media(cls, type: str) -> str:
        """This is checked apart from the other fields, so that the error points at this one."""
        refuse_media_type(type)
        return type

    @model_validator(mode="after")
    def _holds_no_media(self) -> Self:
        refuse_media_inside(self.type, self.model_extra or {})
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


class ImagePart(Body):
    """Its other fields are checked only if the model reads images, so that any other model refuses it for that."""

    model_config = Body.model_config | ConfigDict(extra="allow")

    type: str
    _mark: str = PrivateAttr(default_factory=new_mark)

    def as_text(self) -> str:
        """Returns the mark that stands for the image in its message."""
        return self._mark


class HostedTool(Body):
    """The server would have to run this tool, as with a web search. The model is not told of it."""

    type: str
    execution: Any = None
    environment: Any = None

    @model_validator(mode="after")
    def _is_known_to_be_hosted(self) -> Self:
        is_hosted = self.type.startswith(_HOSTED) or (self.type == "shell" and is_container(self.environment))
        if not is_hosted or self.execution == "client":
            raise ValueError(f"tools of the type {self.type[:64]} are not supported here: send a function instead")
        return self


def is_container(environment: Any) -> bool:
    """Says whether a shell's `environment` is one that the server would have to provide."""
    return isinstance(environment, dict) and environment.get("type") != "local"


_known_type = by_type(*get_args(TextType), *IMAGE_TYPES)


def _part_kind(part: Any) -> str:
    kind = _known_type(part)
    if kind in IMAGE_TYPES:
        return "picture"  # No field has this name, so an error's location cannot be taken to include it.
    return "other" if kind == "other" else "plain"


Part = Annotated[
    Annotated[TextPart, Tag("plain")] | Annotated[ImagePart, Tag("picture")] | Annotated[Foreign, Tag("other")],
    Discriminator(_part_kind),
]
Text = str | Items[Part]


def text_of(content: Text) -> str:
    return content if isinstance(content, str) else joined_parts(part.as_text() for part in content)


def image_sources(body: Body, chat: Chat) -> dict[str, ImageSource]:
    """Returns the images of the body from which the chat was made, by their marks."""
    return dict(_find_images(body, "")) if may_have_marks(chat.messages) else {}


def _find_images(value: object, place: str) -> Iterator[tuple[str, ImageSource]]:
    """Yields the mark and the source of each image part in a piece of a request's body, whose path is `place`."""
    if isinstance(value, ImagePart):
        yield value.as_text(), ImageSource(place, dict(value))
    elif isinstance(value, BaseModel | list):
        for key, each in enumerate(value) if isinstance(value, list) else value:
            yield from _find_images(each, f"{place}.{key}" if place else str(key))


def _readable(value: Any) -> Any:
    """Returns the value without its opaque fields, at any depth."""
    if isinstance(value, dict):
        return {key: _readable(each) for key, each in value.items() if not is_opaque(key)}
    return list(map(_readable, value)) if isinstance(value, list) else value
