"""Takes the images in a conversation that is given to `LLM`, which may be objects that no server could be sent."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from paged_common.images.decoding import as_seen
from paged_common.images.header import TURNS, BadImage
from paged_frontend.chat.form import Chat
from paged_frontend.chat.images import ImageSource
from paged_frontend.images.locations import IMAGE_TYPES
from paged_frontend.images.reader import ImageReader

_OWN_TYPES = *IMAGE_TYPES, "image_pil"  # The last is vLLM's.


def is_image_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _OWN_TYPES


def image_source(part: dict[str, Any], place: str) -> ImageSource:
    """Takes the APIs' parts, and also Transformers', whose `image` is a Pillow image, a file's bytes, a path or a URL.

    Only a `Path` is read as the caller's own file. A string may have come from anyone, so it is checked as a URL.
    """
    given = part.get("image_pil") or part.get("image") or part.get("url")
    try:
        if isinstance(given, Image.Image):
            given = _as_file(given)
        elif isinstance(given, Path):
            given = given.read_bytes()
    except OSError as error:
        raise BadImage(place, str(error)) from None
    if isinstance(given, bytes):
        return ImageSource(place, {"type": "image", "image": given})
    return ImageSource(place, {"type": "image_url", "image_url": given} if given else part)


def with_images_read(chat: Chat, reader: ImageReader, *, has_tower: bool) -> Chat:
    """Runs the server's reader on another thread, since the caller's may have an event loop, as a notebook's does."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, reader.read(chat, has_tower=has_tower)).result()


def _as_file(image: Image.Image) -> bytes:
    image.load()  # Pillow turns a TIFF upright as it loads it, and only then drops its orientation.
    pixels = as_seen(image, _upright_turn(image))
    file = io.BytesIO()
    pixels.save(file, "PNG", compress_level=0, icc_profile=None, exif=b"")
    return file.getvalue()


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    """Returns the change that the image's EXIF data asks for. Broken data asks for none."""
    with suppress(Exception):  # Pillow's parser raises errors of many kinds.
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation))
    return None
