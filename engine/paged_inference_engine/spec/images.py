"""Says how a model wants an image resized, and what stands for it in the prompt. Only the image's size is needed."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Tiling:
    """Says how an upright 8-bit RGB image becomes the tiles of `Pixels`."""

    resizes: tuple[Size, ...]  # The image is stretched to each of these in turn, as the model's processor does.
    resample: int  # This is Pillow's number for the filter.
    tile: Size  # The result is cut row by row into tiles of this size.
    overview: bool  # One more tile comes last, which is the whole result shrunk to that size.


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageLayout:
    tiling: Tiling
    text: str  # This replaces the placeholder before the prompt is tokenized.
    image_tokens: int  # The text holds so many. Its other tokens are markers, which keep their embeddings.


class ImageRules(Protocol):
    @property
    def placeholder(self) -> str:
        """Returns what the chat template writes for an image."""

    @property
    def image_token(self) -> str:
        """Returns the spelling of the token that the features replace."""

    def layout(self, size: Size) -> ImageLayout:
        """Lays out an image that has this size when it is upright."""
