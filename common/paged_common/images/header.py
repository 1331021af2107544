"""Opens an image file by its bytes, whatever it was called, and refuses one that would cost too much to decode."""

import io
from contextlib import suppress
from typing import NamedTuple

from PIL import ExifTags, Image
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from paged_inference_engine.api import RequestError
from paged_inference_engine.spec.images import Size

MAX_PIXELS = 2**26  # These take 256 MiB when decoded. A photo of 64 megapixels fits.
MAX_JPEG_PIXELS = 4 * MAX_PIXELS  # A baseline JPEG can be decoded at half its size, so one of 200 megapixels fits.
MAX_SIDE = 2**16 - 1  # Resizing takes memory for each row and column, however thin the image is.
MAX_SCANS = 1000  # A progressive JPEG usually has ten, and each is a pass over the whole image.

# Only these readers ever see a file. `Image.open` would try others, and has a limit of its own that is global.
_READERS: dict[bytes, type[ImageFile]] = {
    b"\xff\xd8\xff": JpegImageFile,
    b"\x89PNG\r\n\x1a\n": PngImageFile,
    b"GIF8": GifImageFile,
    b"RIFF": WebPImageFile,
}
_START_OF_SCAN = b"\xff\xda"
# Each of EXIF's orientations has the change that turns such an image upright.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = {_TURNS[orientation] for orientation in (5, 6, 7, 8)}


class BadImage(RequestError):
    """Names an image's place in the request, and never quotes its data.

    Claude Code sends its whole history in each turn. The opening words make it drop the image and go on.
    """

    def __init__(self, place: str, problem: str) -> None:
        super().__init__(f"Could not process image at {place}: {problem}", place)


class Opened(NamedTuple):
    image: ImageFile  # None of its pixels has been decoded.
    size: Size  # It has this size when it is upright.
    turn: Image.Transpose | None


def open_image(data: bytes, place: str) -> Opened:
    reader = next((reader for start, reader in _READERS.items() if data.startswith(start)), None)
    if reader is None:
        raise BadImage(place, "it is not a JPEG, PNG, WebP or GIF file")
    try:
        image = reader(io.BytesIO(data))
    except Image.DecompressionBombError:  # Some readers make a looser check by themselves.
        raise BadImage(place, f"it has more than {MAX_PIXELS:,} pixels") from None
    except Exception:  # Pillow's readers raise errors of many kinds.
        raise BadImage(place, f"it is not a valid {reader.format} file") from None

    width, height = image.size
    is_progressive = bool(image.info.get("progressive"))
    most = MAX_JPEG_PIXELS if reader is JpegImageFile and not is_progressive else MAX_PIXELS
    if width * height > most or max(width, height) > MAX_SIDE:
        limits = f"{most:,} in all and {MAX_SIDE:,} a side"
        raise BadImage(place, f"it has {width} x {height} pixels, and the most is {limits}: scale it down")
    if is_progressive and data.count(_START_OF_SCAN) > MAX_SCANS:
        raise BadImage(place, f"it is a progressive JPEG of more than {MAX_SCANS} scans: save it again")
    if width * height > MAX_PIXELS:
        image.draft(None, (width // 2, height // 2))

    turn = upright_turn(image)
    return Opened(image, Size(height, width) if turn in _SIDEWAYS else Size(width, height), turn)


def upright_turn(image: Image.Image) -> Image.Transpose | None:
    """Returns the change that the image's EXIF data asks for. Broken data asks for none."""
    with suppress(Exception):
        # A PNG's own method would decode all of it, to look for EXIF data after the pixels.
        return _TURNS.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    return None
