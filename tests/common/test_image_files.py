"""Image files as people really have them, and bad ones."""

import io
import struct
import warnings
import zlib

import numpy as np
import PIL.Image
import pytest
from PIL import ExifTags, ImageOps

from paged.library.images import image_source
from paged_common.images import header
from paged_common.images.decoding import cut_into_tiles, decode
from paged_common.images.header import BadImage, open_image
from paged_inference_engine.families import read_vision
from paged_inference_engine.spec.images import Size
from tests.checkpoints import IMAGE_PROCESSOR, tiny_checkpoint
from tests.pictures import noise, saved

PLACE = "messages.0.content.1"
WHITE = 255, 255, 255


def colour_of(file):
    return decode(file, PLACE).getpixel((0, 0))


def png_with(kind, contents, *, after_pixels=False, times=1):
    file = saved(noise(30, 20))
    chunk = struct.pack(">I", len(contents)) + kind + contents + struct.pack(">I", zlib.crc32(kind + contents))
    at = -12 if after_pixels else 33
    return file[:at] + chunk * times + file[at:]


def jpeg_with(marker, contents, *, times=1):
    file = saved(noise(30, 20), "JPEG")
    return file[:2] + (bytes([0xFF, marker]) + struct.pack(">H", 2 + len(contents)) + contents) * times + file[2:]


def with_more_scans(file, count):
    return file[:-2] + file[file.rindex(b"\xff\xda") : -2] * count + file[-2:]


def png_claiming(width, height):
    """A valid header for that size, over the pixels of a tiny image."""
    file = saved(PIL.Image.new("L", (1, 1)))
    chunk = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + file[33:]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_an_image_upright_and_its_header_gives_that_size(tmp_path, format, orientation):
    exif = PIL.Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = saved(noise(30, 20), format, exif=exif)
    (tmp_path / "photo").write_bytes(file)
    with PIL.Image.open(tmp_path / "photo") as photo:
        expected = ImageOps.exif_transpose(photo)
    assert open_image(file, PLACE).size == expected.size == ((20, 30) if orientation > 4 else (30, 20))
    assert np.array_equal(decode(file, PLACE), expected)


def test_broken_exif_is_ignored():
    assert decode(saved(noise(30, 20), "JPEG", exif=b"Exif\0\0nonsense"), PLACE).size == (30, 20)


def test_exif_after_a_pngs_pixels_turns_it_too():
    exif = PIL.Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = png_with(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"), after_pixels=True)
    assert open_image(file, PLACE).size == decode(file, PLACE).size == (20, 30)


def test_exif_with_many_broken_tags_logs_nothing_and_still_turns_the_image():
    tags = [struct.pack("<HHII", 1000 + n, 7, 60_000, 8) for n in range(100)] + [struct.pack("<HHII", 274, 3, 1, 6)]
    file = jpeg_with(0xE1, b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + b"".join(tags))
    with warnings.catch_warnings(record=True) as logged:
        warnings.simplefilter("always")
        assert decode(file, PLACE).size == (20, 30)
    assert not logged


@pytest.mark.parametrize("after_pixels", [False, True])
def test_a_png_with_megabytes_of_an_editors_history_is_read(after_pixels):
    xmp = b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b"<rdf:li/>" * 300_000)
    assert np.array_equal(decode(png_with(b"iTXt", xmp, after_pixels=after_pixels), PLACE), noise(30, 20))


def test_pillow_is_given_no_metadata_to_parse():
    """It would inflate each of the thousands of colour profiles that fit in a file."""
    profile = png_with(b"iCCP", b"name\0\0" + zlib.compress(b"profile"))
    for file in profile, saved(noise(30, 20), "GIF", comment=b"a" * 1000), jpeg_with(0xFE, b"a comment"):
        assert not {"icc_profile", "comment"} & set(open_image(file, PLACE).image.info)
        assert np.array_equal(decode(file, PLACE), PIL.Image.open(io.BytesIO(file)).convert("RGB"))


def test_a_video_after_a_photo_does_not_count_as_its_scans():
    assert decode(saved(noise(9, 9), "JPEG", progressive=True) + b"\xff\xda\0\2" * 2000, PLACE).size == (9, 9)


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_llm_turns_a_pillow_image_upright_once(format):
    exif = PIL.Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = saved(noise(30, 20), format, exif=exif)
    source = image_source({"type": "image", "image": PIL.Image.open(io.BytesIO(file))}, PLACE)
    assert np.array_equal(
        decode(source.part["image"], PLACE), ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(file)))
    )


def test_whatever_is_transparent_is_laid_over_white():
    new = PIL.Image.new
    palette = new("RGB", (2, 2), (9, 9, 9)).quantize()
    for file in (
        saved(new("RGBA", (2, 2), (9, 9, 9, 0))),
        saved(new("RGBA", (2, 2), (9, 9, 9, 0)), "WEBP", lossless=True),
        saved(new("LA", (2, 2), (9, 0))),
        saved(new("RGB", (2, 2), (9, 9, 9)), transparency=(9, 9, 9)),
        saved(new("L", (2, 2), 9), transparency=9),
        saved(new("I;16", (2, 2), 9000), transparency=9000),
        saved(palette, transparency=0),
        saved(palette, "GIF", transparency=0),
    ):
        assert colour_of(file) == WHITE
    assert colour_of(saved(new("RGBA", (2, 2), (0, 0, 0, 128)))) == (127, 127, 127)


def test_grey_16_bit_and_cmyk_images_keep_their_colours():
    new = PIL.Image.new
    assert colour_of(saved(new("L", (2, 2), 100))) == (100, 100, 100)
    assert colour_of(saved(new("1", (2, 2), 1))) == WHITE
    assert colour_of(saved(new("I;16", (2, 2), 100 * 257))) == (100, 100, 100)
    assert colour_of(saved(new("I;16", (2, 2), 100 * 257), transparency=5)) == (100, 100, 100)
    assert colour_of(saved(new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")) == (255, 0, 0)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "MPO"])
def test_a_file_with_several_frames_gives_its_first(format):
    red, blue = (PIL.Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    colour = colour_of(saved(red, format, save_all=True, append_images=[blue]))
    assert np.allclose(colour, (255, 0, 0), atol=3)


def test_a_jpeg_beyond_the_limit_is_decoded_at_half_its_size(monkeypatch):
    monkeypatch.setattr(header, "MAX_PIXELS", 5000)
    file = saved(noise(101, 80), "JPEG")
    assert open_image(file, PLACE).size == (101, 80)
    assert decode(file, PLACE).size == (51, 40)
    lossless = file.replace(b"\xff\xc0", b"\xff\xc3")
    for other in saved(noise(101, 80), "JPEG", progressive=True), with_more_scans(file, 2), lossless:
        with pytest.raises(BadImage, match="101 x 80 pixels"):
            open_image(other, PLACE)


@pytest.mark.parametrize(
    ("file", "problem"),
    [
        (b"", "not a JPEG, PNG, WebP or GIF"),
        (saved(noise(9, 9), "BMP"), "not a JPEG, PNG, WebP or GIF"),
        (saved(noise(9, 9), "EPS"), "not a JPEG, PNG, WebP or GIF"),
        (saved(noise(9, 9))[:20], "not a valid PNG"),
        (b"RIFF\0\0\0\0WAVEfmt ", "not a valid WEBP"),
        (png_claiming(0, 5), "not a valid PNG"),
        (png_claiming(30_000, 30_000), "30000 x 30000 pixels, and the most is 67,108,864"),
        (png_claiming(1, 70_000), "65,535 a side"),
        (b"GIF89a\xff\xff\xff\xff" + saved(noise(9, 9), "GIF")[10:], "pixels"),
        (with_more_scans(saved(noise(9, 9), "JPEG", progressive=True), 100), "more than 100 scans"),
        (with_more_scans(saved(noise(9, 9), "JPEG"), 100), "more than 100 scans"),
        (jpeg_with(0xC0, b"\x08\0\2\0\3\3" + b"\1\x11\0" * 21_000, times=5), "more than 256 KiB of tables"),
        (png_with(b"noTe", b"", times=2**17), "more than 131,072 blocks"),
        (saved(noise(9, 9), "GIF")[:15], "not a valid GIF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_by_its_place(file, problem):
    with pytest.raises(BadImage, match=f"Could not process image at {PLACE}: .*{problem}") as refusal:
        open_image(file, PLACE)
    assert refusal.value.param == PLACE


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP"])
def test_a_file_that_is_cut_short_is_refused(format):
    file = saved(noise(300, 300), format)
    with pytest.raises(BadImage, match=PLACE):
        decode(file[: len(file) * 3 // 4], PLACE)


@pytest.mark.parametrize(
    "overrides", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 90}, "resample": 3}]
)
def test_tiles_equal_those_of_transformers_processor(tmp_path, overrides):
    from transformers import Idefics3ImageProcessorPil

    rules = read_vision(tiny_checkpoint(tmp_path, "idefics3"), overrides).rules
    processor = Idefics3ImageProcessorPil(**IMAGE_PROCESSOR | overrides, do_rescale=False, do_normalize=False)
    for size in (1, 1), (4000, 2), (7, 90), (52, 26), (640, 480):
        picture = noise(*size)
        tiles = cut_into_tiles(decode(saved(picture), PLACE), rules.layout(Size(*size)).tiling)
        expected = processor([picture], input_data_format="channels_last", return_tensors="np")["pixel_values"][0]
        assert np.array_equal(np.stack(tiles), expected.transpose(0, 2, 3, 1)), size
