"""Finds where a prompt's images lie among its tokens."""

from collections.abc import Callable, Sequence

from paged_common.link.messages import PlacedImage
from paged_inference_engine.api import RequestError

from ..chat.images import ChatImage


def check_images_whole(
    images: Sequence[ChatImage], tokens: list[int], token_id: int, encode: Callable[[str], list[int]]
) -> None:
    """Refuses a truncated prompt that has lost any of an image's tokens, or of the markers around them."""
    if tokens.count(token_id) >= sum(image.layout.image_tokens for image in images):
        opening_markers = encode(images[0].layout.text).index(token_id)
        closing_markers = encode(images[-1].layout.text)[::-1].index(token_id)
        if tokens.index(token_id) >= opening_markers and tokens[::-1].index(token_id) >= closing_markers:
            return
    problem = "truncate_prompt_tokens would cut an image"
    raise RequestError(f"{problem}: leave that image out, or keep more tokens", "truncate_prompt_tokens")


def place_images(images: Sequence[ChatImage], tokens: list[int], token_id: int) -> tuple[PlacedImage, ...]:
    """Deals the image tokens out in order. In a chat with images, any that someone typed has stayed text."""
    positions = [position for position, token in enumerate(tokens) if token == token_id]
    expected = sum(image.layout.image_tokens for image in images)
    if len(positions) != expected:
        counts = f"{len(positions)} image tokens (id {token_id}) where the images need {expected}"
        raise RequestError(f"Could not process image. The tokenizer gives {counts}", "messages")
    placed = []
    first = 0
    for image in images:
        last = first + image.layout.image_tokens - 1
        placed.append(
            PlacedImage(
                start=positions[first],
                end=positions[last] + 1,
                digest=image.digest,
                tiling=image.layout.tiling,
                place=image.place,
            )
        )
        first = last + 1
    return tuple(placed)
