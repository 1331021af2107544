"""Takes the metadata out of an image file before Pillow sees it, and reads the one fact that matters: its orientation.

Pillow parses all metadata when it opens a file. That can take a minute, logs a warning for each broken EXIF tag, and
fails a sound image whose XMP data is large. The functions here only step from one block of a file to the next.
"""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

MAX_BLOCKS = 2**17  # Some writers give each row of a PNG a block of its own.
MAX_JPEG_TABLE_BYTES = 2**18  # The tables take under 2 KiB, but a JFIF segment may also hold a thumbnail.
MAX_SCANS = 100  # A progressive JPEG usually has ten, and each is a pass over the whole image.

_PNG_SIGNATURE_BYTES = 8
_PNG_PIXEL_CHUNKS = b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"

_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # None of these occurs inside a scan's data.
_START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE = 0xD9
_START_OF_SCAN = 0xDA
_EXIF_SEGMENT = 0xE1
_METADATA_SEGMENTS = set(range(0xE0, 0xFF)) - {0xE0, 0xEE}  # Those two, JFIF's and Adobe's, say how colours are coded.
_OTHER_FRAMES = set(range(0xC2, 0xD0)) - {0xC4}  # These mark progressive, lossless and arithmetic coding.

_GIF_SCREEN_BYTES = 13
_GIF_FRAME = ord(",")
_GIF_EXTENSION = b"!"
_GIF_CONTROL = b"!\xf9\x04"

_EXIF_PREFIX = b"Exif\0\0"
_ORIENTATION_TAG = 0x0112
_EXIF_ENTRY_BYTES = 12
_EXIF_LONG = 4


class TooCostly(Exception):
    """Says why a file would take far longer to read than its size suggests."""


class Stripped(NamedTuple):
    file: bytes  # It decodes to the same first frame.
    exif: bytes = b""
    is_baseline_jpeg: bool = False  # Only such a file is decoded a few rows at a time, and so at a smaller size.


def strip_png(data: bytes) -> Stripped:
    kept = [data[:_PNG_SIGNATURE_BYTES]]
    exif = b""
    start = _PNG_SIGNATURE_BYTES
    for _ in _blocks():
        length = int.from_bytes(data[start : start + 4])
        kind = data[start + 4 : start + 8]
        end = start + 8 + length + 4  # A checksum follows the contents.
        if kind in _PNG_PIXEL_CHUNKS:
            kept.append(data[start:end])
        elif kind == b"eXIf":
            exif = data[start + 8 : end - 4]
        if kind == b"IEND" or end >= len(data):
            break
        start = end
    return Stripped(b"".join(kept), exif)


def strip_jpeg(data: bytes) -> Stripped:
    tables = bytearray(_START_OF_IMAGE)
    exif = b""
    is_sequential = True
    scans = []  # Each starts at one of these offsets.
    for marker, start, end in _jpeg_segments(data):
        if marker == _START_OF_SCAN:
            scans.append(start)
        elif scans:
            continue  # Pillow leaves all that follows the first scan to its decoder.
        elif marker == _EXIF_SEGMENT and data.startswith(_EXIF_PREFIX, start + 4):
            exif = exif or data[start + 4 : end]
        elif marker not in _METADATA_SEGMENTS:
            tables += data[start:end]
            if marker in _OTHER_FRAMES:
                is_sequential = False
    if len(scans) > MAX_SCANS:
        raise TooCostly(f"it is a JPEG of more than {MAX_SCANS} scans")
    if len(tables) > MAX_JPEG_TABLE_BYTES:
        raise TooCostly(f"it is a JPEG with more than {MAX_JPEG_TABLE_BYTES >> 10} KiB of tables")
    pixels = data[scans[0] :] if scans else b""
    return Stripped(bytes(tables) + pixels, exif, is_baseline_jpeg=is_sequential and len(scans) == 1)


def strip_gif(data: bytes) -> Stripped:
    """Drops the extensions ahead of the first frame. Only its transparent colour stays."""
    flags = data[10]
    palette_bytes = 3 * 2 ** ((flags & 7) + 1) if flags & 0x80 else 0
    position = _GIF_SCREEN_BYTES + palette_bytes
    screen = data[:position]
    control = b""
    is_in_extension = False
    for _ in _blocks():
        if is_in_extension:  # Its blocks each start with their length, and an empty one ends it.
            is_in_extension = data[position] > 0
            position += 1 + data[position]
        elif data.startswith(_GIF_EXTENSION, position):
            if data.startswith(_GIF_CONTROL, position):
                # The other flags say how to clear the frame, for which Pillow would fill a canvas at once.
                is_transparent = data[position + 3] & 1
                colour = data[position + 6]
                control = _GIF_CONTROL + bytes([is_transparent, 0, 0, colour, 0])
            is_in_extension = True
            position += 2
        elif data[position] == _GIF_FRAME:
            break
        else:
            position += 1  # Some writers leave stray bytes between blocks.
    return Stripped(screen + control + data[position:])


def orientation_in(exif: bytes) -> int | None:
    """Returns the orientation in EXIF data, or None if it has none or is broken."""
    tiff = exif.removeprefix(_EXIF_PREFIX)
    order = "<" if tiff.startswith(b"II") else ">"
    with suppress(struct.error):
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (entries,) = struct.unpack_from(f"{order}H", tiff, directory)
        for index in range(entries):
            entry = directory + 2 + index * _EXIF_ENTRY_BYTES
            tag, kind = struct.unpack_from(f"{order}HH", tiff, entry)
            if tag == _ORIENTATION_TAG:
                number = "I" if kind == _EXIF_LONG else "H"
                return struct.unpack_from(order + number, tiff, entry + 8)[0]
    return None


def _jpeg_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yields each segment's marker, start and end. Phones put previews and videos after the image's own end."""
    end = len(_START_OF_IMAGE)
    for _ in _blocks():
        found = _JPEG_MARKER.search(data, end)
        if not found or found[0][1] == _END_OF_IMAGE:
            return
        length = int.from_bytes(data[found.end() : found.end() + 2])
        end = found.end() + length
        yield found[0][1], found.start(), end


def _blocks() -> Iterator[int]:
    """Bounds a loop over a file's blocks."""
    yield from range(MAX_BLOCKS)
    raise TooCostly(f"it is made of more than {MAX_BLOCKS:,} blocks")
