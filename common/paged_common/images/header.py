"""Opens an image file by its bytes, whatever it was called, and refuses one that would cost too much to decode."""

import io
from collections.abc import Callable
from typing import NamedTuple

from PIL import Image
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from paged_inference_engine.api import RequestError
from paged_inference_engine.spec.images import Size

from .metadata import Stripped, TooCostly, orientation_in, strip_gif, strip_jpeg, strip_png

MAX_PIXELS = 2**26  # These take 256 MiB when decoded. A photo of 64 megapixels fits.
MAX_JPEG_PIXELS = 4 * MAX_PIXELS  # A baseline JPEG can be decoded at half its size, so one of 200 megapixels fits.
MAX_SIDE = 2**16 - 1  # Resizing takes memory for each row and column, however thin the image is.

# Only these readers ever see a file. `Image.open` would try others, and has a limit of its own that is global.
_READERS: dict[bytes, tuple[type[ImageFile], Callable[[bytes], Stripped]]] = {
    b"\xff\xd8\xff": (JpegImageFile, strip_jpeg),
    b"\x89PNG\r\n\x1a\n": (PngImageFile, strip_png),
    b"GIF8": (GifImageFile, strip_gif),
    b"RIFF": (WebPImageFile, Stripped),  # This reader parses no metadata, so the file stays whole.
}
# Each of EXIF's orientations has the change that turns such an image upright.
TURNS: dict[int | None, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = {TURNS[orientation] for orientation in (5, 6, 7, 8)}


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
    signature = next(filter(data.startswith, _READERS), None)
    if signature is None:
        raise BadImage(place, "it is not a JPEG, PNG, WebP or GIF file")
    reader, strip = _READERS[signature]
    try:
        stripped = strip(data)
        image = reader(io.BytesIO(stripped.file))
    except TooCostly as problem:
        raise BadImage(place, f"{problem}: save it again") from None
    except Image.DecompressionBombError:  # Some readers make a looser check by themselves.
        raise BadImage(place, f"it has more than {MAX_PIXELS:,} pixels") from None
    except Exception:  # Pillow's readers raise errors of many kinds.
        raise BadImage(place, f"it is not a valid {reader.format} file") from None

    width, height = image.size
    most = MAX_JPEG_PIXELS if stripped.is_baseline_jpeg else MAX_PIXELS
    if width * height > most or max(width, height) > MAX_SIDE:
        limits = f"{most:,} in all and {MAX_SIDE:,} a side"
        raise BadImage(place, f"it has {width} x {height} pixels, and the most is {limits}: scale it down")
    if width * height > MAX_PIXELS:
        image.draft(None, (width // 2, height // 2))

    exif = image.info.get("exif", stripped.exif)  # Only a WebP file still has its own.
    turn = TURNS.get(orientation_in(exif))
    return Opened(image, Size(height, width) if turn in _SIDEWAYS else Size(width, height), turn)
