"""These records put images into a request, and say which ones a model takes."""

from dataclasses import dataclass, field
from hashlib import sha256
from typing import TYPE_CHECKING

from .errors import RequestError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Pixels:
    """Holds one image as the vision tower reads it: resized, and cut into tiles. Requests may share it.

    Making one copies and hashes the tiles, which takes milliseconds. A server does that off the thread that steps.
    """

    tiles: "NDArray[np.uint8]" = field(compare=False, repr=False)  # [tile, y, x, RGB]. The device normalises them.
    digest: bytes = field(init=False)  # The prefix cache knows the image by this.

    def __post_init__(self) -> None:
        import numpy as np  # A frontend imports this file, and has no NumPy.

        tiles = np.array(self.tiles, order="C")
        if tiles.dtype != np.uint8 or tiles.ndim != 4 or tiles.shape[3] != 3 or not tiles.size:
            wanted = "uint8 with the shape [tiles, height, width, 3]"
            raise RequestError(f"an image's pixels must be {wanted}, not {tiles.dtype} {list(tiles.shape)}", "images")
        tiles.setflags(write=False)
        digest = sha256(repr(tiles.shape).encode())
        digest.update(tiles.data)
        object.__setattr__(self, "tiles", tiles)
        object.__setattr__(self, "digest", digest.digest())


@dataclass(frozen=True, slots=True)
class Image:
    """Places an image in a prompt. Its features replace the embeddings of the image tokens in `tokens[start:end]`.

    An image token outside every image is an ordinary token, so one that a user types takes no image's place.
    """

    pixels: Pixels
    start: int
    end: int


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageInput:
    """Says what a model's vision tower takes."""

    token_id: int  # This is the image token.
    tile_side: int | None  # A tile has so many pixels a side. With None, each side is any multiple of `token_side`.
    token_side: int  # Each image token stands for a square with so many pixels a side.
    most_tokens: int  # No tile may have more image tokens.
    unbroken: bool = False  # An image must be a single tile, whose image tokens are consecutive.
    bidirectional: bool = False  # A tile's image tokens all see each other, so one step must compute them.

    def tokens_in(self, height: int, width: int) -> int:
        """Returns the number of image tokens for one tile of that size."""
        return (height // self.token_side) * (width // self.token_side)
